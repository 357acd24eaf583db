"""Running exports in IREE, and in the TOSA project's own validator and reference model."""

import collections
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import rillflow as flow
from rillflow._core.pytree import tree_map
from tests.table.running import assert_close, is_tensor, leaves

TOOLS = Path(os.environ.get("TOSA_TOOLS") or Path(__file__).parents[2] / ".venv-tosa") / "bin"
QUICKLY = ("--iree-opt-const-eval=false", "--iree-llvmcpu-debug-symbols=false", "--verify=false")
_STORED = {"int64": "int32", "uint8": "int8"}
_TARGET = "specification_version=1.0 profiles=pro_int,pro_fp level=8k"


def counted(program):
    """How often each TOSA operator occurs."""
    return collections.Counter(re.findall(r'"tosa\.(\w+)"', program.text))


def _tool(name, *arguments, cwd):
    if not (TOOLS / name).exists():  # `make test` names the environment, so that it cannot skip.
        missing = pytest.fail if "TOSA_TOOLS" in os.environ else pytest.skip
        missing(f"there is no {TOOLS / name}; `make test` installs it")
    done = subprocess.run([TOOLS / name, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, f"{name}: {(done.stderr + done.stdout)[:1500]}"


def in_reference_model(program, *inputs):
    """The results of a program that passes strict validation, as arrays."""
    arrays = [x.detach().numpy() for x in leaves(inputs) if is_tensor(x)]
    types = re.findall(r"tensor<.*?>", program.text.splitlines()[1])
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "exported.mlir"))
        checks = f"--tosa-attach-target={_TARGET}", "--tosa-validate=strict-op-spec-alignment"
        _tool("tosa-opt", "exported.mlir", *checks, "-o", "valid.mlir", cwd=folder)
        _tool("tosa-translate", "--serialize", "valid.mlir", "-o", "main.tosa", cwd=folder)
        given = [f"TosaInput_{i}" for i in range(len(arrays))]
        wanted = [f"TosaOutput_{i}" for i in range(len(types) - len(arrays))]
        for name, array in zip(given, arrays, strict=True):
            stored = _STORED.get(array.dtype.name, array.dtype)
            np.save(Path(folder, name), array.astype(stored, order="C"))
        options = ["--tosa_file=main.tosa", "--flatbuffer_dir=.", "--output_dir=."]
        for side, names in {"ifm": given, "ofm": wanted}.items():
            files = ",".join(f"{name}.npy" for name in names)
            options += [f"--{side}_name={','.join(names)}", f"--{side}_file={files}"]
        _tool("tosa_reference_model", *options, cwd=folder)
        return [np.load(Path(folder, f"{name}.npy")) for name in wanted]


def by_reference(model, *inputs):
    """What the model gives in the reference model, in the form of its eager results."""
    arrays = iter(in_reference_model(flow.export.tosa(model, *inputs, narrow_int64=True), *inputs))

    def like(x):
        if not is_tensor(x):
            return x
        array, name = next(arrays), x.numpy().dtype.name
        assert array.dtype.name == _STORED.get(name, name), f"{array.dtype}, not {name}"
        return flow.tensor(array if x.ndim else array.reshape(())).to(x.dtype)

    results = tree_map(like, model(*inputs))
    assert next(arrays, None) is None, "there are too many results"
    return results


def by_iree(model, *inputs):
    return flow.export.tosa(model, *inputs).compile(*QUICKLY)(*inputs)


@flow.no_grad()
def assert_exports(model, *inputs, runners=(by_iree, by_reference), tolerance=1e-4):
    for run in runners:
        assert_close(run(model, *inputs), model(*inputs), tolerance=tolerance)


def assert_identical(actual, expected):
    """Bit for bit, but for a NaN's sign, and subnormal numbers, which TOSA may take for zeros."""

    def flushed(x):
        is_float = (x := np.asarray(x)).dtype.kind == "f"
        return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x) if is_float else x

    for i, pair in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        ours, theirs = map(flushed, pair)
        np.testing.assert_array_equal(ours, theirs, f"result {i}", strict=True)
        signs = (np.signbit(x[theirs == 0]) for x in (ours, theirs))
        np.testing.assert_array_equal(*signs, f"the signs of the zeros in result {i}")
