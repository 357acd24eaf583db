"""Embedding tables."""

from __future__ import annotations

from typing import Any, Self

from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._core.checks import check_rank, check_shape
from rillflow._ops.nn.embedding import padding_row
from rillflow.nn import functional as F
from rillflow.nn import init
from rillflow.nn.modules._layer import Layer, Member
from rillflow.nn.parameter import Parameter

__all__ = ["Embedding", "EmbeddingBag"]


class _Table(Layer):
    """A weight with one row for each entry."""

    weight = Member()

    def _set_table(
        self,
        shape: tuple[int, int],
        padding_idx: int | None,
        given: Tensor | None,
        device: DeviceLike | None,
        dtype: DType | None,
    ) -> None:
        name = type(self).__name__
        self.num_embeddings, self.embedding_dim = shape
        if given is None:
            self.weight = self._parameter(*shape, device=device, dtype=dtype)
        else:
            check_shape(f"{name}: the weight", given, shape)
            self.weight = Parameter(given, given.is_floating_point() or given.is_complex())
        self.padding_idx = padding_row(padding_idx, shape[0], f"{name}: padding_idx")
        if given is None:
            self.reset_parameters()

    @classmethod
    def _around(cls, embeddings: Tensor, freeze: bool, **settings: Any) -> Self:
        check_rank(f"{cls.__name__}: embeddings", embeddings, 2)
        table = cls(*embeddings.shape, **settings | {"_weight": embeddings})
        return table.requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Draw the rows from a standard normal distribution, and clear the padding row."""
        init.normal_(self.weight)
        self._fill_padding_idx_with_zero()

    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0


class Embedding(_Table):
    """A learned vector for each of `num_embeddings` entries. See `functional.embedding`.

    >>> nn.Embedding(10, 4)(flow.tensor([[1, 2, 9]])).shape
    rillflow.Size([1, 3, 4])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._set_table((num_embeddings, embedding_dim), padding_idx, _weight, device, dtype)
        if _freeze:
            self.weight.requires_grad = False

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A table that shares the memory of `embeddings`, and learns only without `freeze`."""
        return cls._around(
            embeddings, freeze, padding_idx=padding_idx, max_norm=max_norm, norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq, sparse=sparse,
        )  # fmt: skip

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type,
            self.scale_grad_by_freq, self.sparse,
        )  # fmt: skip


class EmbeddingBag(_Table):
    """Pools the learned vectors of each bag of entries. See `functional.embedding_bag`.

    >>> nn.EmbeddingBag(10, 4)(flow.tensor([1, 2, 9]), flow.tensor([0, 1])).shape
    rillflow.Size([2, 4])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset
        self._set_table((num_embeddings, embedding_dim), padding_idx, _weight, device, dtype)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A table that shares the memory of `embeddings`, and learns only without `freeze`."""
        return cls._around(
            embeddings, freeze, max_norm=max_norm, norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq, mode=mode, sparse=sparse,
            include_last_offset=include_last_offset, padding_idx=padding_idx,
        )  # fmt: skip

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        return F.embedding_bag(
            input, self.weight, offsets, self.max_norm, self.norm_type, self.scale_grad_by_freq,
            self.mode, self.sparse, per_sample_weights, self.include_last_offset, self.padding_idx,
        )  # fmt: skip
