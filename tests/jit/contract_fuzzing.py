"""Spoils single nodes of the sample table's programs, and runs those that their contracts accept.

`python -m tests.jit.contract_fuzzing COUNT [SEED]` tries so many for each operation. A kernel may
raise, but must not crash, nor give another shape or dtype than the check has promised.
"""

import collections
import contextlib
import math
import random
import sys
import warnings

import rillflow as flow
from rillflow._core.spec import make_spec
from rillflow.export._capture.interpreter import _function
from rillflow.export._capture.ir import Draw, Value
from rillflow.export._saved.checking import _inferred
from tests.export.test_table import Case
from tests.jit.fuzzing import cap_memory
from tests.table import rows

DTYPES = flow.float32, flow.float64, flow.float16, flow.int64, flow.uint8, flow.bool, flow.complex64


def examples():
    """A few nodes of each operation."""
    nodes, seen = collections.defaultdict(list), set()
    for row in rows.load(()):
        if (name := row.name.rpartition(".")[2].rstrip("_")) not in seen:
            seen.add(name)
            for sample in row.good[:2]:
                with contextlib.suppress(RuntimeError):
                    case = Case(row, sample)
                    for node in flow.export.export(case, tuple(case.inputs))._runner.program.nodes:
                        nodes[node.op].append(node)
    return nodes


def spoiled(x, rng):
    if type(x) is Value:
        if rng.random() < 0.2:
            return Value(x.shape, rng.choice(DTYPES))
        return Value(spoiled(x.shape, rng), x.dtype) if rng.random() < 0.95 else None
    if isinstance(x, tuple):
        items, at = list(x), rng.randrange(len(x) or 1)
        if items and (hasattr(x, "_fields") or rng.random() < 0.8):
            items[at] = spoiled(items[at], rng)
        else:
            items[at : at + 1] = rng.choice([[], [1, *items[at : at + 1]]])
        return type(x)(*items) if hasattr(x, "_fields") else tuple(items)
    if type(x) is int:
        return rng.choice([0, 1, -1, x - 1, x + 1, x + 2, 2 * x, 17 * x, 2**31 - 1, 2**62])
    if type(x) is float:
        return rng.choice([0.0, -x, 1e-30, 1e30, math.inf, math.nan])
    return not x if type(x) is bool else rng.choice(DTYPES) if type(x) is flow.dtype else x


def attempt(node, rng):
    parts = {i: 0 if type(x) is Draw else x for i, x in enumerate(node.operands)} | node.attrs
    for key in rng.choices(list(parts), k=rng.randint(1, 2)):
        parts[key] = spoiled(parts[key], rng)
    operands, attrs = [parts.pop(i) for i in range(len(node.operands))], parts
    try:
        specs = [make_spec(x.shape, x.dtype) if type(x) is Value else x for x in operands]
        promised = _inferred(node.op, specs, attrs)
    except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError):
        return "refused"
    if any(math.prod(n or 1 for n in getattr(x, "shape", ())) > 10**5 for x in (*specs, *promised)):
        return "large"
    print(node.op, operands, attrs, file=sys.stderr, flush=True)  # The last line names a crash.
    top = rng.choice([2, 2, 2**30])
    tensors = [(flow.rand(x.shape) * top).to(x.dtype) if type(x) is Value else x for x in operands]
    try:
        results = _function(node.op)(*tensors, **attrs)
    except Exception:
        return "raised"
    results = [results] if isinstance(results, flow.Tensor) else results
    arrays = [(x.shape, x.dtype, x._array().shape, x._array().dtype) for x in results]
    if arrays != [(x.shape, x.dtype, x.shape, x.dtype._numpy) for x in promised]:
        print("wrong:", node.op, operands, attrs, arrays, flush=True)
        return "wrong"
    return "ran"


def main(count, seed=0):
    rng, nodes = random.Random(seed), examples()
    cap_memory()
    tries = (rng.choice(some) for some in nodes.values() for _ in range(count))
    print(dict(outcomes := collections.Counter(attempt(node, rng) for node in tries)))
    return outcomes["wrong"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
