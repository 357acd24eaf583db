"""Helpers that Lightning, PyTorch Geometric and Hugging Face's libraries call, beside PyTorch's."""

import pickle
from collections import namedtuple
from importlib import import_module as imported

import pytest
import torch

import rillflow as flow
from rillflow.mock_torch import enable
from tests.scenarios import assert_same, refusal

Pair = namedtuple("Pair", "x y")


def destinations(fw):
    parse = fw._C._nn._parse_to
    calls = [
        parse("cuda:1"),
        parse(fw.float16, True),
        parse("cpu", fw.int8, non_blocking=True),
        parse(fw.ones(1).double()),
        parse(memory_format=fw.channels_last),
    ]
    return [[str(part).rpartition(".")[2] for part in parts] for parts in calls]


def compressed_indices(fw):
    starts = fw._convert_indices_from_coo_to_csr(fw.tensor([1, 1, 3]), 5, out_int32=True)
    columns = fw.tensor([4, 2, 0], dtype=fw.int32)
    expand = fw._convert_indices_from_csr_to_coo
    return starts, expand(starts, columns), expand(starts, columns, out_int32=True, transpose=True)


def printing(fw):
    text, x = fw._tensor_str, fw.arange(4.0).view(2, 2) / 3
    with text.printoptions(precision=1, threshold=7):
        inside = str(x), text.PRINT_OPTS.threshold, text.get_printoptions()
    return inside, text._tensor_str(x, 3), text.PRINT_OPTS.threshold


def own_flattening(fw):
    trees = imported("torch.utils._pytree")
    kind, leaf = trees._get_node_type(Pair(1, 2)), trees.LeafSpec()
    children, context = trees.SUPPORTED_NODES[kind].flatten_fn(Pair(1, 2))
    spec = trees.TreeSpec(kind, context, [leaf, leaf])
    are_leaves = [isinstance(trees.tree_structure(x), trees.LeafSpec) for x in (1, [1])]
    return repr(trees.tree_unflatten(children[::-1], spec)), are_leaves


def profiling(fw):
    with fw.autograd.profiler.profile():
        inside = fw.autograd._profiler_enabled()
    return inside, fw.autograd._profiler_enabled(), fw.profiler.kineto_available()


def odds_and_ends(fw):
    operation = imported("torch.distributed").ReduceOp
    return (
        fw.nn.init._no_grad_uniform_(fw.ones(2, requires_grad=True), 3, 3),
        fw._utils._element_size(fw.bfloat16),
        isinstance(operation.SUM, operation.RedOpType),
        imported("torch.utils.checkpoint").get_device_states([fw.ones(1)], 2),
        refusal(pickle.dumps, iter(fw.utils.data.DataLoader([1]))),
        fw.distributions.Wishart(5.0, fw.eye(2))._bartlett_sampling(fw.Size([3])).shape,
        "USE_MKL=" in fw.__config__.show(),
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "scenario",
    [destinations, compressed_indices, printing, own_flattening, profiling, odds_and_ends],
)
def test_matches_pytorch(scenario):
    expected = scenario(torch)
    with enable():
        assert_same(scenario(flow), expected)
