"""The processors that kernels are compiled for, and the register tile that suits each."""

from dataclasses import dataclass, replace
from functools import cache

from rillflow import _lazy


@dataclass(frozen=True)
class Target:
    """A processor, as far as code generation cares."""

    triple: str
    cpu: str
    features: str
    registers_per_vector: int = 1

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    @property
    def lanes(self) -> int:
        """How many float32 values make one vector."""
        register = 16 if self.has("avx512f") else 8 if self.has("avx") else 4
        return register * self.registers_per_vector

    def interleaved(self) -> "Target":
        """With vectors of several registers, whose chains of latencies overlap."""
        return replace(self, registers_per_vector=min(4, 32 // self.lanes))

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns of a product's sums that stay in registers.

        Six rows leave enough general registers for their addresses. The columns take three
        quarters of the vector registers, and the operands use the rest.
        """
        registers = 16 if self.is_x86 and not self.has("avx512f") else 32
        return 6, self.lanes * registers // 8


NVIDIA = Target("nvptx64-nvidia-cuda", "sm_75", "+ptx81")
"""The oldest GPUs that CUDA 13 serves. The driver assembles their code for any later one."""
AMPERE = replace(NVIDIA, cpu="sm_80")
"""From these on, one instruction rounds two floats to bfloat16."""


@cache
def host() -> Target:
    """The processor that this process runs on."""
    llvm = _lazy.module("llvmlite.binding")
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on some platforms; the CPU's name implies them.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
