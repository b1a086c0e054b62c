"""Which instructions the kernels use on this machine. Their sums are exact, so every choice gives the same bits."""

from typing import NamedTuple

from numba.core.registry import cpu_target


class InstructionSet(NamedTuple):
    """The three strings after the name are LLVM intrinsics. With none, the kernels use plain widening multiplies."""

    name: str
    lanes: int  # int32s in a register
    registers: int
    multiply_pairs: str = ""  # (x, y): each lane is the dot product of two int16s of each
    dot_pairs: str = ""  # (sums, x, y): the same, added to the sums
    dot_bytes: str = ""  # (sums, x, y): likewise for four int8s of each
    byte_offset: int = 0  # added to 8-bit weights, where `dot_bytes` takes its first operand as unsigned
    winograd: bool = False  # additions have pipes of their own, so trading multiplications for them pays


AVX512 = InstructionSet("AVX-512", 16, 32, multiply_pairs="llvm.x86.avx512.pmaddw.d.512")
AVX512_VNNI = InstructionSet(
    "AVX-512 VNNI",
    16,
    32,
    dot_pairs="llvm.x86.avx512.vpdpwssd.512",
    dot_bytes="llvm.x86.avx512.vpdpbusd.512",
    byte_offset=128,
)
AVX2 = InstructionSet("AVX2", 8, 16, multiply_pairs="llvm.x86.avx2.pmadd.wd")
AVX_VNNI = InstructionSet(
    "AVX-VNNI",
    8,
    16,
    dot_pairs="llvm.x86.avx512.vpdpwssd.256",
    dot_bytes="llvm.x86.avx512.vpdpbusd.256",
    byte_offset=128,
)
SSE2 = InstructionSet("SSE2", 4, 16, multiply_pairs="llvm.x86.sse2.pmadd.wd")
NEON = InstructionSet("NEON", 4, 32)
NEON_DOT = InstructionSet("NEON dotprod", 4, 32, dot_bytes="llvm.aarch64.neon.sdot.v4i32.v16i8")
PORTABLE = InstructionSet("portable", 4, 32)


def choose(triple: str, cpu: str, features: str) -> InstructionSet:
    """The best set for a target, given in LLVM's terms."""
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        # LLVM may list no features on macOS, where the processor's name implies them.
        return NEON_DOT if "dotprod" in enabled or cpu.startswith("apple-m") else NEON
    if not triple.startswith("x86_64"):
        return PORTABLE
    if {"avx512bw", "avx512vnni"} <= enabled:
        return AVX512_VNNI._replace(winograd=cpu == "znver5")
    if "avx512bw" in enabled:
        return AVX512
    if "avxvnni" in enabled:
        return AVX_VNNI
    return AVX2 if "avx2" in enabled else SSE2


# Numba's target, not the host: NUMBA_ENABLE_AVX, NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can each take features away,
# and LLVM aborts the process on an intrinsic that its target lacks.
INSTRUCTIONS = choose(*cpu_target.target_context.codegen().magic_tuple())
