"""The instruction sets that the CPU generator targets."""

import os
from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Isa:
    triple: str
    cpu: str
    features: str  # in LLVM's form, "+avx2,-avx512f"; lists all that the properties below ask for
    vector_bytes: int

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(name[1:] for name in self.features.split(",") if name.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_avx512(self) -> bool:
        return self.vector_bytes == 64

    @property
    def shuffles_words_quickly(self) -> bool:
        """Whether picking 16-bit lanes from two registers is one operation. Intel's take three."""
        return self.has_avx512 and self.cpu.startswith("znver")

    @property
    def gathers_slowly(self) -> bool:
        """Whether single loads beat the gather instruction."""
        return self.cpu.startswith("znver")

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "fma" in self._enabled

    @property
    def has_f16c(self) -> bool:
        """Whether one instruction converts between fp16 and fp32."""
        return self.is_arm or "f16c" in self._enabled

    @property
    def function_attributes(self) -> str:
        """What every function needs after its parameter list."""
        # The estimates that LLVM would use under `arcp` turn zeros and infinities into NaN.
        attributes = 'nounwind "reciprocal-estimates"="none"'
        if self.is_x86:
            # Left alone, LLVM splits 512-bit vectors in two on most Intel processors.
            bits = 8 * self.vector_bytes
            attributes += f' "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        return attributes


_X86 = "x86_64-unknown-linux-gnu"
_AVX512_FEATURES = ("avx512f", "avx512bw", "avx512dq", "avx512vl")

SSE2 = Isa(_X86, "x86-64", "+sse2", 16)
AVX2 = Isa(_X86, "x86-64-v3", "+avx2,+fma,+f16c", 32)
AVX512 = Isa(_X86, "x86-64-v4", ",".join([AVX2.features, *(f"+{f}" for f in _AVX512_FEATURES)]), 64)
NEON = Isa("aarch64-unknown-linux-gnu", "generic", "+neon", 16)


def describe(triple: str, cpu: str, features: dict[str, bool], capability: str = "") -> Isa:
    """`capability` is a value of `ATEN_CPU_CAPABILITY`, which can only narrow the vectors."""
    vector_bytes = 16
    if triple.startswith("x86_64"):
        if capability == "default":
            return Isa(triple, SSE2.cpu, SSE2.features, SSE2.vector_bytes)
        if capability == "avx2" and all(map(features.get, ("avx2", "fma", "f16c"))):
            return Isa(triple, AVX2.cpu, AVX2.features, AVX2.vector_bytes)  # without any extras
        if capability != "avx2" and all(features.get(name) for name in _AVX512_FEATURES):
            vector_bytes = 64
        else:
            wide = ("avx512", "avx10", "amx")
            features = {name: on and not name.startswith(wide) for name, on in features.items()}
            vector_bytes = 32 if features.get("avx2") else 16
    flags = ",".join(("+" if on else "-") + name for name, on in sorted(features.items()))
    return Isa(triple, cpu, flags, vector_bytes)


@cache
def host_isa() -> Isa:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name implies them
        features = {}
    capability = os.environ.get("ATEN_CPU_CAPABILITY", "")
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, capability)
