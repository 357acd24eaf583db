"""`export.export`, its files, and a graph's runtime state."""

import collections
import copy
import dataclasses
import io
import re

import pytest

import rillflow as flow
from rillflow import export, nn
from rillflow.testing import assert_close
from rillflow.utils import _pytree
from tests.export.test_table import Case
from tests.jit.models import Net
from tests.table import rows

BATCH = [{0: export.Dim("batch", max=9)}]
Pair = collections.namedtuple("Pair", "first second")


def reloaded(program, **options):
    export.save(program, file := io.BytesIO(), **options)
    return export.load(io.BytesIO(file.getvalue()), **options)


def test_state_sizes_and_modes():
    model, x = Net(), flow.randn(5, 2, 4, 4)
    program, twin = export.export(model, (x[:2],), dynamic_shapes=BATCH), copy.deepcopy(model)
    assert program.state_dict["head.weight"] is model.head.weight
    assert list(program.constants) == ["shift"]
    assert "features.1.running_var" in program.graph_signature.buffers_to_mutate.values()
    extra = {"notes": "é", "raw": b"\xff"}
    loaded, expected = reloaded(program, extra_files=extra), twin(x)
    assert extra == {"notes": "é", "raw": b"\xff"}
    for one in program, loaded:
        assert_close(one.module()(x), expected)
        assert_close(one.state_dict, twin.state_dict())
        assert "float32[batch, 2, 4, 4]" in str(one) and one.range_constraints == {"batch": (0, 9)}
    for shape, message in ((10, 2, 4, 4), "0 to 9"), ((2, 2, 4, 6), "x must be"):
        with pytest.raises(RuntimeError, match=message):
            loaded.module()(flow.ones(shape))
    with pytest.raises(NotImplementedError, match="before export"):
        loaded.module().eval()


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight = nn.Parameter(flow.randn(3, 4)[1:, ::2].t())
    module = reloaded(export.export(model, (x := flow.randn(2),))).module()
    assert module.get_parameter("0.weight") is module.get_parameter("1.weight")
    assert_close(module(x), model(x))


@dataclasses.dataclass
class Cache:
    keys_so_far: flow.Tensor


def test_nested_arguments_and_results():
    def model(pair, cache, *, scale):
        pair.first.mul_(scale)
        cache = Cache(flow.cat([cache.keys_so_far, pair.second["x"]]))
        return {1: pair.first.max(0), "rest": [cache, None, "text", pair.first.shape]}

    def arguments():
        return Pair(flow.arange(2.0), {"x": flow.ones(1)}), Cache(flow.zeros(1))

    _pytree.register_dataclass(Cache, serialized_type_name="tests.Cache")
    try:
        module = reloaded(export.export(model, arguments(), {"scale": 3})).module()
        result = module(*(given := arguments()), scale=3)
    finally:
        _pytree._deregister_pytree_node(Cache)
    assert given[0].first.tolist() == [0, 3] and result[1].values == 3 and result[1][1] == 1
    assert type(result["rest"][0]) is Cache and result["rest"][1:] == [None, "text", (2,)]
    record = module(given[0], {"keys_so_far": flow.zeros(1)}, scale=3)["rest"][0]
    assert record.keys_so_far.tolist() == record[0].tolist() == [0, 1]
    with pytest.raises(RuntimeError, match="fixed as 3"):
        module(given[0], {"keys_so_far": flow.zeros(1)}, scale=4)


class Inference(nn.Graph):
    def __init__(self, model):
        super().__init__(enable_get_runtime_state_dict=True, debug_max_py_stack_depth=1)
        self.model, self.builds = model, []

    def build(self, x):
        self.builds.append(x.shape[0])
        return self.model(x)


@pytest.mark.parametrize("with_eager", [False, True])
def test_a_graphs_runtime_state(with_eager):
    graph, x = Inference(model := nn.Linear(3, 2)), flow.randn(4, 3)
    with pytest.raises(RuntimeError, match="call the graph first"):
        graph.runtime_state_dict()
    graph(x), graph(x[:1])
    flow.save(graph.runtime_state_dict(with_eager=with_eager), file := io.BytesIO())
    state = nn.Graph.runtime_state_dict_to(flow.load(io.BytesIO(file.getvalue())), "cpu")
    (second := Inference(copy.deepcopy(model))).load_runtime_state_dict(state)
    assert second.is_compiled
    for size in 4, 1, 2:
        assert_close(second(x[:size]), model(x[:size]))
    assert second.builds == [2]
    nn.init.zeros_(second.model.weight)
    assert_close(second(x[:1])[0], model.bias)
    with pytest.raises(ValueError, match="differs" if with_eager else "with_eager=True"):
        (second if with_eager else nn.Graph()).load_runtime_state_dict(state)
    if with_eager:
        (bare := nn.Graph()).load_runtime_state_dict(state, warmup_with_run=False)
        assert_close(bare(x), model(x))
        with pytest.raises(RuntimeError, match="no loaded program"):
            bare(x[:2])


def test_a_runtime_state_neither_ties_weights_nor_shares_buffers():
    tied, apart = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    tied[1].weight, x = tied[0].weight, flow.randn(4, 3)
    (graph := Inference(tied))(x)
    (second := Inference(apart)).load_runtime_state_dict(graph.runtime_state_dict())
    assert_close(second(x), apart(x))
    (graph := Inference(norm := nn.BatchNorm1d(3)))(x)
    (bare := nn.Graph()).load_runtime_state_dict(graph.runtime_state_dict(with_eager=True))
    bare(x)
    assert norm.num_batches_tracked == 1


LACKED = "ldl|ldl_solve"


@pytest.mark.whole_table
def test_the_sample_table_is_saved_and_loaded(request, full):
    families = request.config.option.family
    table, count = rows.load(families)[:: 1 if full or families else 29], 0
    faults = []
    for case in (Case(row, x) for row in table for x in row.good[: None if full else 1]):
        if not (expected := case(*case.inputs)) or case.row.reads_values:
            continue
        try:
            loaded = reloaded(export.export(case, tuple(case.inputs)))
        except RuntimeError as error:
            if not re.search(rf"lacks its step ({LACKED})$", str(error)):
                faults.append(f"{case}: {error}")
            continue
        results, count = loaded.module()(*case.inputs), count + 1
        if (
            "Draw" not in str(loaded)
            and "full(None" not in str(loaded)
            and "resize" not in case.row.name
        ):
            assert_close(results, expected, equal_nan=True, msg=lambda text: f"{case}: {text}")  # noqa: B023
    assert count and not faults, "\n".join(faults)
