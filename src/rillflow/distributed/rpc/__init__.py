"""Calling functions in other processes, with PyTorch's interface. `docs/rpc.md` is the guide.

>>> from rillflow.distributed import rpc
>>> rpc.init_rpc("alone", rank=0, world_size=1)
>>> rpc.rpc_sync("alone", flow.add, args=(flow.ones(2), 1))
tensor([2., 2.])
>>> rpc.shutdown()
"""

from rillflow.distributed.rpc import api, constants, functions, options
from rillflow.distributed.rpc._workers import WorkerInfo
from rillflow.distributed.rpc.api import *
from rillflow.distributed.rpc.api import _is_current_rpc_agent_set
from rillflow.distributed.rpc.options import *
