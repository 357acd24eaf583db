"""Every row of the sample table gives the same bits with plans and without."""

import rillflow as flow
from tests.core.dispatch.plans import assert_same_with_plans, facts
from tests.table.running import Comparisons, Run, is_tensor, leaves


def observe(row, sample, dtype, **options):
    flow.manual_seed(0)
    run = Run(flow, row, sample, dtype, **options)
    outcome = run.outcome()
    if outcome.error is not None:
        return type(outcome.error), str(outcome.error)
    is_defined = not any(x in row.name for x in ("empty", "resize", "data_ptr")) or not row.random
    seen = facts([outcome.result, outcome.state, run.arguments], is_defined)
    results = [x for x in leaves(outcome.result) if is_tensor(x) and x.requires_grad]
    inputs = [x for x in run.tensors if x.requires_grad]
    if results and inputs:
        try:
            seeds = [flow.randn(x.shape, dtype=x.dtype) for x in results]
            seen += facts(flow.autograd.grad(results, inputs, seeds, allow_unused=True))
        except RuntimeError as error:
            seen.append(str(error))
    return seen


def test_plans_change_no_bit(row, full):
    cases = [(sample, "float32", {"grad": True}) for sample in row.good[: None if full else 2]]
    cases.append((row.good[-1], "float32", {"strided": True}))
    if full:
        dtypes = "float64", "bfloat16", "int64", "bool", "complex64"
        cases += [(row.good[0], dtype, {"grad": True}) for dtype in dtypes]
    assert_same_with_plans(lambda: [observe(row, x, dtype, **more) for x, dtype, more in cases])
    Comparisons.count += 1
