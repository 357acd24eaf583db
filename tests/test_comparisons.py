"""The helpers that other tests compare with: each must fail on a wrong value of each kind."""

import ctypes
import math
import runpy
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._core.modes import settings
from tests import scenarios, twins
from tests.backends import guarded
from tests.distributed import layouts
from tests.distributions.cases import assert_agree
from tests.ecosystem.test_libraries import assert_same_arrays
from tests.graph.programs import Traced
from tests.table.derivatives import by_differences, derivatives
from tests.table.rows import Row, T, call
from tests.table.running import Run, assert_clear, assert_close, assert_raises, assert_refused_alike
from tests.twins import evaluated

ROOT = Path(__file__).parents[1]
WRONG_VALUES = [
    ("1.0", "999.0"), ("1.5", "2.5"), ("1e-12", "2e-12"), ("1.0", "1.001"), ("1j", "2j"),
    ("1", "2"), ("2**60", "2**60 + 1"), ("True", "False"),
    ("np.nan", "1.0"), ("np.inf", "1e308"), ("np.inf", "-np.inf"), ("np.inf", "np.nan"),
    ("'a.weight'", "'b.weight'"), ("'a'", "'A'"), ("b'a.x'", "b'b.x'"), ("{1.5}", "{2.5}"),
    ("fw.float32", "fw.float64"), ("fw.strided", "fw.sparse_coo"),
    ("fw.channels_last", "fw.contiguous_format"), ("fw.device('cpu')", "fw.device('meta')"),
    ("fw.Size([2, 3])", "fw.Size([3, 2])"),
    ("np.float32(1)", "np.float32(2)"), ("np.int64(1)", "np.int64(2)"),
    ("np.array([1.0, 5.0])", "np.array([2.0, 5.0])"), ("np.array([1, 5])", "np.array([2, 5])"),
    ("np.arange(9999)", "np.arange(9999) * (np.arange(9999) != 5000)"),
    ("np.array([np.nan])", "np.array([0.0])"),
    ("fw.tensor([1.0, 2.0])", "fw.tensor([1.0, 2.01])"), ("fw.tensor(1j)", "fw.tensor(-1j)"),
    ("fw.tensor(1.0).double()", "fw.tensor(1.001).double()"),
    ("fw.tensor(1.0).half()", "fw.tensor(1.1).half()"),
    ("fw.tensor(1.0).bfloat16()", "fw.tensor(1.2).bfloat16()"),
    ("fw.tensor(2**60)", "fw.tensor(2**60 + 1)"), ("fw.tensor(True)", "fw.tensor(False)"),
    ("fw.tensor([np.nan, 1])", "fw.tensor([1, np.nan])"),
    ("fw.tensor([np.inf, 1])", "fw.tensor([np.inf, 2])"),
    ("fw.tensor(np.inf)", "fw.tensor(-np.inf)"), ("fw.tensor(np.inf)", "fw.tensor(3e38)"),
    ("[0, (1, {'a': [2.0]})]", "[0, (1, {'a': [3.0]})]"),
]  # fmt: skip
WRONG_KINDS = [
    ("True", "1"), ("1.0", "True"), ("1.0", "1 + 0j"), ("1", "'1'"), ("None", "'None'"),
    ("None", "0"), ("None", "False"), ("None", "[]"), ("None", "fw.zeros(())"), ("'a'", "b'a'"),
    ("1", "1.0"), ("fw.float32", "'float32'"), ("fw.device('cpu')", "'cpu'"),
    ("1", "fw.tensor(1)"), ("1.0", "fw.tensor(1.0)"), ("1", "np.int64(1)"), ("1", "np.array(1)"),
    ("np.float32(1)", "np.float64(1)"), ("np.ones(2)", "np.ones(2, 'f')"),
    ("np.ones(2)", "np.ones((1, 2))"), ("np.ones(2, 'f')", "fw.ones(2)"),
    ("fw.ones(2)", "fw.ones(2).double()"), ("fw.ones(2).bool()", "fw.ones(2).byte()"),
    ("fw.ones(2)", "fw.ones(1, 2)"), ("fw.ones(())", "fw.ones(1)"), ("fw.ones(0)", "fw.ones(0, 2)"),
    ("fw.ones(0)", "fw.ones(0, device='meta')"), ("fw.ones(1)", "[fw.ones(1)]"),
    ("[1, 2]", "[1]"), ("[[1], 2]", "[1, [2]]"), ("[[]]", "[]"), ("{}", "[]"), ("{'a': 1}", "[1]"),
    ("{'a': 1}", "{'b': 1}"), ("{'a': 1}", "{'a': 1, 'b': []}"),
    ("{'a': 1, 'b': 1}", "{'b': 1, 'a': 1}"),
]  # fmt: skip


def by_assert_close(program):
    assert_close(program(flow), program(torch))


def by_scenario(program):
    scenarios.agrees(program)()


COMPARERS = [by_assert_close, by_scenario, twins.agree, twins.assert_alike]


def giving(ours, theirs):
    """A program whose result is one expression's value under rillflow, and another's otherwise."""
    return lambda fw: [evaluated(fw, ours if fw is flow else theirs)]


@pytest.mark.parametrize(("first", "second"), WRONG_VALUES + WRONG_KINDS)
def test_a_result_agrees_with_itself_alone(first, second):
    for compare in COMPARERS:
        for one, other in (first, second), (second, first):
            if "meta')" not in one or "ones" not in one:  # A tensor on `meta` has no values.
                compare(giving(one, one))
            with pytest.raises(AssertionError):
                compare(giving(one, other))


def test_without_values_the_kinds_must_still_agree():
    for ours, theirs in WRONG_VALUES:
        assert_close(evaluated(flow, ours), evaluated(torch, theirs), values=False)
    for ours, theirs in WRONG_KINDS:
        with pytest.raises(AssertionError):
            assert_close(evaluated(flow, ours), evaluated(torch, theirs), values=False)


@pytest.mark.parametrize("compare", COMPARERS)
def test_what_may_stand_for_what(compare):
    compare(giving("[1, 2]", "(1, 2)"))
    compare(giving("fw.Size([2])", "(2,)"))
    compare(giving("'rillflow.FloatTensor'", "'torch.FloatTensor'"))
    compare(giving("0.1 + 0.2, fw.tensor(1 + 1e-6)", "0.3, fw.tensor(1.0)"))
    with pytest.raises(AssertionError):
        compare(giving("(2,)", "fw.Size([2])"))


def test_a_tolerance_widens_only_inexact_values():
    assert_close([flow.tensor(1.0), 1.0], [flow.tensor(1.01), 1.01], tolerance=0.02)
    for pair in (1.0, 1.1), (100, 101):
        for actual, expected in pair, map(flow.tensor, pair), map(np.array, pair):
            with pytest.raises(AssertionError):
                assert_close(actual, expected, tolerance=0.02)


def test_a_failure_says_where():
    with pytest.raises(AssertionError, match=r"result\[0\]\['a'\] is 1.0, not 999.0"):
        assert_close([{"a": 1.0}], [OrderedDict(a=999.0)])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("fw.ones(1)", "fw.ones(1, requires_grad=True)"),
        ("{'a': fw.ones(1, requires_grad=True)}", "{'a': fw.ones(1)}"),
        ("ValueError()", "RuntimeError()"),
        ("None", "RuntimeError()"),
        ("RuntimeError()", "None"),
    ],
)
def test_scenarios_compare_history_and_exceptions(ours, theirs):
    by_scenario(giving(theirs, theirs))
    with pytest.raises(AssertionError):
        by_scenario(giving(ours, theirs))


def test_a_program_must_return_something_and_a_refusal_must_raise():
    for compare in by_scenario, twins.agree, twins.assert_alike:
        with pytest.raises(AssertionError, match="nothing to compare"):
            compare(lambda fw: None)
    with pytest.raises(AssertionError, match="no error"):
        scenarios.refusal(math.sqrt, 4)


REFUSED, ACCEPTED = "fw.ones(2).view(3)", "fw.ones(2).view(2)"
OF_A_WRONG_TYPE = "fw.ones(2).view('a')"


def test_agree_needs_a_clear_refusal_where_pytorch_refuses_and_none_elsewhere():
    assert twins.agree(giving(REFUSED, REFUSED)) is None
    assert twins.agree(giving(OF_A_WRONG_TYPE, REFUSED), kind=False) is None
    for ours in ACCEPTED, OF_A_WRONG_TYPE, "int('a')":
        with pytest.raises(AssertionError):
            twins.agree(giving(ours, REFUSED))
    with pytest.raises(RuntimeError):
        twins.agree(giving(REFUSED, ACCEPTED))


def raised(statement, *, in_product=True):
    path = f"{flow.__path__[0]}/module.py" if in_product else "library.py"
    return scenarios.refusal(exec, compile(statement, path, "exec"))


def test_a_clear_refusal_is_our_own_and_names_the_operator():
    assert_clear(raised("raise RuntimeError('add: sizes must match')"))
    for error in (
        raised("raise RuntimeError('add: sizes must match')", in_product=False),
        raised("raise RuntimeError('sizes must match')"),
        raised("raise KeyError('add: sizes must match')"),
        raised("raise AttributeError('add: sizes must match')"),
        raised("int('a', 'b', 'c')"),
        raised("[][0]"),
    ):
        with pytest.raises(AssertionError, match="not a clear refusal"):
            assert_clear(error)


def test_refusals_are_alike_unless_ours_is_missing_unclear_or_of_a_special_type():
    for kind in TypeError, NotImplementedError:
        assert_refused_alike(ours := raised(f"raise {kind.__name__}('add: no')"), kind())
        with pytest.raises(AssertionError):
            assert_refused_alike(ours, RuntimeError())
    for ours in None, raised("raise RuntimeError('no')"):
        with pytest.raises(AssertionError):
            assert_refused_alike(ours, RuntimeError())


def test_assert_raises_needs_that_error():
    assert_raises(ValueError, math.sqrt, -1, match="domain|nonnegative")
    with pytest.raises(pytest.fail.Exception):
        assert_raises(ValueError, math.sqrt, 4)
    with pytest.raises(AssertionError):
        assert_raises(ValueError, math.sqrt, -1, match="shape")
    with pytest.raises(ValueError):
        assert_raises(TypeError, math.sqrt, -1)


def test_a_case_of_the_table_that_compares_nothing_fails(pytestconfig):
    def run(function):
        item = SimpleNamespace(obj=function, fixturenames=["row"], funcargs={})
        item._fixtureinfo = SimpleNamespace(argnames=())
        pytestconfig.hook.pytest_pyfunc_call(pyfuncitem=item)

    run(lambda: assert_close(1, 1))
    for function in lambda: None, lambda: assert_close([[]], [[]]):
        with pytest.raises(pytest.fail.Exception, match="compared nothing"):
            run(function)


@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_and_differences_notice_a_wrong_rule(order):
    def square(fw, x):
        change = x - x.detach()
        return x * x + (change**order if fw is flow else 0) / 100

    def make_run(fw=flow):
        return Run(
            fw, Row("square", (), "", False, program=square), call(T(3)), "float64", grad=True
        )

    assert_close(derivatives(make_run(), order - 1), derivatives(make_run(torch), order - 1))
    for pair in (
        [derivatives(make_run(fw), order) for fw in (flow, torch)],
        by_differences(make_run, order),
    ):
        with pytest.raises(AssertionError):
            assert_close(*pair, tolerance=1e-5)


SPOILED = {
    "value": lambda x: x + 0.01,
    "NaN": lambda x: x * math.nan,
    "infinity": lambda x: x * math.inf,
    "shape": lambda x: x[None],
    "dtype": lambda x: x.half(),
    "gradient": lambda x: 2 * x - x.detach(),
}


@pytest.mark.parametrize("spoil", SPOILED.values(), ids=SPOILED)
def test_kernels_and_distributions_are_held_to_values_and_gradients(spoil, rng):
    with pytest.raises(AssertionError, match="result"):
        guarded.check_kernels(
            lambda x: (spoil if settings.jit else abs)(x * x), guarded.normal(rng, 9)
        )
    with pytest.raises(AssertionError):
        assert_agree(lambda m: (spoil if m.framework is flow else abs)(m.positive(3)))


def test_a_tuned_kernel_must_run_and_give_the_same_on_any_threads(rng):
    guarded.check_kernels(lambda x: x * x, x := guarded.normal(rng, 9))
    with pytest.raises(AssertionError, match="no tuned kernel ran"):
        guarded.check_kernels(lambda x: x, x, grads=False)
    with pytest.raises(AssertionError, match="depends on the number of threads"):
        guarded.check_kernels(lambda x: x * (1 + 1e-6 * (flow.get_num_threads() == 3)), x)


@pytest.mark.parametrize("at_end", [False, True])
def test_the_byte_beside_a_guarded_array_is_inaccessible(at_end, tmp_path):
    """A system call reports the fault that a kernel would die of."""
    array = guarded.between_guards((3,), np.float32, at_end=at_end)
    assert np.isnan(array).all()
    with open(tmp_path / "bytes", "wb", buffering=0) as file:
        assert file.write(array) == array.nbytes
        beside = array.ctypes.data + (array.nbytes if at_end else -1)
        with pytest.raises(OSError, match="Bad address"):
            file.write(ctypes.c_char.from_address(beside))


def test_a_traced_program_is_held_to_its_function():
    traced = Traced(lambda x: x + 1, flow.ones(3))
    traced.check()
    for name in "value", "NaN", "infinity", "shape":
        traced.function = lambda x, name=name: SPOILED[name](x + 1)
        with pytest.raises(AssertionError):
            traced.check()


WRONG_ARRAYS = [
    ([1.0, 2.0], [1.0, 2.1]), ([1.0, np.nan], [1.0, 2.0]), ([1.0, np.inf], [1.0, 2.0]),
    ([1.0, np.inf], [2.0, np.inf]), ([1.0], [1.0, 1.0]), ([[1.0]], [1.0]),
]  # fmt: skip
WRONG_INTEGERS = [([2**60], [2**60 + 1]), ([True], [False])]


def in_both_orders(pairs):
    return [[*map(np.array, pair[::step])] for pair in pairs for step in (1, -1)]


def test_global_tensors_are_held_to_their_values():
    for ours, theirs in in_both_orders(WRONG_ARRAYS + WRONG_INTEGERS):
        layouts.check(tensor := layouts.distribute(ours, [layouts.B]), ours)
        with pytest.raises(AssertionError):
            layouts.check(tensor, theirs)
    with pytest.raises(AssertionError):
        layouts.check(flow.ones(1), [1.0])


def test_other_libraries_results_are_held_to_pytorchs():
    assert_same_arrays({"a": (x := np.array([1, -np.inf]))}, {"a": x + 1e-5})
    wrong = in_both_orders([*WRONG_ARRAYS, *WRONG_INTEGERS, ([1], [1.0]), ([np.nan], [np.nan])])
    for pair in [*(({"a": a}, {"a": b}) for a, b in wrong), ({"a": x}, {"b": x}), ({}, {})]:
        with pytest.raises(AssertionError):
            assert_same_arrays(*pair)


def test_benchmarks_time_only_sides_that_agree(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    is_close = runpy.run_path(str(ROOT / "benchmarks/races.py"))["is_close"]
    assert is_close(np.array([1.0, 0.0]), np.array([1.0, 1e-4]))
    with np.errstate(invalid="ignore"):
        assert not any(is_close(*pair) for pair in in_both_orders(WRONG_ARRAYS))
