"""Graphs on the CPU: its passes, fused kernels, memory plan and executor.

`passes` orders the rewrites, `binding` chooses each node's kernel and buffers, and `executor`
replays those. The modules load when the first graph is compiled.
"""
