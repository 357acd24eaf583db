"""Collectives between GPUs, over NVIDIA's library."""
