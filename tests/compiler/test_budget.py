"""What is compiled, how often, and when a function runs eagerly instead."""

import weakref

import pytest

import rillflow as flow
from rillflow import compiler, nn
from rillflow._backends.cpu.runtime import allocator
from rillflow._transforms.deferral import stretch
from rillflow.compiler import _budget, _session, _weights
from tests.compiler.compiling import counting_compilations, never_pausing, strict
from tests.table.running import assert_close

pytestmark = strict


def chain(x):
    return ((x * 2 + 1).relu() * x - 3).abs()


def compiled_calls(function, arguments):
    """For each call, whether compiled code ran."""
    found = []
    for x in arguments:
        with compiler.watch() as report:
            function(x)
        found.append(report.graph_count > 0)
    return found


def test_numbers_and_offsets_compile_nothing_new():
    weight, data = nn.Parameter(flow.ones(4)), flow.randn(80)
    optimizer = flow.optim.AdamW([weight])

    @flow.compile
    def step(number):
        optimizer.param_groups[0]["lr"] = 1 / number
        optimizer.zero_grad()
        (weight * data[4 * number : 4 * number + 4] * (0.5**number) + number).sum().backward()
        optimizer.step()

    with never_pausing(), counting_compilations() as compiled:
        step(1), step(2)
        compiled.clear()
        assert all(compiled_calls(step, range(3, 20))) and not compiled


def test_shapes_that_keep_changing_stop_compiling():
    function = flow.compile(chain)
    with never_pausing(), counting_compilations() as compiled:
        for size in range(1, 60):
            assert_close(function(x := flow.randn(size)), chain(x))
        assert len(compiled) == _budget._FREE_ROUNDS
        assert compiled_calls(function, [flow.ones(100)] * 3) == [False, True, True]
        for size in list(range(1, 60)) * 20:
            function(flow.ones(size))
    assert len(compiled) == _budget._MOST_ROUNDS


@pytest.mark.parametrize(("dynamic", "count"), [(True, 2), (False, 7)])
def test_dynamic_says_how_soon_a_new_shape_is_compiled(dynamic, count):
    compiler.reset()
    found = compiled_calls(flow.compile(chain, dynamic=dynamic), map(flow.ones, range(1, 8)))
    assert found == [True] * count + [False] * (7 - count)


def test_small_work_runs_eagerly_until_the_tensors_grow():
    function, small, large = flow.compile(chain), flow.ones(4), flow.ones(2**19)
    assert sum(compiled_calls(function, [small] * 500)) == _budget._TRIAL_CALLS
    assert all(compiled_calls(function, [large] * 300)[-20:])


def test_a_long_call_that_loses_goes_on_eagerly(monkeypatch):
    def loop(x):
        for _ in range(1000):
            x = x + (x * 0.001).sum().item()
        return x

    stretches, code_for = [], _session._Session.code_for
    monkeypatch.setattr(
        _session._Session, "code_for", lambda *given: stretches.append(1) or code_for(*given)
    )
    assert_close(flow.compile(loop)(flow.ones(2)), loop(flow.ones(2)), tolerance=1e-5)
    assert 0 < len(stretches) < 300


def test_a_stretch_holds_few_inputs_alive(monkeypatch):
    monkeypatch.setattr(stretch, "MOST_HELD_BYTES", 1000)
    alive, counts = weakref.WeakSet(), []

    def total():
        result = flow.zeros(100)
        for _ in range(20):
            alive.add((x := flow.tensor([1.0] * 100))._storage)
            result = result + x
            counts.append(len(alive))
        return result

    assert flow.compile(total)().tolist() == [20] * 100 and max(counts) <= 4


def test_no_memory_stays_in_use_between_calls():
    x, function = flow.ones(256, 256), flow.compile(lambda x: ((x @ x).sin() @ x).sum())
    before = allocator.usage()[0]
    assert compiled_calls(function, [x]) == [True] and allocator.usage()[0] <= before


def test_weights_are_prepared_once_for_all_batch_sizes_and_die_with_the_model():
    compiler.reset()
    model = nn.Linear(64, 64)
    function = flow.compile(model)
    with flow.no_grad(), compiler.watch() as report:
        function(flow.ones(32, 64))
        (forms,) = _weights._prepared.values()
        ((_, first),) = forms.values()
        function(flow.ones(48, 64))
    assert all("packed=True" in x.program for x in report.graphs)
    assert [arrays for _, arrays in forms.values()] == [first]
    del model, function
    assert not _weights._prepared


def test_weights_that_keep_changing_are_no_longer_prepared():
    model, x = nn.Linear(64, 64), flow.ones(32, 64)
    function = flow.compile(model)
    with flow.no_grad(), never_pausing(), compiler.watch() as report:
        for _ in range(12):
            model.weight.mul_(0.9)
            assert_close(function(x), model(x), tolerance=1e-5)
    assert "packed=True" in report.graphs[0].program
    assert "packed=False" in report.graphs[-1].program


def test_a_product_of_unchanged_tensors_is_computed_in_every_call():
    a, b = flow.ones(64, 64), flow.ones(64, 64)
    with flow.no_grad():
        report = compiler.explain(lambda: (a @ b) @ b)()
    assert report.graphs[0].program.count("matmul") == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda _, function: _ - function,
        lambda _, function=None: _ - function,
        lambda _, *, function: _ - function,
        lambda _, /, function: _ - function,
        lambda _, **others: _ - others["function"],
    ],
)
def test_arguments_arrive_whether_or_not_a_function_pauses(function):
    compiled, x = flow.compile(function), flow.ones(2)
    with compiler.watch() as report:
        assert all(compiled(x, function=x * 3).tolist() == [-2, -2] for _ in range(30))
    assert report.graph_count == _budget._TRIAL_CALLS
    with pytest.raises(TypeError, match=r"<lambda>\(\) missing"):
        compiled()


def test_many_breaks_on_small_tensors_are_seldom_deferred():
    def function(x):
        for _ in range(20):
            x = x * 0.5 + 1 if x.sum() > 0 else x - 1
        return x

    found = compiled_calls(flow.compile(function), [flow.ones(16)] * 3000)
    assert found[0] and sum(found[_budget._TRIAL_CALLS :]) <= 1


def test_calls_that_raise_stop_compiling_too():
    @flow.compile
    def check(x):
        if chain(x).sum() >= 0:
            raise ValueError

    with never_pausing(), counting_compilations() as compiled:
        for size in range(1, 20):
            with pytest.raises(ValueError):
                check(flow.ones(size))
    assert len(compiled) == _budget._FREE_ROUNDS


def test_functions_whose_backward_never_runs_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(_session, "_MOST_RECORDED", 4)
    monkeypatch.setattr(_session, "_recorded", {})
    x = flow.ones(2, requires_grad=True)
    losses = [flow.compile(chain)(x).sum() for _ in range(10)]
    assert len(_session._recorded) == 4
    with compiler.watch() as report:
        losses[-1].backward()
    assert report.graph_count


def test_pauses_grow_while_a_function_keeps_losing():
    found = compiled_calls(flow.compile(lambda x: x * 2), [flow.ones(4)] * 50_000)
    tries = [i for i, is_compiled in enumerate(found) if is_compiled][_budget._TRIAL_CALLS - 1 :]
    assert tries[2] - tries[1] > 1.5 * (tries[1] - tries[0])
