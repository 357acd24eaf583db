"""What earlier versions pickled still loads. `pickles.py` wrote the files; never write them again.

Number 1 is from release 0.1.0, and number 2 from just before the modules moved into folders.
"""

import io
import lzma
import pickle
import subprocess
import sys

import pytest

import rillflow as flow
from rillflow import _moved, mock_torch
from scripts import public_api
from tests.serialization.pickles import STORED, observe

NUMBERS = [1, 2]


def stored_names(number):
    """Each (module, name, public path). What has no public path has its own."""
    for line in (STORED / f"names-{number}.txt").read_text().splitlines():
        if not line.startswith(" "):
            module = line
            continue
        name, *path = line.split()
        yield module, name, path[0] if path else None


def naming(module, name):
    return b"\x80\x04c" + f"{module}\n{name}\n.".encode()


def objects(number):
    return pickle.loads(lzma.decompress((STORED / f"objects-{number}.xz").read_bytes()))


@pytest.mark.parametrize("number", NUMBERS)
def test_every_stored_name_leads_to_what_it_meant(number):
    public_api.modules()
    faults = []
    for module, name, path in stored_names(number):
        try:
            value = pickle.loads(naming(module, name))
        except (AttributeError, ImportError) as error:
            faults.append(f"{module}:{name} is missing ({error}); its public path was {path}")
            continue
        # A subclass may have come to override a method, so only the classes are compared.
        if path and "." not in name and value != public_api.resolve(path):
            faults.append(f"{module}:{name} must lead to {path}, not to {value}")
    assert not faults, "add rows to rillflow/_moved.py:\n" + "\n".join(faults)


def test_the_tables_have_only_what_stored_pickles_name():
    names = {(x[0], x[1].partition(".")[0]) for n in NUMBERS for x in stored_names(n)}
    assert {f"rillflow.{x}" for row in _moved.MODULES.values() for x in row.split()} <= {
        module for module, _ in names
    }
    rows = (path.split(":") for path in _moved.NAMES)
    assert {(f"rillflow.{module}".rstrip("."), name) for module, name in rows} <= names


def _trusting(saved):
    return flow.load(io.BytesIO(saved), weights_only=False)


@pytest.mark.parametrize("number", [1, pytest.param(2, marks=pytest.mark.repetition)])
@pytest.mark.filterwarnings("ignore")
def test_stored_objects_work_as_they_did(number):
    faults = []
    for name, (plain, saved, expression, expected) in objects(number).items():
        for load, contents in (pickle.loads, plain), (_trusting, saved):
            try:
                found = observe(load(contents), expression)
            except Exception as error:
                found = repr(error)
            if found != pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True):
                faults.append(
                    f"{name}, by {load.__name__}: {expression} is {found}, not {expected}"
                )
    assert not faults, "\n".join(faults)


def test_old_paths_need_no_earlier_import():
    old = [
        ("rillflow.nn.graph._graph", "Graph"),
        ("rillflow.vision.transforms._chance", "ColorJitter"),
    ]
    program = (
        f"import pickle; print(*(pickle.loads(x).__name__ for x in {[naming(*x) for x in old]}))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [
        b"Graph",
        b"ColorJitter",
    ]


def test_old_paths_under_the_aliases():
    with mock_torch.enable():
        import torch

        layer = pickle.loads(
            objects(1)["nn.TransformerEncoderLayer(4, 2, 4, activation='gelu')"][0]
        )
        assert layer.activation is torch.nn.functional.gelu


def test_an_allowed_class_is_allowed_under_its_old_path():
    saved = objects(1)["ramp(2, 2).max(0)"][1]
    with pytest.raises(pickle.UnpicklingError, match="ValuesAndIndices"):
        flow.load(io.BytesIO(saved))
    with flow.serialization.safe_globals([type(flow.ones(1).max(0))]):
        assert flow.load(io.BytesIO(saved)).indices.tolist() == [1, 1]


def test_special_methods_load_from_their_old_modules():
    for module, name in ("subscript", "__getitem__"), ("protocols", "__float__"):
        assert pickle.loads(naming(f"rillflow._ops.{module}", name)) is getattr(flow.Tensor, name)
    assert not hasattr(sys.modules["rillflow._ops.subscript"], "__path__")


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(AttributeError, match="nothing"):
        pickle.loads(naming("rillflow._ops.activation", "nothing"))
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(naming("rillflow._ops.nothing", "relu"))
