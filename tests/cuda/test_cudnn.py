"""Loading cuDNN, and the real one's engines for the graphs that the fake accepts."""

import pickle
import subprocess
import sys
from importlib.machinery import PathFinder

import pytest

import rillflow as flow
from rillflow._backends.cuda import cudnn
from tests.cuda import deviceless, test_attention, test_convolution


def convolve_and_attend():
    for precision in test_convolution.ERRORS:
        with flow.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"):
            for case in test_convolution.CASES.values():
                test_convolution.errors(case, getattr(flow, precision, flow.float32))
    for length, has_mask, p in (128, False, 0), (24, True, 0.1), (21, True, 0), (19, False, 0):
        inputs = test_attention.operands((2, 4), length, length, 16, flow.bfloat16, None, (2, 2))
        mask = test_attention.hiding((length, length)).cuda() if has_mask else None
        options = {"attn_mask": mask, "dropout_p": p, "is_causal": True, "enable_gqa": True}
        inputs = [x.cuda() for x in inputs]
        test_convolution.passes(test_attention.attend, inputs, inputs[0], **options)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("is_imported", [False, True])
def test_the_programs_own_cudnn_module_is_kept(monkeypatch, is_imported):
    monkeypatch.setitem(sys.modules, "cudnn", own := object())
    if not is_imported:
        del sys.modules["cudnn"]
    assert cudnn.call_as_package(lambda: sys.modules["cudnn"]) is cudnn.front_end()
    with pytest.raises(ZeroDivisionError):
        cudnn.call_as_package(lambda: 1 / 0)
    assert sys.modules.get("cudnn", "absent") == (own if is_imported else "absent")


@pytest.mark.skipif(not PathFinder.find_spec("cudnn"), reason="cuDNN's front end is not installed")
def test_an_h100_has_engines_and_nothing_imports_pytorch(
    request, cudnn_runs, monkeypatch, tmp_path
):
    if request.config.option.cuda:
        pytest.skip("the other tests run the engines")
    from tests.cuda.fake.cudnn import pygraph

    problems, plan_for = [], cudnn.plan_for
    monkeypatch.setattr(cudnn, "plan_for", lambda gpu, x: problems.append(x) or plan_for(gpu, x))
    convolve_and_attend()
    for given, options in (problems, []), (problems[-1:], ["aliases"]):
        command = [sys.executable, deviceless.__file__, tmp_path, *options]
        count, *members = (
            subprocess.check_output(command, input=pickle.dumps(given)).decode().split()
        )
        assert int(count) == len(given)
        assert {x for x in vars(pygraph) if x[0] != "_"} | {"_execute"} <= set(members)
