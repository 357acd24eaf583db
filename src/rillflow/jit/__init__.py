"""Traced and scripted modules, and files that run without their source.

>>> traced = flow.jit.trace(nn.Linear(3, 2), flow.ones(4, 3))
>>> traced(flow.ones(7, 3)).shape
rillflow.Size([7, 2])
"""

from rillflow import _lazy
from rillflow.jit._annotations import (
    annotate,
    export,
    fork,
    ignore,
    interface,
    is_scripting,
    optimized_execution,
    script_if_tracing,
    script_method,
    unused,
    wait,
)
from rillflow.jit._annotations import has_type as isinstance
from rillflow.jit._script import RecursiveScriptModule, ScriptModule, script
from rillflow.jit._tracing_state import TracerWarning, TracingCheckError, is_tracing

__all__ = [
    "RecursiveScriptModule", "ScriptFunction", "ScriptModule", "TopLevelTracedModule",
    "TracerWarning", "TracingCheckError", "annotate", "export", "fork", "freeze", "ignore",
    "interface", "is_scripting", "is_tracing", "isinstance", "load", "optimize_for_inference",
    "optimized_execution", "save", "script", "script_if_tracing", "script_method", "trace",
    "trace_module", "unused", "wait",
]  # fmt: skip

# Libraries use the names above as they are imported. These load the capture.
__getattr__ = _lazy.names(
    __name__,
    **dict.fromkeys(["load", "save"], "rillflow.jit._files"),
    **dict.fromkeys(["freeze", "optimize_for_inference"], "rillflow.jit._freezing"),
    **dict.fromkeys(
        ["ScriptFunction", "TopLevelTracedModule", "trace", "trace_module"], "rillflow.jit._trace"
    ),
)
