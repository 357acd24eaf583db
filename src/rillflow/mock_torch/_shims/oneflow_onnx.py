"""A shim, first on a child process's path: it turns the aliases on, and one replaces it."""

from rillflow.mock_torch._switch import inherit

inherit(__name__)
