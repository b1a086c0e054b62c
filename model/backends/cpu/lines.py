"""The unit in which integers are stored and multiplied. A *line* is four registers of int16, kept at 16, 12 or 8 bits.

Each 32-bit lane of a register holds one output's weights for a pair of inputs, as x86's instructions take them.

At 12 bits a line is stored as three registers. A number is in the top 12 bits of its int16, and the low four bits of
those three registers make up the fourth.
"""

from llvmlite import ir

from model.backends.cpu.emit import I8, I16, I32, Builder, Value, call, read, shuffle, splat, write
from model.backends.cpu.instructions import INSTRUCTIONS, NEON, NEON_DOT

LANES = INSTRUCTIONS.lanes
PAIRS = ir.VectorType(I16, 2 * LANES)
BYTES = ir.VectorType(I8, 4 * LANES)
SUMS = ir.VectorType(I32, LANES)
# Without an instruction for pairs, a pair's two products are summed apart, and joined after the loop. That takes two
# registers, but on Arm it is only `smlal` and `smlal2`, with no shuffles.
PAIR_SUMS = SUMS if INSTRUCTIONS.dot_pairs or INSTRUCTIONS.multiply_pairs else ir.VectorType(I32, 2 * LANES)


def read_line(b: Builder, line: Value, bits: int, stride: int = LANES, lanes: int = LANES) -> list[Value]:
    """Reads so many lanes of each register. `line` points to bytes, and its registers are `stride` lanes apart."""
    kind = ir.VectorType(I16, 2 * lanes)
    if bits == 8:
        return [b.sext(read(b, line, 2 * stride * i, ir.VectorType(I8, 2 * lanes)), kind) for i in range(4)]
    stored = [read(b, line, 4 * stride * i, kind) for i in range(bits // 4)]
    if bits == 16:
        return stored
    fourth = b.shl(stored[2], kind(12))
    for register in (stored[1], stored[0]):  # a funnel shift moves its low four bits in at the top
        fourth = call(b, f"llvm.fshr.v{kind.count}i16", kind, register, fourth, kind(4))
    return [*stored, fourth]


def write_line(b: Builder, line: Value, registers: list[Value], bits: int, stride: int = LANES) -> None:
    """The reverse of `read_line`. The registers may have fewer lanes, to fill only a part of the line."""
    kind = registers[0].type
    if bits == 8:
        registers = [b.trunc(register, ir.VectorType(I8, kind.count)) for register in registers]
    elif bits == 12:
        nibbles = [b.and_(b.ashr(registers[3], kind(shift)), kind(15)) for shift in (12, 8, 4)]
        registers = [b.or_(b.and_(registers[i], kind(-16)), nibbles[i]) for i in range(3)]
    for i, register in enumerate(registers):
        write(b, line, (2 if bits == 8 else 4) * stride * i, register)


def read_inputs(b: Builder, pointer: Value, index: Value | int, kind: ir.VectorType = PAIRS) -> Value:
    """Four bytes of a row, in every lane."""
    inputs = b.bitcast(splat(b, read(b, pointer, index, I32), LANES), kind)
    if INSTRUCTIONS in (NEON, NEON_DOT) and kind == PAIRS:
        # Empty assembly hides that both halves are alike. LLVM would shuffle the weights to use only the lower one.
        return b.asm(ir.FunctionType(kind, [kind]), "", "=w,0", [inputs], side_effect=False)
    return inputs


def add_products(b: Builder, sums: Value, weights: Value, inputs: Value) -> Value:
    """Adds each lane's dot product, of PAIRS or of BYTES, to its sum."""
    if weights.type == BYTES:
        return call(b, INSTRUCTIONS.dot_bytes, SUMS, sums, weights, inputs)
    if INSTRUCTIONS.dot_pairs:
        return call(b, INSTRUCTIONS.dot_pairs, SUMS, sums, weights, inputs)
    if INSTRUCTIONS.multiply_pairs:
        return b.add(sums, call(b, INSTRUCTIONS.multiply_pairs, SUMS, weights, inputs))
    return b.add(sums, b.mul(b.sext(weights, PAIR_SUMS), b.sext(inputs, PAIR_SUMS)))


def join_sums(b: Builder, sums: Value) -> Value:
    """One sum a lane, once the last product is added."""
    if sums.type == SUMS:
        return sums
    return b.add(*(shuffle(b, sums, range(first, 2 * LANES, 2)) for first in (0, 1)))
