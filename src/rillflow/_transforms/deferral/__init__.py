"""Deferring kernels, so that `compile` can run a function's Python and still fuse its work.

`calls` is the handler. It puts each kernel's call on the `queue`, and gives a tensor with no
elements yet. The calls between two flushes are a `stretch`. `storages` are the traps that flush the
queue before anything can see that a kernel has not run.
"""
