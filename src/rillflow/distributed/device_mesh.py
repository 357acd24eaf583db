"""The job's ranks as a grid with named dimensions. `docs/dtensor.md` is the guide."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from rillflow._backends.cuda import gpus, runtime
from rillflow._comm import world
from rillflow._comm.process_group import ProcessGroup, world_group
from rillflow._core.annotations import Shape, Tensor
from rillflow._core.checks import as_ints, canonical_dim, describe
from rillflow._core.device import Device, usable_device
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dtype import int32
from rillflow._ops.creation.data import tensor
from rillflow.distributed import _groups

__all__ = ["DeviceMesh", "init_device_mesh"]


class _Entered(threading.local):
    meshes: tuple[DeviceMesh, ...] = ()


_entered = _Entered()


def _check_device_type(device_type: object) -> None:
    if device_type not in ("cpu", "cuda"):
        raise RuntimeError(f"DeviceMesh: device_type must be 'cpu' or 'cuda', got {device_type!r}")
    if device_type == "cuda" and (obstacle := runtime.probe().obstacle):
        raise RuntimeError(f"DeviceMesh: device_type 'cuda' is not available: {obstacle}")


def _device_of_this_rank(device_type: str) -> Device:
    _check_device_type(device_type)
    if device_type == "cuda" and "index" not in vars(gpus.current):  # The program has chosen none.
        gpus.current.index = gpus.of_this_rank()
    return usable_device(device_type)


def _checked_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...] | None:
    if not names:
        return None
    if isinstance(names, str) or not len(names) == len(set(names)) == ndim:
        raise RuntimeError(
            f"DeviceMesh: mesh_dim_names must be {ndim} different names, got {names!r}"
        )
    return tuple(names)


def _checked_ranks(mesh: Any) -> np.ndarray:
    ranks = np.atleast_1d(mesh.tolist() if isinstance(mesh, Tensor) else mesh)
    valid = ranks.size and ranks.dtype.kind in "iu" and len(np.unique(ranks)) == ranks.size
    if not (valid and 0 <= ranks.min() <= ranks.max() < world.size()):
        raise RuntimeError(
            f"DeviceMesh: mesh must hold different ranks from 0 to {world.size() - 1}, got"
            f" {ranks.tolist()}"
        )
    return ranks


def _ensure_job(device_type: str = "cpu") -> None:
    if not _groups.is_initialized():
        _groups.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo")


class DeviceMesh:
    """Ranks in a grid. Indexing by names gives the sub-mesh that holds this rank.

    In a `with` block it is the default mesh. `backend_override` is only a hint. With "cuda", a
    rank's shards are on its current GPU. If it has chosen none, that of its local rank becomes so.

    >>> mesh = flow.distributed.DeviceMesh("cpu", [[0]], mesh_dim_names=("dp", "tp"))
    >>> mesh["tp"].size(), mesh.get_local_rank("dp")
    (1, 0)
    >>> flow.distributed.destroy_process_group()
    """

    _device: Device
    mesh_dim_names: tuple[str, ...] | None

    def __init__(
        self,
        device_type: str,
        mesh: Any,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        backend_override: object = None,
        _init_backend: bool = True,
    ) -> None:
        _check_device_type(device_type)
        if _init_backend:
            _ensure_job(device_type)
        ranks, self._device = _checked_ranks(mesh), _device_of_this_rank(device_type)
        self._set_up(ranks[None], _checked_names(mesh_dim_names, ranks.ndim), None)
        if _init_backend:
            self._make_groups()

    def _set_up(
        self, copies: np.ndarray, names: tuple[str, ...] | None, root: DeviceMesh | None
    ) -> Self:
        """`copies` stacks this mesh with those that the other ranks have in its place."""
        found = np.argwhere(copies == world.rank()).tolist()
        self._copies, self.mesh_dim_names, self._root = copies, names, root
        self._ranks: np.ndarray = copies[found[0][0] if found else 0]
        self._coordinate: Shape | None = tuple(found[0][1:]) if found else None
        self._key = self._ranks.shape, tuple(self._ranks.ravel().tolist()), names
        self._groups: list[ProcessGroup] = []
        self._derived: dict[tuple[str, ...], DeviceMesh] = {}
        return self

    def _make_groups(self) -> None:
        for dim in range(self.ndim) if self._coordinate is not None else ():
            ranks = self._along(dim)._ranks.tolist()
            is_job = len(ranks) == world.size()
            self._groups.append(world_group() if is_job else _groups.new_group(ranks))

    def _derive(self, copies: np.ndarray, names: tuple[str, ...] | None) -> DeviceMesh:
        (mesh := object.__new__(DeviceMesh))._device = self._device
        return mesh._set_up(copies, names, self._get_root_mesh())

    def _along(self, dim: int) -> DeviceMesh:
        copies = np.moveaxis(self._copies, dim + 1, -1).reshape(-1, self.shape[dim])
        line = self._derive(copies, self.mesh_dim_names and self.mesh_dim_names[dim : dim + 1])
        line._groups = self._groups[dim : dim + 1]
        return line

    def _get_root_mesh(self) -> DeviceMesh:
        return self._root or self

    @staticmethod
    def _concatenate(device_mesh_list: Sequence[DeviceMesh]) -> DeviceMesh:
        """The mesh with the dimensions of several, which must be different ones of one grid."""
        *outer, inner = device_mesh_list
        if not outer:
            return inner
        first = DeviceMesh._concatenate(outer)
        holding = {rank: copy for copy in first._copies for rank in copy.ravel().tolist()}
        own = {tuple(copy.ravel().tolist()) for copy in inner._copies}
        copies = {}
        for ranks in sorted(own):
            grid = np.stack([holding[x] for x in ranks if x in holding] or [first._ranks], -1)
            rows = grid.reshape(-1, grid.shape[-1]).tolist()
            if len(np.unique(grid)) != grid.size or not own.issuperset(map(tuple, rows)):
                raise ValueError(
                    f"{first} and {inner} must be different dimensions of one mesh; index a mesh"
                    " by names to get them"
                )
            copies[grid.tobytes()] = grid.reshape(*first.shape, *inner.shape)
        before, after = first.mesh_dim_names, inner.mesh_dim_names
        mesh = first._derive(np.stack([*copies.values()]), before and after and before + after)
        mesh._groups = first._groups + inner._groups if first._groups and inner._groups else []
        return mesh

    def _flatten(
        self, mesh_dim_name: str | None = None, backend_override: object = None
    ) -> DeviceMesh:
        """The same ranks in one dimension, whose name indexes the root mesh from then on."""
        if not self.mesh_dim_names:
            raise RuntimeError(f"_flatten: the mesh must have mesh_dim_names, got {self}")
        name, root = mesh_dim_name or "_".join(self.mesh_dim_names), self._get_root_mesh()
        flat = self._derive(self._copies.reshape(len(self._copies), -1), (name,))
        if name not in root._known_names():
            flat._make_groups()
            root._derived[name,] = flat
        if root[name] != flat:
            raise ValueError(f"_flatten: {name!r} names another dimension already, {root[name]}")
        return root[name]

    def _known_names(self) -> list[str]:
        flattened = (names[0] for names in self._derived if len(names) == 1)
        return list(dict.fromkeys([*(self.mesh_dim_names or ()), *flattened]))

    def __getitem__(self, mesh_dim_names: str | Sequence[str]) -> DeviceMesh:
        if not self.mesh_dim_names:
            raise RuntimeError(f"only a mesh with mesh_dim_names can be indexed, got {self}")
        names = tuple(mesh_dim_names) if isinstance(mesh_dim_names, list | tuple) else None
        if (wanted := names or (str(mesh_dim_names),)) == self.mesh_dim_names:
            return self
        if len(set(wanted) & set(known := self._known_names())) != len(wanted):
            raise KeyError(f"the names must be different ones of {known}, got {mesh_dim_names!r}")
        if wanted not in self._derived:
            self._derived[wanted] = (
                self._concatenate([self[name] for name in wanted])
                if len(wanted) > 1
                else self._along(self.mesh_dim_names.index(wanted[0]))
            )
        return self._derived[wanted]

    @staticmethod
    def from_group(
        group: ProcessGroup | Sequence[ProcessGroup],
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> DeviceMesh:
        """A mesh over groups that exist, one for each dimension. Several need `mesh` too."""
        groups = list(group) if isinstance(group, Sequence) else [group]
        if mesh is None and len(groups) != 1:
            raise ValueError(f"from_group: {len(groups)} groups need mesh, the grid of their ranks")
        members = [_groups.get_process_group_ranks(one) for one in groups]
        ranks = members[0] if mesh is None else mesh
        made = DeviceMesh(device_type, ranks, mesh_dim_names=mesh_dim_names, _init_backend=False)
        lines = [sorted(made._along(dim)._ranks.tolist()) for dim in range(made.ndim)]
        if lines != list(map(sorted, members)):
            raise ValueError(f"from_group: the groups must have the ranks {lines}, got {members}")
        made._groups = groups
        return made

    def _dim(self, mesh_dim: int | str | None) -> int:
        if mesh_dim is None and self.ndim > 1:
            raise RuntimeError(f"a mesh of {self.ndim} dimensions needs mesh_dim, to choose one")
        if not isinstance(mesh_dim, str):
            return canonical_dim(mesh_dim or 0, self.ndim, "mesh_dim")
        if mesh_dim not in (names := self.mesh_dim_names or ()):
            raise KeyError(f"mesh_dim must be one of {list(names)}, got {mesh_dim!r}")
        return names.index(mesh_dim)

    def _own_coordinate(self) -> Shape:
        if self._coordinate is None:
            raise RuntimeError(f"rank {world.rank()} is not in {self}")
        return self._coordinate

    def get_group(self, mesh_dim: int | str | None = None) -> ProcessGroup:
        """The group of the ranks that lie along one dimension with this one."""
        self._own_coordinate()
        if isinstance(mesh_dim, str) and mesh_dim not in (self.mesh_dim_names or ()):
            return self._get_root_mesh()[mesh_dim].get_group()
        if not self._groups:
            self._make_groups()
        return self._groups[self._dim(mesh_dim)]

    def get_all_groups(self) -> list[ProcessGroup]:
        """`get_group` for each dimension."""
        return [self.get_group(dim) for dim in range(self.ndim)]

    def get_rank(self) -> int:
        """This process's number in the job."""
        return world.rank()

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        """This rank's position along one dimension."""
        return self._own_coordinate()[self._dim(mesh_dim)]

    def get_coordinate(self) -> Shape | None:
        """This rank's position along each dimension, or None outside the mesh."""
        return self._coordinate

    def size(self, mesh_dim: int | None = None) -> int:
        """The number of ranks, in all or along one dimension."""
        return self._ranks.size if mesh_dim is None else self.shape[self._dim(mesh_dim)]

    @property
    def device_type(self) -> str:
        """Where its tensors' shards are: "cpu" or "cuda"."""
        return self._device.type

    @property
    def mesh(self) -> Tensor:
        """The grid of ranks."""
        return tensor(self._ranks.tolist(), dtype=int32, device="cpu")

    @property
    def shape(self) -> Shape:
        """The number of ranks along each dimension."""
        return self._ranks.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._ranks.ndim

    def __enter__(self) -> Self:
        _entered.meshes += (self,)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.meshes = _entered.meshes[:-1]

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, DeviceMesh) and self._key == other._key
        return is_alike and self.device_type == getattr(other, "device_type", None)

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        names = f", mesh_dim_names={self.mesh_dim_names}" if self.mesh_dim_names else ""
        return f"DeviceMesh({self.device_type!r}, {self._ranks.tolist()}{names})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        on_gpus = () if self.device_type == "cpu" else (self.device_type,)
        return _rebuild_mesh, (self._copies.tolist(), self.mesh_dim_names, *on_gpus)


def _rebuild_mesh(
    copies: list[Any], names: tuple[str, ...] | None, device_type: str = "cpu"
) -> DeviceMesh:
    """Stored pickles name this function, so its signature is fixed."""
    (mesh := object.__new__(DeviceMesh))._device = _device_of_this_rank(device_type)
    return mesh._set_up(_checked_ranks(copies), names, None)


def _chosen(mesh: DeviceMesh | None) -> DeviceMesh:
    """The mesh that was given, or else that of the innermost `with` block."""
    if mesh is None and not _entered.meshes:
        raise RuntimeError("a device mesh must be given, or entered in a `with` block")
    if not isinstance(mesh, DeviceMesh | None):
        raise TypeError(f"the mesh must be a DeviceMesh, not {describe(mesh)}")
    return mesh or _entered.meshes[-1]


@reporting
def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend_override: object = None,
) -> DeviceMesh:
    """The job's first ranks in a grid of some shape, with neighbours along the last dimension.

    It calls `init_process_group` if that is still to do. `backend_override` is only a hint.
    """
    _check_device_type(device_type)
    _ensure_job(device_type)
    shape = as_ints("mesh_shape", mesh_shape)
    if min(shape, default=0) < 1 or math.prod(shape) > world.size():
        raise RuntimeError(f"mesh_shape must hold from 1 to {world.size()} ranks, got {shape}")
    ranks = np.arange(math.prod(shape)).reshape(shape)
    return DeviceMesh(device_type, ranks, mesh_dim_names=mesh_dim_names)
