"""Explicit SIMD for Numba: a vector of sixteen floats, and the operations on it.

Numba's own vectoriser picks a width, and with it an order of sums, to suit the machine. These vectors are sixteen
wide everywhere (LLVM spreads them over the registers there are), and use no fused multiply-add, which some machines
lack. So every machine computes the same bits.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from model.backends.cpu.emit import (
    FLOATS,
    I8,
    I16,
    I32,
    INTS,
    Builder,
    Value,
    call,
    emit_prefetch,
    offset,
    primitive,
    read,
    shuffle,
    splat,
    write,
)

Vec: TypeAlias = Any  # sixteen floats
Pointer: TypeAlias = Any  # an array, or a place in one; nothing checks bounds

LOG2_E = 1.4426950408889634
# Adding this to a float rounds it, and leaves the integer in the sum's low bits. Unlike a conversion, it is defined
# for NaN too.
ROUNDER = FLOATS(1.5 * 2**23)


class VecType(types.Type):  # type: ignore[misc]
    """Numba's name for sixteen floats."""


VEC = VecType("vec")
register_model(VecType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_max(b: Builder, x: Value, y: Value) -> Value:
    """`y` where either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def emit_min(b: Builder, x: Value, y: Value) -> Value:
    """`y` where either is NaN."""
    return b.select(b.fcmp_ordered("<", x, y), x, y)


def emit_round(b: Builder, x: Value, integer: Any) -> Value:
    """To the nearest int8 or int16, which the value must fit."""
    return b.trunc(b.bitcast(b.fadd(x, ROUNDER), INTS), ir.VectorType(integer, 16))


def emit_fold(b: Builder, x: Value, join: Callable[[Value, Value], Value]) -> Value:
    for distance in (8, 4, 2, 1):
        x = join(x, shuffle(b, x, (lane ^ distance for lane in range(16))))
    return b.extract_element(x, I32(0))


# Memory. An index counts the pointer's own elements, whatever is read or written there.


@primitive(lambda kind: types.CPointer(kind.dtype))
def at(b: Builder, pointer: Value, index: Value) -> Value:
    """A pointer to an element."""
    return offset(b, pointer, index)


@primitive(types.CPointer(types.float32))
def as_floats(b: Builder, pointer: Value) -> Value:
    return b.bitcast(pointer, FLOATS.element.as_pointer())


@primitive(types.CPointer(types.int16))
def as_int16(b: Builder, pointer: Value) -> Value:
    return b.bitcast(pointer, I16.as_pointer())


@primitive(types.CPointer(types.int32))
def as_int32(b: Builder, pointer: Value) -> Value:
    return b.bitcast(pointer, I32.as_pointer())


@primitive(VEC)
def load(b: Builder, pointer: Value, index: Value) -> Value:
    return read(b, pointer, index, FLOATS)


@primitive(VEC)
def load_int32(b: Builder, pointer: Value, index: Value) -> Value:
    return b.sitofp(read(b, pointer, index, INTS), FLOATS)


@primitive(VEC)
def load_fp16(b: Builder, pointer: Value, index: Value) -> Value:
    """By moving bits, since not every machine has an instruction for it. NaN becomes infinity."""
    halves = b.sext(read(b, pointer, index, ir.VectorType(I16, 16)), INTS)
    size = b.fmul(b.bitcast(b.shl(b.and_(halves, INTS(0x7FFF)), INTS(13)), FLOATS), FLOATS(2.0**112))
    size = b.select(b.fcmp_ordered("<", size, FLOATS(65536.0)), size, FLOATS(float("inf")))
    return b.select(b.icmp_signed("<", halves, INTS(0)), b.fneg(size), size)


@primitive(types.none)
def store(b: Builder, pointer: Value, index: Value, x: Value) -> None:
    write(b, pointer, index, x)


@primitive(types.none)
def store_int16(b: Builder, pointer: Value, index: Value, x: Value) -> None:
    write(b, pointer, index, emit_round(b, x, I16))


@primitive(types.none)
def store_int8(b: Builder, pointer: Value, index: Value, x: Value) -> None:
    write(b, pointer, index, emit_round(b, x, I8))


prefetch = primitive(types.none)(emit_prefetch)

# Arithmetic. A float stands for sixteen copies of itself, here and beside + - * /.

larger = primitive(VEC)(emit_max)
smaller = primitive(VEC)(emit_min)


def _define(python_operator: Callable[[Any, Any], Any], instruction: str) -> None:
    apply = primitive(VEC)(lambda b, x, y: getattr(b, instruction)(x, y))
    overload(python_operator)(lambda x, y: (lambda x, y: apply(x, y)) if VEC in (x, y) else None)


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), "f" + _name)
_define(operator.truediv, "fdiv")


@primitive(VEC)
def full(b: Builder, x: Value) -> Value:
    return x


@primitive(VEC)
def where_above(b: Builder, x: Value, threshold: Value, value: Value) -> Value:
    """`value` in the lanes where x > threshold, and 0 in the others."""
    return b.select(b.fcmp_ordered(">", x, threshold), value, FLOATS(0.0))


@primitive(VEC)
def keep_first(b: Builder, x: Value, count: Value, filler: Value) -> Value:
    """`x` in the first `count` lanes, which may be none or all, and `filler` in the others."""
    return b.select(b.icmp_signed("<", INTS(list(range(16))), splat(b, b.trunc(count, I32))), x, filler)


@primitive(types.float32)
def total(b: Builder, x: Value) -> Value:
    return emit_fold(b, x, b.fadd)


@primitive(types.float32)
def largest(b: Builder, x: Value) -> Value:
    return emit_fold(b, x, functools.partial(emit_max, b))


@primitive(VEC)
def exp2(b: Builder, x: Value) -> Value:
    """2 ** x to within 3e-7, for x from -100 to 100. Exactly 0 below that, and flat above. NaN stays NaN."""
    bounded = emit_min(b, FLOATS(100.0), emit_max(b, FLOATS(-100.0), x))
    rounded = b.fadd(bounded, ROUNDER)
    fraction = b.fsub(bounded, b.fsub(rounded, ROUNDER))
    power = FLOATS(1.535336e-4)
    for coefficient in (1.339887e-3, 9.618437e-3, 5.550332e-2, 0.24022648, 0.69314720, 1.0):
        power = b.fadd(b.fmul(power, fraction), FLOATS(coefficient))
    exponent = b.shl(b.add(b.bitcast(rounded, INTS), INTS(127)), INTS(23))
    power = b.fmul(power, b.bitcast(exponent, FLOATS))
    return b.select(b.fcmp_unordered(">", x, FLOATS(-100.0)), power, FLOATS(0.0))


# Threads.


@primitive(types.int64)
def atomic_add(b: Builder, pointer: Value, amount: Value) -> Value:
    """Returns the value from before."""
    return b.atomic_rmw("add", pointer, amount, "acq_rel")


@primitive(types.int64)
def atomic_read(b: Builder, pointer: Value) -> Value:
    return b.load_atomic(pointer, "acquire", 8)


@primitive(types.int32)
def yield_core(b: Builder) -> Value:
    return call(b, "sched_yield", I32)
