"""The helpers that other tests compare with: each must fail on a wrong value of each kind."""

import math
from collections import OrderedDict

import numpy as np
import pytest
import torch

import rillflow as flow
from tests import scenarios, twins
from tests.table.running import assert_clear, assert_close, assert_refused_alike
from tests.twins import evaluated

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
    ("fw.float32", "'float32'"), ("fw.device('cpu')", "'cpu'"),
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
    for ours, theirs in ("(2,)", "fw.Size([2])"), ("1", "1.0"):
        with pytest.raises(AssertionError):
            compare(giving(ours, theirs))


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


def test_a_scenario_must_return_something_and_a_refusal_must_raise():
    with pytest.raises(AssertionError, match="nothing to compare"):
        by_scenario(lambda fw: None)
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
