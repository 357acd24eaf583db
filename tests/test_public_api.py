import doctest
import inspect
import pickle
import typing

import pytest
import torch

import rillflow as flow
from rillflow._core.dispatch.operator import METHOD, NAMESPACES, PROPERTY
from scripts import public_api


def test_nothing_public_is_removed_or_changed():
    """Additions pass. `make api` writes the snapshot again."""
    assert not list(public_api.broken_promises(public_api.SNAPSHOT.read_text().splitlines()))


def test_the_snapshot_notices_what_is_lost():
    lines = [
        "rillflow.nothing",
        "rillflow.nn.Linear.nothing(self)",
        "rillflow.nn.Linear < rillflow.Tensor",
        "rillflow.exp(input, base)",
        "rillflow.pi(x)",
    ]
    assert len(list(public_api.broken_promises(lines))) == len(lines)


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("(a)", "(a, b=1, *, c=2)", True),
        ("(a, *, b=1)", "(a=0, b=1)", True),
        ("(a)", "(a, b)", False),
        ("(a)", "(b)", False),
        ("(a)", "(a, /)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(*a)", "(b=1, *a)", False),
        ("(a, **b)", "(a)", False),
    ],
)
def test_which_changes_are_compatible(old, new, compatible):
    assert public_api.is_compatible(old, new) == compatible


def lacks_docstring(entry):
    value = entry.value
    if inspect.isclass(value):  # Dataclasses and named tuples are given their signature as one.
        return not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")
    return public_api.is_documented_kind(value) and not public_api.docstring(entry)


def test_every_public_name_has_a_docstring():
    assert not [x.__name__ for x in public_api.modules() if not x.__doc__]
    assert not [x.path for x in public_api.entries() if lacks_docstring(x)]


def test_no_import_is_public_by_accident():
    """A module that imports helpers hides them with `__all__`."""

    def is_foreign(value):
        if inspect.ismodule(value):
            return not value.__name__.startswith("rillflow") or "._" in value.__name__
        if typing.get_origin(value):  # A type alias, which has no home of its own.
            return False
        return getattr(value, "__module__", None) is not None and not public_api.is_ours(value)

    assert not [x.path for x in public_api.exports() if is_foreign(x.value)]


def test_operators_are_pickled_by_public_paths():
    for form, namespace in NAMESPACES.items():
        for function in filter(inspect.isfunction, namespace.values() if form != PROPERTY else ()):
            assert "._" not in function.__module__
            assert pickle.loads(pickle.dumps(function)) is function


def test_the_examples_of_methods(doctest_namespace):
    """No module holds an operator that is only a method, so pytest does not collect these."""
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for name, method in NAMESPACES[METHOD].items():
        if getattr(method, "__qualname__", "").startswith("Tensor."):
            text, names = method.__doc__ or "", dict(doctest_namespace)
            runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, 0))
    assert runner.tries and not runner.failures


def test_an_in_place_form_is_a_function_only_where_pytorch_has_one():
    for ours, theirs in (flow, torch), (flow.nn.functional, torch.nn.functional):
        names = [x for x in public_api.names_in(ours) if x.endswith("_")]
        assert {x for x in names if not hasattr(theirs, x)} <= {"lerp_", "normal_"}  # OneFlow's.
