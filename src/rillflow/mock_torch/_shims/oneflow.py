"""Found first on a child process's path. It turns the aliases on, and gives way to them."""

from rillflow.mock_torch._switch import inherit

inherit(__name__)
