"""`record_function` as a pair of calls, which a graph can hold."""

from rillflow._core.dispatch.overrides import overridable
from rillflow.profiler._recorder import record_function


def _record_function_enter(name: str, args: str | None = None) -> record_function:
    """Begin a label, and return the handle that ends it."""
    return record_function(name, args).__enter__()


@overridable
def _record_function_exit(handle: record_function) -> None:
    """End a label."""
    handle.__exit__(None, None, None)
