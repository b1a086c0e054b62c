"""Compiles the tallest tiles for any processor, and prints their inner loops. llvm-mca can read those.

python -m tests.cpu.assembly aarch64-linux-gnu neoverse-n1 +dotprod
"""

import json
import re
import sys
from functools import partial

from llvmlite import binding, ir

from model.backends.cpu import instructions
from model.backends.cpu.emit import F32, I8, I32, I64


def inner_loop(machine, emit):
    """The first loop in the assembly of `emit(builder, tile)`."""
    from model.backends.cpu.tiles import Tile

    pointers = {"out": F32, "x": I8, "x_scales": F32, "x_excess": I32, "block": I8, "unpacked": I8, "ahead": I8}
    kinds = [pointers[name].as_pointer() if name in pointers else I64 for name in Tile._fields]
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), kinds), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, Tile(*function.args))
    builder.ret_void()
    module = binding.parse_assembly(str(function.module))
    module.triple = machine.triple
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    return re.search(r"^(\.LBB\w+):\n((?:\t.*\n)*?.*\1\n)", machine.emit_assembly(module), re.MULTILINE)[0]


def inner_loops(triple, cpu, features):
    instructions.INSTRUCTIONS = instructions.choose(triple, cpu, features)
    from model.backends.cpu import tiles  # it fixes the instruction set

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)
    forms = {f"int{bits}": tiles.Form(tiles.tallest_tile(bits), bits, is_first=True) for bits in (16, 12, 8)}
    forms["int12, later tiles"] = forms["int12"]._replace(is_first=False)
    return {name: inner_loop(machine, partial(tiles.emit_tile, form=form)) for name, form in forms.items()}


if __name__ == "__main__":
    print(json.dumps(inner_loops(*sys.argv[1:])))
