"""Programs on a GPU.

`passes` lists the rewrites. `binding` turns each node into tasks, which are its commands on known
buffers. `schedule` shares the tasks out among lanes and plans their memory. `tasks` issues them,
`lanes` captures that as a CUDA graph, `staging` keeps its addresses fixed, and `executor` runs it.
"""
