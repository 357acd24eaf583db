"""Global tensors in every layout, made without the code that the tests check."""

import itertools

import numpy as np

import rillflow as flow
from rillflow._core.spec import make_spec
from rillflow._distributed.shards import wrap_shard

S, B, P = flow.sbp.split, flow.sbp.broadcast, flow.sbp.partial_sum
RANK, WORLD = flow.env.get_rank(), flow.env.get_world_size()
ROW = flow.placement.all("cpu")
MESH = flow.placement("cpu", [[0, 1], [2, 3]]) if WORLD == 4 else ROW
"""Four ranks are tested as a 2×2 mesh."""


def layouts(ndim, placement=MESH):
    return list(itertools.product([*map(S, range(ndim)), B, P], repeat=placement.ranks.ndim))


def _term(x, count, index):
    """Terms that add up exactly, and of which none is the whole."""
    if x.dtype is flow.bool:
        return x & (flow.arange(x.numel()).view(x.shape) % count == index)
    if x.dtype.is_floating_point or x.dtype.is_complex:
        return x / 2 ** min(index + 1, count - 1) if not x.dtype.is_complex else x * (index == 0)
    return x - (count - 1) if index == 0 else flow.ones_like(x)


def shard_of(x, placement, sbp):
    if RANK not in placement.ranks:
        return x.new_empty(0)
    for one, count, index in zip(
        sbp, placement.ranks.shape, np.argwhere(placement.ranks == RANK)[0].tolist(), strict=True
    ):
        if one != B:
            x = _term(x, count, index) if one == P else x.tensor_split(count, one.dim)[index]
    return x.clone(memory_format=flow.contiguous_format)


def distribute(x, sbp, placement=MESH):
    """A leaf with the value of an array or a local tensor that every rank has."""
    x = x.detach() if flow.is_tensor(x) else flow.tensor(x)
    layout = placement._sharding(sbp)
    return wrap_shard(
        shard_of(x, placement, layout.sbp), make_spec(tuple(x.shape), x.dtype), layout
    )


def _assert_values(actual, expected, tolerance):
    assert actual.shape == expected.shape
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual, expected, tolerance, tolerance)


def check(tensor, expected, tolerance=1e-6):
    """The whole value is right, and so is every replica of a shard."""
    expected = expected.detach().numpy() if flow.is_tensor(expected) else np.asarray(expected)
    assert tensor.is_global and tensor.shape == expected.shape
    _assert_values(tensor.detach().numpy(), expected, tolerance)
    if P not in tensor.sbp:
        own = shard_of(flow.tensor(expected), tensor.placement, tensor.sbp)
        _assert_values(tensor.detach().to_local().numpy(), own.numpy(), tolerance)
