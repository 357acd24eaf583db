"""The sample table, exported: a sample gives eager mode's results, or is refused for a reason.

Rows that export alike, as a function and its method do, run once. Each row's first sample goes
through the strict validator and the reference model, and with `--full` each sample does. That shows
the lowerings to be right. IREE takes a tenth of a second to compile a kernel, and knows nothing of
our primitives, so it runs the samples that bring a new TOSA operator or a new dtype for one. With
`--full`, it also runs those that bring a new primitive, or a new pair of neighbouring operators.
"""

import functools
import hashlib
import re

import pytest

import rillflow as flow
from rillflow._core.pytree import tree_structure, tree_unflatten
from rillflow._transforms.tracing import GraphBreak
from rillflow.export._tosa.capture import capture, tensors_of
from rillflow.export._tosa.refusals import FOR_OPERANDS, REFUSED
from tests.export.tools import by_iree, by_reference
from tests.table import rows
from tests.table.running import Run, assert_close, leaves

BATCH = 60
NOT_IN_TOSA_1_0 = {
    "Tensor.bfloat16": "bfloat16 is an extension",
    "bitwise_left_shift": "the sample's results need int64",
}
"""The rows that only IREE runs."""
REASONS = [
    re.escape(reason).replace(r"\{\}", r"\w+")
    for reason in {*REFUSED.values(), *FOR_OPERANDS.values()}
]


class Case:
    """A sample as a function of its tensors. A layer is in evaluation mode."""

    def __init__(self, row, sample):
        run = Run(flow, row, sample.eval())
        self.row, self.sample, self.inputs = row, sample, run.arguments
        if row.is_layer:
            self._function, self._arguments = run._layer(), run.sample.inputs
        else:
            self._function = run._function(row.name)
            self._arguments = run.sample.args, run.sample.kwargs

    def __repr__(self):
        return f"{self.row} {self.sample}"

    def __call__(self, *inputs):
        copies = {id(old): new.clone() for old, new in zip(self.inputs, inputs, strict=True)}
        args, kwargs = tree_unflatten(
            [copies.get(id(x), x) for x in leaves(self._arguments)], tree_structure(self._arguments)
        )
        return tensors_of(self._function(*args, **kwargs)) or list(copies.values())

    @functools.cached_property
    def text(self):
        """Its export, or None if it is refused."""
        try:
            return flow.export.tosa(self, *self.inputs).text
        except NotImplementedError as error:
            place = r"export\.tosa: cannot export [\w. ]+, at .+\.py:\d+"
            assert re.fullmatch(f"{place}: ({'|'.join(REASONS)})", str(error)), self
        except GraphBreak as error:
            assert self.row.reads_values and "has no values yet" in str(error), self
        return None

    def fingerprint(self):
        """Equal for cases that would run the same program on the same values."""
        values = [x.detach().numpy().tobytes() for x in self.inputs if x.dtype is not flow.bfloat16]
        return hashlib.sha256(b"".join([self.text.encode(), *values])).digest()

    def features(self, full):
        """What it asks of IREE."""
        operators = re.findall(r'(%\d+) = "tosa\.(\w+)"\((.*?)\).* : (\(.*)', self.text)
        found = {(op, *re.findall(r"(\w\d+)>", types)) for _, op, _, types in operators}
        if full:
            makers = {name: op for name, op, _, _ in operators}
            found |= {(makers.get(x), op) for _, op, xs, _ in operators for x in xs.split(", ")}
            found |= {node.primitive for node in capture(self, self.inputs)[0].nodes}
        return found


def exported_cases(families, full):
    """The distinct ones that take or give a tensor, and are not refused."""
    table = rows.load(families)
    cases = [Case(row, x) for row in table for x in (row.good if full else row.good[:1])]
    exported = [case for case in cases if case(*case.inputs) and case.text]
    return list({case.fingerprint(): case for case in exported}.values())


def with_new_features(cases, full):
    seen = set()
    for case in cases:
        if (features := case.features(full)) - seen or case.row.name in NOT_IN_TOSA_1_0:
            seen |= features
            yield case


def failures(cases, run):
    """One export runs them all. If that cannot be done, halving finds the cause."""

    def together(anchor, *inputs):  # The reference model wants an input.
        return [case(*tensors) for case, tensors in zip(cases, inputs, strict=True)]

    try:
        results = run(together, flow.ones(1), *(case.inputs for case in cases))
    except (AssertionError, RuntimeError, ValueError) as error:
        if len(cases) == 1:
            return [f"{cases[0]}: {str(error)[:600]}"]
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        return [x for half in halves for x in failures(half, run)] or [f"{cases}: {error}"]
    found = []
    for case, result in zip(cases, results, strict=True):
        try:
            values = "contents" not in case.row.differs
            assert_close(result, case(*case.inputs), values=values, tolerance=1e-4)
        except AssertionError as error:
            found.append(f"{case}: {str(error)[:600]}")
    return found


@pytest.mark.filterwarnings("ignore::UserWarning")
@flow.no_grad()
def test_samples_export_or_are_refused(full, request):
    """As one test, since each process would export the whole table again."""
    cases = exported_cases(request.config.option.family, full)
    assert cases or request.config.option.family
    chosen = {
        by_reference: [case for case in cases if case.row.name not in NOT_IN_TOSA_1_0],
        by_iree: list(with_new_features(cases, full)),
    }
    found = [
        f"{run.__name__}: {failure}"
        for run, cases in chosen.items()
        for i in range(0, len(cases), BATCH)
        for failure in failures(cases[i : i + BATCH], run)
    ]
    assert not found, "\n\n".join(found)


@pytest.mark.whole_table
def test_a_wrong_or_failing_sample_is_reported():
    def spoiled(model, *inputs):
        return [[x + 1 for x in results] for results in model(*inputs)]

    def failing(model, *inputs):
        raise RuntimeError("no such kernel")

    cases = [Case(row, row.good[0]) for row in rows.load([]) if row.name in ("exp", "cumsum")]
    assert len(failures(cases, spoiled)) == len(failures(cases, failing)) == len(cases) > 1
