"""`compile`, and the questions that programs ask about it. `nn.Graph` is defined here too."""

from rillflow.compiler._compile import compile, disable, is_compiling

__all__ = ["compile", "disable", "is_compiling", "is_dynamo_compiling"]

is_dynamo_compiling = is_compiling
