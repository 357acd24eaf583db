"""Which calls get plans, what makes one stale, and how the caches are bounded."""

import functools
import gc
import signal
import sys
import warnings
import weakref

import numpy as np
import pytest

import rillflow as flow
from rillflow._core import dialect
from rillflow._core.dispatch import call, keys, native_lookup, plans, primitive, recorder
from rillflow._core.dispatch.entry import entry
from rillflow._core.modes import modes
from rillflow.nn import functional as F
from tests.core.dispatch.plans import assert_same_with_plans, facts, planning_at_once
from tests.settings import threads


@pytest.fixture(autouse=True)
def at_once():
    with planning_at_once():
        yield


@pytest.fixture
def unplanned(monkeypatch):
    """The primitives that ran outside any plan."""
    names, apply = [], call.Call.apply

    def noting(self, operands, out):
        names.append(self.primitive.name)
        return apply(self, operands, out)

    monkeypatch.setattr(call.Call, "apply", noting)
    return names


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("optimizer", [flow.optim.SGD, flow.optim.AdamW])
def test_a_training_step_runs_on_plans_alone(device, optimizer, unplanned):
    nn = flow.nn
    with flow.device(device):
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout()
        model, x, labels = nn.Sequential(*layers), flow.randn(6, 4), flow.arange(6) % 2
    updater = optimizer(model.parameters(), lr=0.1)
    for step in range(4):
        unplanned.clear()
        updater.param_groups[0]["lr"] = 0.1 / (step + 1) if optimizer is flow.optim.AdamW else 0.1
        updater.zero_grad()
        first, second = model(x).chunk(2, 1)
        F.cross_entropy(first * second + 1, labels).backward()
        updater.step()
        assert bool(unplanned) or step, "the first step has no plans yet"
    assert unplanned == []


def test_a_primitives_plan_serves_any_number(unplanned):
    x, mul = flow.ones(3), primitive.PRIMITIVES["mul"]
    scaled = [mul(x, 0.5)]
    unplanned.clear()
    scaled += [mul(x, 0.25), mul(x, -4.0)]
    assert unplanned == [] and [y.tolist()[0] for y in scaled] == [0.5, 0.25, -4.0]


def test_equal_values_of_other_types_have_other_plans():
    x = flow.tensor([True, False])
    for _ in range(3):
        assert [(x + n).dtype for n in (1, 1.0, True)] == [flow.int64, flow.float32, flow.bool]
        assert [flow.full((1,), n).signbit().item() for n in (0.0, -0.0)] == [False, True]
        assert [flow.full((1,), n).item() for n in (np.float32(2), np.int32(2))] == [2.0, 2]
        assert [flow.ones(3, 2)[i].shape for i in (1, True, [1], (1,), slice(1, None))] == [
            (2,), (1, 3, 2), (1, 2), (2,), (2, 2),
        ]  # fmt: skip


def test_plans_follow_the_settings_and_the_modes():
    def made():
        return [(x.dtype, x.device.type) for x in (flow.ones(2), flow.ones(2), flow.ones(2))][-1]

    assert made() == (flow.float32, "cpu")
    with flow.device("meta"):
        assert made() == (flow.float32, "meta")
    try:
        flow.set_default_dtype(flow.float64)
        assert made() == (flow.float64, "cpu")
        flow.set_default_device("meta")
        assert made() == (flow.float64, "meta")
    finally:
        flow.set_default_dtype(flow.float32)
        flow.set_default_device(None)


def test_plans_follow_the_dialect_and_the_thread_count():
    def draw():
        flow.manual_seed(0)
        return (flow.rand(300, 300) @ flow.ones(300, 300))[0, 0].item()

    ours = [draw(), draw(), draw()]
    with dialect.selected("torch"):
        theirs = [draw(), draw(), draw()]
    with threads(3):
        ours += [draw(), draw()]
    assert len(set(ours)) == len(set(theirs)) == 1 and ours[0] != theirs[0]


def test_a_call_that_reads_values_gets_no_plan():
    counts = [len(flow.tensor(x).nonzero()) for x in ([0, 0], [0, 1], [1, 1], [0, 0])]
    assert counts == [0, 1, 2, 0]


def test_a_warning_comes_every_time():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            F.mse_loss(flow.zeros(3, 1), flow.zeros(3))
    assert [x.filename for x in caught] == [__file__] * 3


def test_a_plan_names_its_operator_in_a_kernels_error():
    table = flow.zeros(3, 2)
    for _ in range(2):
        F.embedding(flow.tensor([0]), table)
    with pytest.raises(IndexError, match=r"^embedding: .*7"):
        F.embedding(flow.tensor([7]), table)


@pytest.mark.filterwarnings("ignore:a tensor of read-only memory")
def test_a_write_with_a_plan_refuses_what_one_without_does():
    def read_only():
        array = np.ones(4, np.float32)
        array.flags.writeable = False
        return flow.from_numpy(array)

    def attempts():
        leaf, memory = flow.ones(4, requires_grad=True), flow.arange(5.0)
        shared = np.arange(5, dtype=np.float32)
        with flow.no_grad():
            untracked = (leaf * 1).view(4)
        pairs = [
            (leaf * 1, flow.ones(4)), (leaf, flow.ones(4)), (leaf.view(4), flow.ones(4)),
            (flow.ones(4), flow.ones(4)), (read_only(), flow.ones(4)), (untracked, flow.ones(4)),
            (memory[1:], memory[:4]), (flow.from_numpy(shared[1:]), flow.from_numpy(shared[:4])),
        ]  # fmt: skip
        seen = []
        for target, other in pairs:
            try:
                seen.append(facts(target.add_(other)))
            except RuntimeError as error:
                seen.append(str(error))
        assert sum(isinstance(x, str) for x in seen) == 3
        return seen

    assert_same_with_plans(attempts)


def test_a_plan_keeps_no_tensor_alive_and_leaks_no_reference():
    x = flow.ones(4, requires_grad=True)
    array = x._storage.array
    (x * x + 1).sum().backward()
    before = sys.getrefcount(array)
    for _ in range(20):
        (x * x + 1).sum().backward()
    assert sys.getrefcount(array) == before
    gc.disable()
    try:
        memory = weakref.ref(x._storage)
        del x
        assert memory() is None
    finally:
        gc.enable()


def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(plans, "_MOST_PLANS", 10)
    monkeypatch.setattr(plans, "_MOST_COUNTS", 10)
    monkeypatch.setattr(primitive, "_MOST_CALLS", 10)
    for size in range(1, 40):
        assert flow.ones(size).view(size, 1).shape == (size, 1)
        assert max(map(len, (plans._stored, plans._counts, primitive._calls))) <= 10


def test_shapes_that_keep_changing_stop_getting_plans(monkeypatch):
    monkeypatch.setattr(plans.settings, "plan_after", 4)
    for size in range(1, 200):
        for _ in range(6):
            flow.empty(size, device="meta")
    assert 0 < plans._recorded["empty"] < 30


class Holder(flow.Tensor):
    pass


@pytest.mark.parametrize("for_primitive", [False, True])
def test_the_native_lookup_finds_what_the_key_names(for_primitive):
    base, private = flow.ones(2, 3, requires_grad=True), flow.ones(3, 2).clone()
    private._storage.hold(np.ones((2, 3), np.float32).T)
    values = [
        flow.ones(2, 3), base, base.t(), private, private[1], private[2], flow.nn.Parameter(base),
        flow.ones(7).as_subclass(Holder), None, ..., 0, 1, 2**70, True, False, 1.0, 0.0, -0.0, "a",
        float("nan"), -float("nan"),
        np.float32(1), np.int32(1), flow.float32, flow.channels_last, flow.device("cpu"), (), (1,),
        (True,), (1.0,), (base, 1), (1, (2, 3)), flow.Size([1]), 1j, object,
    ]  # fmt: skip
    if not for_primitive:
        values += [[1], [base], slice(1), slice(1, None), slice(True), slice(base), (slice(1), 0)]
    calls = [((x,), {}) for x in values] + [((x, 1), {"dim": 0}) for x in values]
    calls += [((), {name: x}) for x in values for name in ("dim", "out")]
    calls = [x for x in calls if not (for_primitive and flow.is_tensor(x[1].get("dim")))]
    all_keys = [keys.key_of(1, *arguments, for_primitive) for arguments in calls]
    tree, find = {}, native_lookup.compiled()
    for key in all_keys[::2]:
        if not any(token is keys.OPAQUE for token in key):
            functools.reduce(lambda node, x: node.setdefault(x, {}), key, tree)[keys.PLAN] = key
    counts = [sys.getrefcount(x) for x in (tree, tree[1], base, private)]
    found = [find(tree, 1, *arguments, for_primitive) for arguments in calls]
    assert found == [keys._descend(tree, (*key, keys.PLAN)) for key in all_keys]
    assert None in found and any(found) and find(tree, None, (base,), {}, for_primitive) is None
    assert [sys.getrefcount(x) for x in (tree, tree[1], base, private)] == counts


def test_a_list_of_positions_is_a_constant_that_nothing_can_change(unplanned):
    x = flow.arange(4.0, requires_grad=True)
    for _ in range(2):
        unplanned.clear()
        picked = x[[2, 0]]
    assert unplanned == [] and picked.tolist() == [2, 0] and x[[1, 3]].tolist() == [1, 3]
    for _ in range(3):
        assert x.new_tensor([1.0]).add_(1).item() == flow.Tensor([1.0]).add_(1).item() == 2


def test_a_new_nan_finds_the_plan_of_an_earlier_one(unplanned):
    for _ in range(2):
        unplanned.clear()
        x = flow.full((2,), float("nan"))
    assert unplanned == [] and x.isnan().all()


@pytest.mark.parametrize(("rows", "has_plan"), [(20, True), (200, False)])
def test_a_call_of_very_many_steps_gets_no_plan(rows, has_plan, monkeypatch):
    x = flow.ones(rows)
    x.unbind()
    calls, original = [], primitive.Primitive.__call__
    monkeypatch.setattr(
        primitive.Primitive, "__call__", lambda *a, **k: (calls.append(a), original(*a, **k))[1]
    )
    assert len(x.unbind()) == rows and len(calls) == (0 if has_plan else rows)


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs a signal to send")
def test_a_signal_handler_and_a_finalizer_do_not_meet_the_recorder():
    weights, seen = flow.ones(2), []

    class Cycle:
        def __del__(self):
            seen.append((weights * 3).tolist())

    def handler(*details):
        seen.append((weights * 2).tolist())
        raise TimeoutError

    def disturbed(x):
        if modes.tracer is not None:
            garbage = Cycle()
            garbage.itself = garbage
            del garbage
            lists = [[] for _ in range(5000)]
            signal.raise_signal(signal.SIGUSR1)
            del lists
        return x + 1

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            entry("disturbed", disturbed)(weights)
    finally:
        signal.signal(signal.SIGUSR1, before)
    gc.collect()
    assert sorted(seen) == [[2, 2], [3, 3]] and gc.isenabled()


def test_a_layout_that_changes_before_the_recording_leaves_no_plan(monkeypatch):
    record = recorder.Recorder.record

    def after_another_thread(self, composite, args, kwargs):
        args[0]._storage.rewrite()
        return record(self, composite, args, kwargs)

    for is_disturbed in True, False:
        x = flow.zeros(3, 4)
        x._storage.hold(np.zeros((4, 3), np.float32).T)
        with monkeypatch.context() as patch:
            row = x[1]
            if is_disturbed:
                patch.setattr(recorder.Recorder, "record", after_another_thread)
            row.fill_(7)
        assert x.tolist() == [[0] * 4, [7] * 4, [0] * 4]
