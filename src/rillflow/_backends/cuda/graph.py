"""Graphs on a GPU: pointwise chains are fused, and the interpreter runs the program."""

from rillflow._backends.cuda import elementwise
from rillflow._backends.fusion import fuse_pointwise, fused_p
from rillflow._core.backend import GraphPasses

FUSING = GraphPasses(after_hoisting=[fuse_pointwise])

fused_p.register("cuda", lambda call: elementwise.bind(call, call.attrs["expression"]))
