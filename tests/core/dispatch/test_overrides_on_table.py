"""Every row of the sample table gives a subclass the values that it gives plain tensors."""

import rillflow as flow
from tests.table.running import Comparisons, Run, is_tensor, leaves


class Watched(flow.Tensor):
    depth = 0

    def clone(self, **options):
        assert not Watched.depth, "an operator called the subclass's method"
        return super().clone(**options)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert not cls.depth, f"an operator's inner {func.__name__} reached the override"
        cls.depth += 1
        try:
            return super().__torch_function__(func, types, args, kwargs)
        finally:
            cls.depth -= 1


def test_a_subclass_changes_no_value(row):
    outcomes = []
    for cls in flow.Tensor, Watched:
        flow.manual_seed(0)
        run = Run(flow, row, row.good[0], grad=True)
        for x in run.tensors:
            x.__class__ = cls
        outcomes.append(run.outcome())
    plain, watched = outcomes
    assert repr(watched.error) == repr(plain.error)
    pairs = list(zip(leaves(watched.result), leaves(plain.result), strict=True))
    for a, b in pairs:
        if is_tensor(b):
            assert (a.shape, a.dtype, a.requires_grad) == (b.shape, b.dtype, b.requires_grad)
            assert "empty" in row.name or a._array().tobytes() == b._array().tobytes()
            assert type(a) is Watched or not run.arguments
    Comparisons.count += 1
