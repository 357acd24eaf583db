"""Linear algebra on batches of matrices, real or complex.

A few factorizations are primitives. Their gradients are written in the same operators, so they
hold to any order.
"""
