"""Graphs cost an eager program nothing: their code loads at its first use."""

import re
import subprocess
import sys

import pytest

from rillflow import nn

GRAPH_CODE = r"rillflow\.(compiler|_graph|_transforms\.tracing|_backends\.(fusion|\w+\.graph\.))"


def test_graphs_load_at_their_first_use():
    program = """
import sys, rillflow as flow, rillflow.nn.graph
flow.nn.Linear(2, 2)(flow.ones(2)).sum().backward()
print(*sys.modules)
from rillflow.nn.graph import Graph
print(*sys.modules)
"""
    before, after = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert not re.search(GRAPH_CODE, before) and re.search(GRAPH_CODE, after)


def test_nn_publishes_the_compilers_classes():
    assert nn.graph.Graph is nn.Graph and type(nn.Graph().config) is nn.graph.GraphConfig
    with pytest.raises(AttributeError, match="no attribute 'Step'"):
        nn.graph.Step  # noqa: B018
