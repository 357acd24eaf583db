"""Stored programs keep loading, and a bad one is refused before it runs."""

import inspect
import io
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import rillflow as flow
from rillflow import jit
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow.export._saved import calls, checking, migrations, programs
from rillflow.export._saved.operations import OPERATIONS, RECORDS
from rillflow.testing import assert_close
from tests.jit import fuzzing, stored_names
from tests.jit.fuzzing import edited
from tests.jit.models import Net, saved

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "serialization" / "stored"
TRACED = (STORED / "program-1.zip").read_bytes()
SCRIPTED = (STORED / "program-script-1.zip").read_bytes()


def check_stored(file):
    """Each holds the result that its model gave, at other sizes than a trace had."""
    module = jit.load(io.BytesIO(file), _extra_files=(extra := {"expected.pt": b""}))
    inputs, expected = flow.load(io.BytesIO(extra["expected.pt"]))
    assert_close(module(*inputs), expected)


def test_stored_programs_compute_what_they_did():
    for path in STORED.glob("program-*.zip"):
        check_stored(path.read_bytes())
    assert (STORED / f"program-{migrations.VERSION}.zip").exists()


def lost_names(text, version):
    tables = {"term": programs.ARITIES, "function": calls.functions(), "layer": calls.layers()}
    for kind, *words in map(str.split, text.splitlines()):
        if kind == "operation":
            node = {
                "op": words[0],
                "attrs": dict.fromkeys(words[2:]),
                "operands": [0] * int(words[1]),
            }
            migrations.migrate(node, version)
            now = OPERATIONS.get(node["op"])
            if not now or (now.attrs.keys(), len(now.text.split())) != (
                node["attrs"].keys(),
                len(node["operands"]),
            ):
                yield words[0]
        elif kind == "record":
            cls = RECORDS[words[0]]
            yield from {*words[1:]} ^ ({*cls._fields} - (cls._field_defaults.keys() - {*words}))
        else:
            yield from (name for name in words if name not in tables[kind])


def test_no_stored_name_disappears(monkeypatch):
    for path in STORED.glob("program-names-*.txt"):
        assert not list(lost_names(path.read_text(), int(path.stem.rpartition("-")[2])))
    newest = (STORED / f"program-names-{migrations.VERSION}.txt").read_text()
    listed = {line for line in stored_names.lines() if line.startswith("operation")}
    assert listed <= set(newest.splitlines()), "add the new operations to the list"
    monkeypatch.delitem(OPERATIONS, "relu")
    monkeypatch.delitem(OPERATIONS["softmax"].attrs, "log")
    assert sorted(lost_names(newest, migrations.VERSION)) == ["relu", "softmax"]


def test_each_operation_is_a_primitive_with_those_attributes():
    for name, contract in OPERATIONS.items():
        if name in checking._HOMES:
            __import__(checking._HOMES[name])
        if name != "detach":
            primitive = PRIMITIVES[name]
            assert len(primitive.operand_names) == len(contract.text.split()), name
            operands = [None] * (len(primitive.operand_names) + bool(primitive.formula))
            inspect.signature(primitive.formula or primitive.infer).bind(
                *operands, **contract.attrs
            )


def program_of(description):
    return description["methods"]["forward"]["cases"][0]["program"]


def node_of(description, op):
    return next(node for node in program_of(description)["nodes"] if node["op"] == op)


def test_a_migration_carries_a_renaming(monkeypatch):
    def as_before(description):
        for node in program_of(description)["nodes"]:
            migrations.renamed("slice", "narrow", dim="axis")(node)

    with pytest.raises(RuntimeError, match="no such operation"):
        check_stored(old := edited(TRACED, as_before))
    monkeypatch.setitem(
        migrations.MIGRATIONS, 1, [migrations.renamed("narrow", "slice", axis="dim")]
    )
    monkeypatch.setattr(migrations, "VERSION", migrations.VERSION + 1)
    check_stored(old)


def setting(op, **attrs):
    return lambda description: node_of(description, op)["attrs"].update(attrs)


EDITS = {
    "newer than": lambda d: d.update(version=99),
    "tensor's sizes": lambda d: d["tensors"][0].update(shape=[-1]),
    "bytes, not": lambda d: d["tensors"][0].update(shape=[2**40]),
    "no value": lambda d: node_of(d, "conv")["operands"].insert(0, {"value": 10**4}),
    "operands must be like": lambda d: node_of(d, "row_norm")["operands"].reverse(),
    "do not suit": setting("slice", span=[1, 2**20, 1]),
    "dim cannot be": setting("gather", dim=-9),
    "groups cannot be": setting("conv", groups=True),
    "but declares": lambda d: node_of(d, "max_pool")["results"].reverse(),
    "no such operation": lambda d: node_of(d, "relu").update(op="os.system"),
    "attributes must be": setting("relu", out=1),
    "too many paths": lambda d: d["modules"].extend(
        d["modules"][0] | {"children": {"a": i, "b": i}} for i in range(len(d["modules"]) - 1, 70)
    ),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edited_program_is_refused(message):
    with pytest.raises(RuntimeError, match=message):
        jit.load(io.BytesIO(edited(TRACED, EDITS[message])))


def test_nodes_are_checked_again_at_each_size():
    def unguarded(description):
        program_of(description)["conditions"] = []

    file = saved(jit.trace(lambda x: x.narrow(0, 1, 3) * 2, flow.ones(4)))
    with pytest.raises(RuntimeError, match=r"slice .* is invalid, with x_0 = 2"):
        jit.load(io.BytesIO(edited(file, unguarded)))(flow.ones(2))


@pytest.mark.parametrize(
    "name",
    [
        "os.system",
        "load",
        "from_file",
        "manual_seed",
        "Tensor.numpy",
        "Tensor.__reduce_ex__",
        "Tensor.set_",
    ],
)
def test_a_script_calls_only_operators(name):
    def edit(description):
        description["methods"]["forward"]["cases"][0]["script"]["calls"][0][:2] = "function", name

    with pytest.raises(RuntimeError, match="no function"):
        jit.load(io.BytesIO(edited(SCRIPTED, edit)))
    with pytest.raises(AttributeError, match="cannot read"):
        calls.functions()["getattr"](flow.ones(1), "__class__")


def test_fuzzing(full):
    if not full:
        assert fuzzing.fuzz(40).keys() >= {"refused", "ran"}
        return
    command = [sys.executable, "-m", "tests.jit.fuzzing", "3000"]
    assert "refused" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_each_loader_names_the_right_one():
    flow.save({"a": flow.ones(1)}, checkpoint := io.BytesIO())
    for load, file, message in (
        (flow.load, TRACED, "jit.load and export.load"),
        (jit.load, checkpoint.getvalue(), "torch.load"),
        (flow.export.load, SCRIPTED, "use jit.load"),
        (jit.load, TRACED[:-30], "damaged or cut short"),
        (jit.load, b"", "empty"),
    ):
        with pytest.raises(RuntimeError, match=message):
            load(io.BytesIO(file))


def test_pytorchs_programs_get_advice(full):
    torch = pytest.importorskip("torch")
    model, files = torch.nn.ReLU(), {"TorchScript": io.BytesIO()}
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(model, torch.ones(1)), files["TorchScript"])
        if full:  # It takes seconds to import.
            program = torch.export.export(model, (torch.ones(1),))
            torch.export.save(program, files.setdefault("pt2", io.BytesIO()))
    for kind, file in files.items():
        for load in flow.load, jit.load, flow.export.load:
            with pytest.raises(RuntimeError, match=f"{kind}.*again under rillflow"):
                load(io.BytesIO(file.getvalue()))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def failing(self):
        raise OSError("the disk has gone")

    (path := tmp_path / "net.pt").write_bytes(TRACED)
    monkeypatch.setattr("rillflow.serialization._records.Record.pieces", failing)
    with pytest.raises(OSError, match="gone"):
        jit.script(Net()).save(path)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [TRACED]
    assert bytes(ROOT) not in TRACED
