"""A pool of processes."""

from multiprocessing import pool

__all__ = ["Pool"]


class Pool(pool.Pool):
    """The standard pool, which sends shared tensors' memory as every queue does."""
