"""Building blocks for *primitives*: functions that emit LLVM IR, and that kernels call like any other.

A primitive's first parameter is the IR builder, which its callers leave out.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Builder: TypeAlias = Any  # llvmlite's IR builder
Value: TypeAlias = Any  # an IR value

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, 16)
INTS = ir.VectorType(I32, 16)


def lower(context: Any, b: Builder, kind: Any, value: Value) -> Value:
    """An argument as a primitive gets it: an array as a pointer, an integer as i64 and a float as a vector."""
    if isinstance(kind, types.BaseNamedTuple):
        fields = zip(kind, cgutils.unpack_tuple(b, value), strict=True)
        return kind.instance_class(*(lower(context, b, *field) for field in fields))
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, b, value).data
    if isinstance(kind, types.Float):
        return splat(b, context.cast(b, value, kind, types.float32))
    return context.cast(b, value, kind, types.int64) if isinstance(kind, types.Integer) else value


def primitive(result: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """`result` is a Numba type, or a function from the first argument's type to one."""

    def decorate(emit: Callable[..., Value]) -> Callable[..., Any]:
        def generate(context: Any, b: Builder, signature: Any, values: list[Value]) -> Value:
            made = emit(b, *(lower(context, b, *pair) for pair in zip(signature.args, values, strict=True)))
            return context.get_dummy_value() if result == types.none else made

        @functools.wraps(emit)
        def typer(_: Any, *kinds: Any) -> Any:
            return (result(kinds[0]) if inspect.isfunction(result) else result)(*kinds), generate

        return cast(Callable[..., Any], intrinsic(typer))

    return decorate


def cases(b: Builder, value: Value, options: Iterable[int]) -> Iterator[int]:
    """Emits the loop's body once for each option, as the arms of a switch: the body sees a constant."""
    after = b.append_basic_block()
    switch = b.switch(value, after)
    for option in options:
        arm = b.append_basic_block()
        switch.add_case(I64(option), arm)
        b.position_at_end(arm)
        yield option
        b.branch(after)
    b.position_at_end(after)


@contextlib.contextmanager
def loop(b: Builder, count: Value) -> Iterator[Value]:
    """Emits a loop, and gives its index. LLVM may not unroll it: a tile's sums would no longer fit the registers."""
    with cgutils.for_range(b, count) as counter:
        yield counter.index
        last_block = b.basic_block
    # A loop's metadata must begin with itself, for which llvmlite has no call.
    hint = b.module.add_metadata([ir.MetaDataString(b.module, "llvm.loop.unroll.disable")])
    identity = ir.values.MDValue(b.module, [], name=str(len(b.module.metadata)))
    identity.operands = identity, hint
    last_block.terminator.set_metadata("llvm.loop", identity)


def call(b: Builder, name: str, result: Any, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def shuffle(b: Builder, vector: Value, lanes: Iterable[int], second: Value = None) -> Value:
    """Picks lanes of `vector`, whose numbers go on into `second`."""
    order = list(lanes)
    return b.shuffle_vector(vector, second or vector, ir.VectorType(I32, len(order))(order))


def splat(b: Builder, scalar: Value, lanes: int = 16) -> Value:
    return shuffle(b, b.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0)), [0] * lanes)


def offset(b: Builder, pointer: Value, index: Value | int, times: int = 1) -> Value:
    return b.gep(pointer, [I64(index * times) if isinstance(index, int) else b.mul(index, I64(times))])


def read(b: Builder, pointer: Value, index: Value | int, kind: Any) -> Value:
    return b.load(b.bitcast(offset(b, pointer, index), kind.as_pointer()), align=1)


def write(b: Builder, pointer: Value, index: Value | int, value: Value) -> None:
    b.store(value, b.bitcast(offset(b, pointer, index), value.type.as_pointer()), align=1)


def emit_prefetch(b: Builder, pointer: Value, index: Value | int) -> None:
    """Starts reading a cache line. Any address is safe."""
    address = b.bitcast(offset(b, pointer, index), I8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))
