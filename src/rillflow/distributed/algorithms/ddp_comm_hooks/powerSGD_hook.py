"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): gradients travel as products of thin matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from rillflow._comm.futures import Future
from rillflow._comm.process_group import ProcessGroup
from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_positive
from rillflow._operators import cat
from rillflow.distributed import GradBucket, ReduceOp, all_reduce
from rillflow.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

__all__ = ["PowerSGDState", "batched_powerSGD_hook", "powerSGD_hook"]


class PowerSGDState:
    """The settings of `powerSGD_hook`, and what it keeps between steps.

    The first `start_powerSGD_iter` steps average plainly. After them a matrix is sent as two
    factors of `matrix_approximation_rank` columns, if that is over `min_compression_rate` times
    less. `use_error_feedback` adds what was lost to the next step's gradient, and `warm_start`
    starts from the last step's factor. `batch_tensors_with_same_shape` is only a hint, and nothing
    is logged: ask `compression_stats`. A pickle leaves out the group, and loads with all ranks.
    """

    def __init__(
        self,
        process_group: ProcessGroup | None,
        matrix_approximation_rank: int = 1,
        start_powerSGD_iter: int = 1000,
        min_compression_rate: float = 2,
        use_error_feedback: bool = True,
        warm_start: bool = True,
        orthogonalization_epsilon: float = 0,
        random_seed: int = 0,
        compression_stats_logging_frequency: int = 10000,
        batch_tensors_with_same_shape: bool = False,
    ) -> None:
        check_positive("matrix_approximation_rank", matrix_approximation_rank, ValueError)
        self.process_group = process_group
        self.matrix_approximation_rank = matrix_approximation_rank
        self.start_powerSGD_iter = start_powerSGD_iter
        self.min_compression_rate = min_compression_rate
        self.use_error_feedback, self.warm_start = use_error_feedback, warm_start
        self.orthogonalization_epsilon = orthogonalization_epsilon
        self.rng = np.random.default_rng(random_seed)
        self.error_dict: dict[int, Tensor] = {}
        self.q_memory_dict: dict[Hashable, Tensor] = {}
        self.iter = self.total_numel_before_compression = self.total_numel_after_compression = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"process_group": None}

    def compression_stats(self) -> tuple[float, int, int]:
        """The ratio of the elements that were compressed to those that were sent, and both."""
        before, after = self.total_numel_before_compression, self.total_numel_after_compression
        return before / after if after else 0, before, after

    def _average(self, tensors: Sequence[Tensor]) -> None:
        """In place, and in one collective."""
        if tensors:
            all_reduce(
                flat := cat([x.flatten() for x in tensors]), ReduceOp.AVG, self.process_group
            )
            for tensor, part in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def _orthonormalize(self, matrix: Tensor) -> Tensor:
        """Gram-Schmidt in place, twice for each column. One of zeros stays so."""
        for index in range(matrix.shape[1]):
            earlier, column = matrix[:, :index], matrix[:, index : index + 1]
            for _ in range(2):
                column -= earlier @ (earlier.t() @ column)
                length = column.norm() + self.orthogonalization_epsilon
                column /= length.masked_fill(length == 0, 1)
        return matrix

    def _start(self, key: Hashable, matrix: Tensor) -> Tensor:
        """The right factor to start from. A column that became zero would stay so for good."""
        shape = matrix.shape[1], min(*matrix.shape, self.matrix_approximation_rank)
        last = self.q_memory_dict.get(key)
        if last is None or last.shape != shape or not (last.isfinite().all() and last.any(0).all()):
            last = matrix.new_tensor(self.rng.standard_normal(shape))
        return self._orthonormalize(last)

    def _approximate(self, bucket: int, matrices: Sequence[Tensor]) -> list[Tensor]:
        """One step of power iteration towards the average of each matrix."""
        matrices = [x._upcast() for x in matrices]
        lefts = [x @ self._start((bucket, i), x) for i, x in enumerate(matrices)]
        self._average(lefts)
        rights = [x.t() @ self._orthonormalize(p) for x, p in zip(matrices, lefts, strict=True)]
        self._average(rights)
        self.total_numel_after_compression += sum(x.numel() for x in (*lefts, *rights))
        if self.warm_start:
            self.q_memory_dict |= {(bucket, i): right for i, right in enumerate(rights)}
        return [left @ right.t() for left, right in zip(lefts, rights, strict=True)]

    def _step(self, bucket: GradBucket, compress: Callable[[], None]) -> Future[Tensor]:
        buffer, index = bucket.buffer(), bucket.index()
        if self.iter < self.start_powerSGD_iter:
            self._average([buffer])
        else:
            if (error := self.error_dict.get(index)) is not None and error.shape == buffer.shape:
                buffer += error
            wanted = buffer.clone() if self.use_error_feedback else None
            self.total_numel_before_compression += len(buffer)
            compress()
            if wanted is not None:
                self.error_dict[index] = (wanted - buffer).nan_to_num(0, 0, 0)
        self.iter += bucket.is_last()
        return noop_hook(None, bucket)


def powerSGD_hook(state: PowerSGDState, bucket: GradBucket) -> Future[Tensor]:
    """Compress each gradient on its own, as a matrix with its first dimension as the rows."""

    def pays(gradient: Tensor) -> bool:
        if not gradient.ndim or not gradient.numel():
            return False
        rows, columns = len(gradient), gradient.numel() // len(gradient)
        rank = min(rows, columns, state.matrix_approximation_rank)
        return (rows + columns) * rank * state.min_compression_rate < rows * columns

    def compress() -> None:
        gradients = bucket.gradients()
        state._average(plain := [x for x in gradients if not pays(x)])
        state.total_numel_after_compression += sum(x.numel() for x in plain)
        large = list(filter(pays, gradients))
        results = state._approximate(bucket.index(), [x.reshape(len(x), -1) for x in large])
        for gradient, result in zip(large, results, strict=True):
            gradient.copy_(result.view(gradient.shape))

    return state._step(bucket, compress)


def batched_powerSGD_hook(state: PowerSGDState, bucket: GradBucket) -> Future[Tensor]:
    """Compress the whole bucket as one square matrix, which is quicker and less exact."""

    def compress() -> None:
        side = math.isqrt(max(len(buffer := bucket.buffer()) - 1, 0)) + 1
        square = cat([buffer, buffer.new_zeros(side * side - len(buffer))]).view(side, side)
        buffer.copy_(state._approximate(bucket.index(), [square])[0].view(-1)[: len(buffer)])

    return state._step(bucket, compress)
