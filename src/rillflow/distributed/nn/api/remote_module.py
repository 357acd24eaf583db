"""`RemoteModule`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self

from rillflow._comm.futures import Future
from rillflow._core.checks import describe
from rillflow._core.device import CPU, Device
from rillflow._core.pytree import tree_map
from rillflow._core.tensor import Tensor
from rillflow.distributed.rpc import RRef, _agent, rpc_async, rpc_sync
from rillflow.nn.modules.module import Module

__all__ = ["RemoteModule"]


def _parsed(remote_device: str) -> tuple[str, str]:
    """A worker's name and a device."""
    worker, _, device = remote_device.partition("/")
    prefix, _, rank = worker.partition(":")
    to = int(rank) if prefix == "rank" and rank.isdecimal() else worker
    return _agent.current().workers[to].name, str(Device(device or "cpu"))


class RemoteModule(Module):
    """A module that is built and kept on another worker, where its `forward` runs.

    `remote_device` is `"NAME"`, `"NAME/DEVICE"` or `"rank:N/DEVICE"`. The methods that read or
    convert parameters are refused; call those through `get_module_rref()`.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.on, self.device = _parsed(remote_device)
        arguments = module_cls, args or (), kwargs or {}, self.device
        self.module_rref: RRef[Module] = rpc_sync(self.on, _make, arguments)

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[Module]) -> RemoteModule:
        """One over a module that exists, which several workers may then share."""
        made = object.__new__(RemoteModule)
        Module.__init__(made)
        made.on, made.device = _parsed(remote_device)
        if made.on != module_rref.owner_name():
            raise ValueError(
                f"init_from_module_rref: remote_device must name the module's owner,"
                f" {module_rref.owner_name()!r}, got {remote_device!r}"
            )
        made.module_rref = module_rref
        return made

    def forward_async(self, *args: Any, **kwargs: Any) -> Future[Any]:
        """The future of the module's result, on the CPU."""
        return rpc_async(self.on, _forward, (self.module_rref, self.device, args, kwargs))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's result, on the CPU."""
        return self.forward_async(*args, **kwargs).wait()

    def remote_parameters(self, recurse: bool = True) -> list[RRef[Tensor]]:
        """References to the parameters, for a `DistributedOptimizer`."""
        return rpc_sync(self.on, _parameters, (self.module_rref, recurse))

    def get_module_rref(self) -> RRef[Module]:
        """The reference to the module itself."""
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the module itself too."""
        rpc_sync(self.on, _train, (self.module_rref, mode))
        return super().train(mode)

    def extra_repr(self) -> str:
        """Where the module is."""
        return f"{self.on}/{self.device}"


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(self: RemoteModule, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused, since the module is on another worker."""
        raise ValueError(
            f"{name}: the module is on the worker {self.on!r}; call it through get_module_rref()"
        )

    refuse.__name__, refuse.__qualname__ = name, f"RemoteModule.{name}"
    return refuse


for _name in (
    "apply", "bfloat16", "buffers", "cpu", "cuda", "double", "float", "half", "load_state_dict",
    "named_buffers", "named_parameters", "parameters", "requires_grad_", "share_memory",
    "state_dict", "to", "type", "zero_grad",
):  # fmt: skip
    setattr(RemoteModule, _name, _refusal(_name))


def _make(cls: Callable[..., Module], args: Any, kwargs: Any, device: str) -> RRef[Module]:
    if not isinstance(module := cls(*args, **kwargs), Module):
        raise ValueError(f"RemoteModule: module_cls must make a Module, not {describe(module)}")
    return RRef(module.to(device))


def _moved(tree: Any, device: Device) -> Any:
    return tree_map(lambda x: x.to(device) if isinstance(x, Tensor) else x, tree)


def _forward(rref: RRef[Module], device: str, args: Any, kwargs: Any) -> Any:
    if Device(device).type == CPU.type:
        return rref.local_value()(*args, **kwargs)
    args, kwargs = _moved((args, kwargs), Device(device))
    return _moved(rref.local_value()(*args, **kwargs), CPU)


def _parameters(rref: RRef[Module], recurse: bool) -> list[RRef[Tensor]]:
    return [RRef(x) for x in rref.local_value().parameters(recurse)]


def _train(rref: RRef[Module], mode: bool) -> None:
    rref.local_value().train(mode)
