"""The runtime of the CPU's kernels: thread pool, launches and allocator."""
