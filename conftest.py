"""Options and fixtures for the tests, and the names that docstrings' examples use."""

import atexit
import gc
import os

# The oracle must answer alike on every x86 machine. With AVX-512, its GELU of infinity is NaN.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.table import rows
from tests.table.running import Comparisons

collect_ignore = ["tests/samples", "tests/table", "src/rillflow/__main__.py"]
collect_ignore += ["src/rillflow/mock_torch/_shims", "tests/distributed/dtensor_program.py"]
if flow.env.get_world_size() == 1:  # `tests/distributed/test_on_ranks.py` starts ranks for these.
    collect_ignore.append("tests/distributed/on_ranks")

QUICK_PASS = "test_refusals"
STRIDES = {
    "test_forward_mode": 2, "test_vmap": 2, "test_operators": 3, "test_row": 8,
    "test_plans_change_no_bit": 3, "test_operators_under_compile": 3, "test_spoiled_arguments": 3,
    "test_strided_input": 2, "test_half_precision_is_not_a_reason_to_fail_backward": 3,
    "test_forward_over_reverse_and_reverse_over_forward": 4,
    "test_gradients_inside_and_outside_vmap": 10, "test_plans_and_tuned_kernels_under_both": 20,
    "test_onnx_export": 7, "test_onnx_export_at_other_sizes": 29,
}  # fmt: skip
"""Without --full, --family or --cuda, these take one row in so many, each from another start."""
SLOW_PLACES = (
    "tests/backends/cpu/test_", "tests/backends/test_", "tests/cli", "tests/codegen/test_targets",
    "tests/compiler", "tests/cuda", "tests/distributions", "tests/export", "tests/graph",
    "tests/utils", "tests/vision",
)  # fmt: skip

torch.set_num_threads(1)  # Its idle threads would spin, and do not survive `fork`.
atexit.register(gc.unfreeze)  # See `quick_collections`. IREE reports what is never collected.


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every sample in every mode")
    parser.addoption("--cuda", action="store_true", help="run tests/cuda on a real GPU")
    parser.addoption("--ecosystem", help="the Python that has the libraries of tests/ecosystem")
    parser.addoption("--family", action="append", default=[], help="only this file of samples")
    parser.addoption(
        "--fuzz-calls",
        default="12",
        help="spoiled calls for each row, or `singles` for each single change to each sample",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "rows(condition): the rows that a pass over the table takes")
    if not config.option.cuda:  # The other tests expect the same on every machine: no GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    try:
        flow.cuda.current_device()
    except RuntimeError as error:
        raise pytest.UsageError(f"--cuda needs a GPU. {error}") from None


def pytest_ignore_collect(collection_path, config):
    is_ecosystem = collection_path == config.rootpath / "tests/ecosystem"
    return True if is_ecosystem and not config.option.ecosystem else None


def pytest_generate_tests(metafunc):
    if "row" in metafunc.fixturenames:
        chosen = rows.load(metafunc.config.option.family)
        for marker in metafunc.definition.iter_markers("rows"):
            chosen = list(filter(marker.kwargs["condition"], chosen))
        name, option = metafunc.definition.originalname, metafunc.config.option
        if name in STRIDES and not (option.full or option.family or option.cuda):
            chosen = chosen[list(STRIDES).index(name) % STRIDES[name] :: STRIDES[name]]
        metafunc.parametrize("row", chosen, ids=repr)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    before = Comparisons.count
    result = yield
    if Comparisons.count == before and {"row", "table"} & set(pyfuncitem.fixturenames):
        pytest.fail("it compared nothing: add a sample, or leave the row out with `rows_where`")
    return result


def _is_slow(item):
    """Most passes over the whole table are, and so is whatever compiles many kernels."""
    if "row" in getattr(item, "fixturenames", ()):
        return item.originalname != QUICK_PASS
    return "table" in getattr(item, "fixturenames", ()) or item.nodeid.startswith(SLOW_PLACES)


def pytest_terminal_summary(terminalreporter):
    notes = (note for report in terminalreporter.getreports("") for note in report.user_properties)
    if count := sum(value for name, value in notes if name == "spoiled_calls"):
        terminalreporter.write_line(f"{count} spoiled calls")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in filter(_is_slow, items):
        item.add_marker("slow")
    if not config.option.full:
        items[:] = [item for item in items if not item.get_closest_marker("repetition")]
    if config.option.family:
        items[:] = [item for item in items if not item.get_closest_marker("whole_table")]


@pytest.fixture(scope="session")
def full(request):
    return request.config.option.full


@pytest.fixture(scope="session")
def table(request):
    """All rows at once, for a test that skips what an earlier row has shown."""
    return rows.load(request.config.option.family)


@pytest.fixture(scope="session")
def dtypes(full):
    return rows.DTYPES if full else rows.DTYPES[:1]


@pytest.fixture(scope="session")
def fuzz_calls(request):
    calls = request.config.option.fuzz_calls
    return None if calls == "singles" else int(calls)


@pytest.fixture(scope="session", autouse=True)
def example_names(doctest_namespace):
    doctest_namespace.update(flow=flow, nn=flow.nn, F=flow.nn.functional, np=np)
    doctest_namespace.update(bool=bool, float=float, int=int)  # In `rillflow` they are dtypes.


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Or each full collection would walk through PyTorch, and all that earlier tests cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    flow.manual_seed(0)
    torch.default_generator.manual_seed(0)


@pytest.fixture
def rng(request):
    return np.random.default_rng(getattr(request, "param", 0))
