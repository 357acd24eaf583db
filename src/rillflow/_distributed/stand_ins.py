"""Views that a tensor's pieces cannot express, such as one row of a matrix that is split by rows.

Such a view is taken of a *stand-in*: a copy of the tensor under a spread that suits it. The copy
is made again when the tensor has been written, and written back when the view has. So views of
global tensors alias just as local ones do, at the price of a redistribution.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from rillflow._core.storage import Storage
from rillflow._core.tensor import Tensor, assemble
from rillflow._distributed.pieces import GlobalSpec, bare_piece, dense_piece, joined, spec_of
from rillflow._distributed.placement import Spread
from rillflow._distributed.redistribution import redistributed
from rillflow._ops.shape.conversion import assign_p


@dataclass
class _Link:
    original: Tensor
    spec: GlobalSpec
    """The stand-in's."""
    seen: int


_links: weakref.WeakKeyDictionary[Storage, _Link] = weakref.WeakKeyDictionary()


def piece_of(tensor: Tensor, spread: Spread | None = None) -> Tensor:
    """This rank's up-to-date piece, under the tensor's own spread or another."""
    if _links and (link := _links.get(tensor._storage)) is not None:
        piece_of(link.original)  # It may have a stand-in's memory itself.
        if link.seen != link.original._storage.writes:
            link.seen = link.original._storage.writes
            _assign(_whole(link, tensor._storage), piece_of(link.original, link.spec.spread))
    spec = spec_of(tensor)
    return redistributed(bare_piece(tensor), spec, spec.spread, spread or spec.spread)


def _whole(link: _Link, storage: Storage) -> Tensor:
    return assemble(link.spec, storage, 0, [0])


def _assign(target: Tensor, piece: Tensor) -> None:
    own = bare_piece(target)
    assign_p(own, piece, out=own)


def overwrite(target: Tensor, piece: Tensor) -> None:
    piece_of(target)
    _assign(target, piece)
    write_back(target)


def write_back(written: Tensor) -> None:
    """If a tensor that was just written is a stand-in's view, pass the change on."""
    if _links and (link := _links.get(written._storage)) is not None:
        whole, original = _whole(link, written._storage), link.original
        piece = redistributed(
            bare_piece(whole), link.spec, link.spec.spread, spec_of(original).spread
        )
        overwrite(original, piece)
        link.seen = original._storage.writes


def copied(tensor: Tensor, spread: Spread, versions: list[int] | None = None) -> Tensor:
    """The value under a spread, in dense memory of its own."""
    spec = tensor._spec
    whole, piece = spec.new() if spec.is_expanded else spec.preserved(), piece_of(tensor, spread)
    wanted = dense_piece(whole, spread)
    if piece._storage is tensor._storage or piece._spec is not wanted or piece._offset:
        piece = piece._copy_strided(wanted.strides)
    return joined(piece, whole, spread, versions)


def stand_in(tensor: Tensor, spread: Spread) -> Tensor:
    copy = copied(tensor, spread, tensor._versions)
    _links[copy._storage] = _Link(tensor._alias(), spec_of(copy), tensor._storage.writes)
    return copy
