"""Explicit SIMD for Numba: a vector of sixteen floats, and the operations on it.

Numba's own vectoriser picks a width, and with it an order of sums, to suit the machine. These vectors are sixteen
wide everywhere (LLVM spreads them over the registers there are), so every machine computes the same bits.

Each primitive is a function that emits LLVM IR. Kernels call it without the first argument, the IR builder.
"""

import functools
import hashlib
import inspect
import operator
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

Vec: TypeAlias = Any  # in a kernel: sixteen floats
Pointer: TypeAlias = Any  # in a kernel: an array, or a place in one; nothing checks bounds
Builder: TypeAlias = Any  # in an emitter: llvmlite's IR builder
Value: TypeAlias = Any  # in an emitter: an IR value
Function = TypeVar("Function", bound=Callable[..., Any])

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, HALVES, INTS = (ir.VectorType(kind, 16) for kind in (F32, ir.HalfType(), I32))
LOG2_E = 1.4426950408889634

# Numba's cache notices a change only in the cached function's own file, or in its closure. So each entry point
# closes over this.
SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


def kernel(function: Function, cache: bool = False) -> Function:
    """Compiles without the GIL, reference counts or exceptions. A kernel cannot allocate."""
    options = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
    return cast(Function, njit(function, cache=cache, no_cpython_wrapper=not cache, **options))


def inlined(function: Function) -> Function:
    """A kernel that becomes part of its caller. A call would copy its tuples, and Numba would compile it twice over."""
    return cast(Function, njit(function, inline="always"))


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. It is cached on disk, with all that it calls."""
    return kernel(function, cache=True)


class VecType(types.Type):  # type: ignore[misc]
    """Numba's name for sixteen floats."""


VEC = VecType("vec")
register_model(VecType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def primitive(result: Any) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Makes an emitter callable from kernels. It gets arrays as pointers, integers as i64 and floats as vectors.

    `result` is a Numba type, or a function from the first argument's type to one.
    """

    def lower(context: Any, b: Builder, kind: Any, value: Value) -> Value:
        if isinstance(kind, types.Array):
            return context.make_array(kind)(context, b, value).data
        if isinstance(kind, types.Float):
            return splat(b, context.cast(b, value, kind, types.float32))
        return context.cast(b, value, kind, types.int64) if isinstance(kind, types.Integer) else value

    def decorate(emit: Callable[..., Value]) -> Callable[..., Any]:
        def generate(context: Any, b: Builder, signature: Any, values: list[Value]) -> Value:
            made = emit(b, *(lower(context, b, *pair) for pair in zip(signature.args, values, strict=True)))
            return context.get_dummy_value() if result == types.none else made

        @functools.wraps(emit)
        def typer(_: Any, *kinds: Any) -> Any:
            return (result(kinds[0]) if inspect.isfunction(result) else result)(*kinds), generate

        return cast(Callable[..., Any], intrinsic(typer))

    return decorate


# Building blocks for emitters.


def call(b: Builder, name: str, result: Any, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def shuffle(b: Builder, vector: Value, lanes: Iterable[int]) -> Value:
    order = list(lanes)
    return b.shuffle_vector(vector, vector, ir.VectorType(I32, len(order))(order))


def splat(b: Builder, scalar: Value, lanes: int = 16) -> Value:
    return shuffle(b, b.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0)), [0] * lanes)


def offset(b: Builder, pointer: Value, index: Value | int, times: int = 1) -> Value:
    return b.gep(pointer, [I64(index * times) if isinstance(index, int) else b.mul(index, I64(times))])


def read(b: Builder, pointer: Value, index: Value | int, kind: Any) -> Value:
    return b.load(b.bitcast(offset(b, pointer, index), kind.as_pointer()), align=1)


def write(b: Builder, pointer: Value, index: Value | int, value: Value) -> None:
    b.store(value, b.bitcast(offset(b, pointer, index), value.type.as_pointer()), align=1)


def emit_fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, z)


def emit_max(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def emit_min(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


def emit_round(b: Builder, x: Value) -> Value:
    return b.fptosi(call(b, "llvm.rint.v16f32", FLOATS, x), INTS)


def emit_prefetch(b: Builder, pointer: Value, index: Value | int) -> None:
    """Starts reading a cache line into the second-level cache. Any address is safe."""
    address = b.bitcast(offset(b, pointer, index), I8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def emit_fold(b: Builder, x: Value, join: Callable[[Value, Value], Value]) -> Value:
    for distance in (8, 4, 2, 1):
        x = join(x, shuffle(b, x, (lane ^ distance for lane in range(16))))
    return b.extract_element(x, I32(0))


# Memory.


@primitive(lambda kind: types.CPointer(kind.dtype))
def at(b: Builder, pointer: Value, index: Value) -> Value:
    """A pointer to an element."""
    return offset(b, pointer, index)


@primitive(VEC)
def load(b: Builder, pointer: Value, index: Value) -> Value:
    return read(b, pointer, index, FLOATS)


@primitive(types.none)
def store(b: Builder, pointer: Value, index: Value, x: Value) -> None:
    write(b, pointer, index, x)


@primitive(types.none)
def store_int16(b: Builder, pointer: Value, index: Value, x: Value) -> None:
    write(b, pointer, index, b.trunc(emit_round(b, x), ir.VectorType(I16, 16)))


@primitive(types.none)
def store_half(b: Builder, pointer: Value, index: Value, x: Value) -> None:
    write(b, pointer, index, b.fptrunc(x, HALVES))


@primitive(types.none)
def store_half_column(b: Builder, pointer: Value, index: Value, x: Value) -> None:
    """Writes down a column of a 16 x 16 block."""
    halves = b.bitcast(b.fptrunc(x, HALVES), ir.VectorType(I16, 16))
    for lane in range(16):
        write(b, offset(b, pointer, index), 16 * lane, b.extract_element(halves, I32(lane)))


# Arithmetic. A float stands for sixteen copies of itself, here and beside + - * /.

fma = primitive(VEC)(emit_fma)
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


@primitive(types.float32)
def total(b: Builder, x: Value) -> Value:
    return emit_fold(b, x, b.fadd)


@primitive(types.float32)
def largest(b: Builder, x: Value) -> Value:
    return emit_fold(b, x, functools.partial(emit_max, b))


@primitive(VEC)
def exp2(b: Builder, x: Value) -> Value:
    """2 ** x to within 2e-7, for x from -100 to 100. Exactly 0 below that, and flat above."""
    bounded = emit_min(b, emit_max(b, x, FLOATS(-100.0)), FLOATS(100.0))
    whole = emit_round(b, bounded)
    fraction, power = b.fsub(bounded, b.sitofp(whole, FLOATS)), FLOATS(1.535336e-4)
    for coefficient in (1.339887e-3, 9.618437e-3, 5.550332e-2, 0.24022648, 0.69314720, 1.0):
        power = emit_fma(b, power, fraction, FLOATS(coefficient))
    power = b.bitcast(b.add(b.bitcast(power, INTS), b.shl(whole, INTS(23))), FLOATS)  # adds to the exponent
    return b.select(b.fcmp_ordered(">", x, FLOATS(-100.0)), power, FLOATS(0.0))


@kernel
def maximum(values: Pointer, count: int) -> float:
    """The largest of `count` values, rounded up to whole vectors."""
    peak = load(values, 0)
    for i in range(16, count, 16):
        peak = larger(peak, load(values, i))
    top: float = largest(peak)
    return top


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
