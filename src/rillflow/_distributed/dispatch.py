"""The global step of dispatch: redistribute the operands, then run the primitive on the pieces.

It lies below autograd, so gradient rules see global tensors, and need not know of ranks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rillflow._core.autograd.views import ViewLink
from rillflow._core.device import CPU
from rillflow._core.dispatch.call import Call, handler
from rillflow._core.sbp import Split
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor
from rillflow._distributed import stand_ins, world
from rillflow._distributed.choice import Options, Plan
from rillflow._distributed.pieces import GlobalSpec, dense_piece, global_spec, joined, spec_of
from rillflow._distributed.placement import PARTIAL_SUM, Placement, Spread
from rillflow._distributed.redistribution import redistributed
from rillflow._distributed.stand_ins import piece_of
from rillflow._ops.creation.factories import zeros


class _Share:
    """What this rank does under a plan."""

    def __init__(self, call: GlobalCall, plan: Plan, results: Sequence[Spec]) -> None:
        self.plan = plan
        self.results = list(map(dense_piece, results, plan.results))
        pairs = zip((*call.operands, *results), (*plan.operands, *plan.results), strict=True)
        box = plan.results[0].box(results[0].shape, world.rank())
        # Along an axis on which an operand is a partial sum, empty slices still leave a term.
        axes = set(range(len(plan.results[0].sbp)))
        axes -= {axis for spread in plan.operands for axis in spread.axes(PARTIAL_SUM)}
        self.is_idle = box is None or any(_is_left_empty(x, at, axes) for x, at in pairs if x)
        local = {"device": CPU, "shape": self.results[0].shape}
        if box:
            local["first"] = box[0].start * math.prod(results[0].shape[1:])
        self.attrs = {name: local.get(name, value) for name, value in call.attrs.items()}


def _is_left_empty(spec: Spec, spread: Spread, axes: Iterable[int]) -> bool:
    shape, along = spread.piece_shape(spec.shape), (spread.sbp[axis] for axis in axes)
    return any(isinstance(sbp, Split) and not shape[sbp.dim] for sbp in along)


@handler("global")
class GlobalCall(Call):
    def _placed(self, results: Sequence[Spec]) -> tuple[Spec, ...]:
        place = results[0].device
        placement = place.placement if isinstance(place, Spread) else place
        assert isinstance(placement, Placement)
        self._replicated, self._wholes = placement._replicated, [x.on(CPU) for x in results]
        held = [x.spread if isinstance(x, GlobalSpec) else self._replicated for x in self.operands]
        signatures = self.primitive.sbp(*self.operands, **self.attrs)
        self._options = Options(placement, signatures, self.operands, held, results)
        if isinstance(place, Spread):
            place.check_fits(results[0].shape)
        plan = self._options.nearest(place) if isinstance(place, Spread) else self._options.best()
        self._share = _Share(self, plan, self._wholes)
        self._writes: dict[tuple[Spread, ...], _Share] = {}
        return tuple(map(global_spec, self._wholes, plan.results, self._share.results))

    def _bind(self) -> None:
        return None

    def _pieces(self, operands: Sequence[Any], plan: Plan) -> list[Any]:
        def piece(x: Any, spread: Spread) -> Any:
            if not isinstance(x, Tensor):
                return x
            if x._spec.is_global:
                return piece_of(x, spread)
            return redistributed(x._alias(), x._spec, self._replicated, spread)  # It is 0-d.

        return list(map(piece, operands, plan.operands))

    def _results(self, share: _Share, pieces: Sequence[Any]) -> Sequence[Tensor]:
        if share.is_idle:  # Its slices are empty, and its terms are zero.
            results = [zeros(x.shape, dtype=x.dtype, device=CPU) for x in share.results]
        else:
            results = (self.primitive.on_pieces or self.primitive)(*pieces, **share.attrs)
            results = [results] if self.single else results
        return list(map(_ordered, results, share.results))

    def run(self, operands: Sequence[Any]) -> Any:
        share = self._share
        if self.window is not None:
            return self._global_view(operands[0], share)
        pieces = self._results(share, self._pieces(operands, share.plan))
        results = tuple(map(joined, pieces, self._wholes, share.plan.results))
        return results[0] if self.single else results

    def _global_view(self, parent: Tensor, share: _Share) -> Tensor:
        view: Tensor
        if (spread := share.plan.operands[0]) is not spec_of(parent).spread:
            view = self.primitive(stand_ins.stand_in(parent, spread), **self.attrs)
        else:
            piece = stand_ins.bare_piece(parent)
            if share.is_idle:
                nothing, wanted = piece.as_strided((0,), (1,), 0), share.results[0]
                piece = nothing.view(wanted.dtype).as_strided(wanted.shape, wanted.strides)
            else:
                piece = self.primitive(piece, **share.attrs)
            view = joined(piece, self._wholes[0], share.plan.results[0], parent._versions)
        if self.derivative is not None:
            view._view = ViewLink(parent, self.primitive, self.attrs)
        return view

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        """Each target keeps its spread."""
        if any(target.device is not self.out.device for target in targets):
            raise RuntimeError(
                f"a result on {self.out.device} cannot be written into a tensor on"
                f" {targets[0].device}; to_global() and to_local() convert between them"
            )
        spreads = tuple([spec_of(target).spread for target in targets])
        if (share := self._writes.get(spreads)) is None:
            share = self._writes[spreads] = _Share(self, self._options.best(spreads), self._wholes)
        pieces = self._pieces(operands, share.plan)
        if spreads != tuple(share.plan.results) or share.is_idle:
            results = self._results(share, pieces)
            moved = map(redistributed, results, self._wholes, share.plan.results, spreads)
            for target, piece in zip(targets, moved, strict=True):
                stand_ins.overwrite(target, piece)
            return
        own = tuple(map(piece_of, targets))
        self.primitive(*pieces, out=own[0] if self.single else own, **share.attrs)
        for target in targets:
            stand_ins.write_back(target)


def _ordered(piece: Tensor, wanted: Spec) -> Tensor:
    """A view that the whole's strides allow must be possible on the piece too."""
    spec = piece._spec
    steps = zip(spec.shape, spec.strides, wanted.strides, strict=True)
    if spec is wanted or not spec.numel or all(size == 1 or a == b for size, a, b in steps):
        return piece
    return piece._copy_strided(wanted.strides)
