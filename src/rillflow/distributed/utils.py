"""Helpers with which libraries give all ranks one model, without `DistributedDataParallel`."""

from collections.abc import Container, Sequence

from rillflow._comm.process_group import ProcessGroup, resolved
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module
from rillflow.nn.parallel.distributed import broadcast_tensors, check_alike

__all__: list[str] = []


def _verify_param_shape_across_processes(
    process_group: ProcessGroup | None, tensors: Sequence[Tensor], logger: object = None
) -> None:
    resolved(process_group)._run(lambda group: check_alike(tensors, group))


def _sync_module_states(
    module: Module,
    process_group: ProcessGroup | None,
    broadcast_bucket_size: int,
    src: int,
    params_and_buffers_to_ignore: Container[str],
    broadcast_buffers: bool = True,
) -> None:
    """Give every rank the state of the one at the position `src`."""
    members = [*module.named_parameters(), *(module.named_buffers() if broadcast_buffers else ())]
    tensors = [tensor for name, tensor in members if name not in params_and_buffers_to_ignore]
    resolved(process_group)._run(lambda group: broadcast_tensors(tensors, group, src))
