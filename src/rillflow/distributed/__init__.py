"""Communication between ranks, with PyTorch's signatures. `docs/distributed.md` is the guide.

>>> x = flow.ones(2)
>>> flow.distributed.all_reduce(x)
>>> x.tolist() == [flow.distributed.get_world_size()] * 2
True
"""

from rillflow import _lazy
from rillflow._comm.communicator import Work
from rillflow._comm.errors import (
    DistBackendError,
    DistError,
    DistNetworkError,
    DistStoreError,
    QueueEmptyError,
)
from rillflow._comm.process_group import ProcessGroup
from rillflow._comm.stores.file import FileStore
from rillflow._comm.stores.store import HashStore, PrefixStore, Store
from rillflow._comm.stores.tcp import TCPStore
from rillflow._distributed.report import record_redistributions
from rillflow.distributed._collectives import *
from rillflow.distributed._groups import *
from rillflow.distributed._messages import *
from rillflow.distributed._objects import *
from rillflow.env import get_local_rank
from rillflow.nn.parallel._reducer import GradBucket

__getattr__ = _lazy.submodules(__name__, DeviceMesh="device_mesh", init_device_mesh="device_mesh")
