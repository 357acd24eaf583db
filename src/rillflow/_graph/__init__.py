"""Programs of primitives, for any device: the IR, the neutral passes and the interpreter.

`_transforms/tracing.py` makes a `Program`. `optimization` runs the passes, with those that the
program's back end adds, and `executable` runs the result.
"""
