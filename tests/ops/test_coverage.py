"""The sample table leaves no public operator or layer out."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import rillflow as flow
from rillflow._core.dispatch.operator import METHOD, NAMESPACES, PATHS, PROPERTY
from tests.table import rows

OPERATORS = {
    f"{PATHS[form]}.{name}".removeprefix(".").replace("nn.functional", "F"): function
    for form, namespace in NAMESPACES.items()
    for name, function in namespace.items()
    if not name.startswith("_")
}
LAYERS = {
    f"nn.{name}": value
    for name, value in vars(flow.nn).items()
    if isinstance(value, type) and issubclass(value, flow.nn.Module)
}


def uncovered():
    names = {f"nn.{row.name}" if row.is_layer else row.name for row in rows.load()}
    everything = OPERATORS | LAYERS
    covered = {
        inspect.unwrap(everything[name])
        for name in names | rows.TESTED_APART.keys()
        if name in everything
    }
    return [name for name, value in everything.items() if inspect.unwrap(value) not in covered]


@pytest.mark.whole_table
def test_every_operator_and_layer_has_a_row():
    assert uncovered() == []


@pytest.mark.whole_table
def test_names_that_are_tested_apart_are_tested_there():
    rows.load()
    for name, path in rows.TESTED_APART.items():
        text = (Path(__file__).parents[1] / path).read_text()
        assert re.search(rf"\b{name.rpartition('.')[2]}\b", text), f"{path} never uses {name}"


def test_everything_public_has_a_docstring():
    assert [name for name, value in (OPERATORS | LAYERS).items() if not value.__doc__] == []
    assert NAMESPACES[METHOD].keys().isdisjoint(NAMESPACES[PROPERTY])


def test_examples_of_generated_operators_run(doctest_namespace):
    """Pytest finds only the docstrings of functions that a module defines by name."""
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for function, name in {f: n for n, f in OPERATORS.items()}.items():
        text = inspect.getdoc(function) or ""
        runner.run(parser.get_doctest(text, dict(doctest_namespace), name, None, 0))
    assert runner.tries and not runner.failures
