"""`compile` and its controls. `nn.Graph` is defined here too."""

from rillflow.compiler._compile import (
    compile,
    disable,
    explain,
    graph_break,
    is_compiling,
    is_exporting,
    reset,
)
from rillflow.compiler._report import Report, watch
from rillflow.compiler._stance import set_stance

__all__ = [
    "Report", "compile", "disable", "explain", "graph_break", "is_compiling",
    "is_dynamo_compiling", "is_exporting", "reset", "set_stance", "watch",
]  # fmt: skip

is_dynamo_compiling = is_compiling
