"""What programs ask about the processor."""

from rillflow._codegen.target import host as _host


def get_cpu_capability() -> str:
    """The widest of "AVX512" and "AVX2" that the kernels use, or else "DEFAULT"."""
    return "AVX512" if _host().has("avx512f") else "AVX2" if _host().has("avx2") else "DEFAULT"
