"""Programs on a GPU.

`passes` fuse nodes. `binding` turns each node into tasks, which are its commands on known buffers.
`schedule` shares the tasks out among lanes and plans their memory. `tasks` issues them, `lanes`
captures that as a CUDA graph, `staging` keeps the graph's addresses fixed, and `executor` runs it.
"""
