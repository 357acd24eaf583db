"""This process's place in its job. Its launcher's environment variables say what that is."""

from rillflow._comm import world
from rillflow._distributed.placement import Placement

__all__ = [
    "all_device_placement", "destory_rdma", "get_local_rank", "get_node_size", "get_rank",
    "get_world_size", "init_rdma", "rdma_is_initialized",
]  # fmt: skip


def get_rank() -> int:
    """This process's number, from 0."""
    return world.rank()


def get_local_rank() -> int:
    """This process's number among those on its host."""
    return world.local_rank()


def get_world_size() -> int:
    """The number of processes."""
    return world.size()


def get_node_size() -> int:
    """The number of hosts."""
    return -(-world.size() // world.local_size())


def all_device_placement(type: str) -> Placement:
    """Every rank, on one axis."""
    return Placement.all(type)


def init_rdma() -> None:
    """A speed hint that does nothing: MPI chooses the transport between hosts."""


def destory_rdma() -> None:
    """Does nothing, like `init_rdma`. The spelling is OneFlow's."""


def rdma_is_initialized() -> bool:
    """False, since `init_rdma` sets nothing up."""
    return False
