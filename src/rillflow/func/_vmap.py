"""`vmap`: a function of one example, run once for a whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.batching import Batch, batch_result, into_batch
from rillflow._core.checks import as_int, canonical_dim, check_choice, check_positive, describe
from rillflow._core.duals import with_all_tangents
from rillflow._core.pytree import broadcast_prefix, tree_leaves, tree_structure, tree_unflatten
from rillflow._core.tensor import Tensor
from rillflow._operators import cat
from rillflow._ops.random.generator import saved_defaults
from rillflow.autograd._linearization import check_tensors

RANDOMNESS = ("error", "different", "same")


def check_chunk_size(caller: str, size: int | None) -> None:
    if size is not None:
        check_positive(f"{caller}: chunk_size", as_int(f"{caller}: chunk_size", size), ValueError)


def check_callable(caller: str, func: Any) -> None:
    if not callable(func):
        raise TypeError(f"{caller}: func must be callable, not {describe(func)}")


def _batch_in_front(value: Any, dim: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"vmap: {describe(value)} is no tensor, so its in_dims must be None")
    if not -value.ndim <= (dim := as_int("vmap: in_dims", dim)) < value.ndim:
        raise ValueError(f"vmap: a tensor of shape {tuple(value.shape)} has no dimension {dim}")
    return value.movedim(dim, 0) if dim else value


def _check_no_own_batch(args: Sequence[Any], in_dims: Any) -> None:
    """A container such as a TensorDict would keep the whole batch's size inside the function."""
    dims = in_dims if isinstance(in_dims, list | tuple) else [in_dims] * len(args)
    for value, dim in zip(args, dims, strict=False):
        if dim is not None and hasattr(type(value), "_add_batch_dim"):
            raise NotImplementedError(
                f"vmap: a {type(value).__name__} has a batch size of its own, and cannot be mapped;"
                " pass its tensors in a dict"
            )


def _result(value: Any, dim: int | None, batch: Batch) -> Any:
    if dim is not None:
        check_tensors("vmap: the results of func", [value], ValueError)
        return batch_result(value, batch, canonical_dim(dim, value.ndim + 1, "vmap: out_dims"))
    parts = with_all_tangents(value) if isinstance(value, Tensor) else ()
    if any(batch.axis in part._spec.axes for part in parts):
        raise ValueError("vmap: a result that differs between examples needs an out_dims")
    return value


def _joined(chunks: Sequence[Any], dim: int | None) -> Any:
    return chunks[0] if dim is None or len(chunks) == 1 else cat(chunks, dim)


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """The function that maps `func` over the slices along `in_dims`, and stacks the results.

    `func` runs once, or once for each `chunk_size` slices, and each operator in it takes them all.
    So it cannot read a mapped tensor's values in Python, nor write one into a tensor that is not
    mapped. An argument whose `in_dims` is None is passed whole. `randomness` says whether the
    slices get "different" random numbers or the "same", or drawing any is an "error".

    >>> flow.func.vmap(flow.dot, (0, None))(flow.eye(2), flow.tensor([3.0, 4.0]))
    tensor([3., 4.])
    """
    check_callable("vmap", func)
    check_choice("vmap: randomness", randomness, RANDOMNESS, RuntimeError)
    check_chunk_size("vmap", chunk_size)

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        _check_no_own_batch(args, in_dims)
        leaves, structure = tree_leaves(args), tree_structure(args)
        dims = enumerate(broadcast_prefix("vmap: in_dims", in_dims, args))
        whole = {i: _batch_in_front(leaves[i], dim) for i, dim in dims if dim is not None}
        if not whole:
            raise ValueError("vmap: at least one positional argument must be a mapped tensor")
        if len(sizes := sorted({len(x) for x in whole.values()})) != 1:
            raise ValueError(f"vmap: the mapped dimensions must have one size, got {sizes}")
        is_cut = chunk_size is not None and chunk_size < sizes[0]
        pieces = zip(*(x.split(chunk_size) if is_cut else [x] for x in whole.values()), strict=True)
        rewind, chunks = saved_defaults() if is_cut and randomness == "same" else None, []
        for piece in pieces:
            if rewind is not None:
                rewind()
            with Batch(len(piece[0]), randomness) as batch:
                for i, x in zip(whole, piece, strict=True):
                    leaves[i] = into_batch(x, batch)
                result = func(*tree_unflatten(leaves, structure), **kwargs)
                single = isinstance(result, Tensor) and isinstance(out_dims, tuple)
                places = broadcast_prefix(
                    "vmap: out_dims", out_dims, [result] if single else result
                )
                pairs = zip(tree_leaves(result), places, strict=True)
                chunks.append([_result(x, dim, batch) for x, dim in pairs])
        joined = list(map(_joined, zip(*chunks, strict=True), places))
        return tree_unflatten(joined, tree_structure(result))

    return mapped
