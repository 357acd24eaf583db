"""The real torchvision on rillflow, against numbers that it gave with its own compiled parts.

Those do not load beside the PyTorch that the other tests use, so the numbers are stored.
"""

import json
import os
import subprocess

import pytest

from tests.vision import programs
from tests.vision.test_programs import differences

NAMES = [*programs.COMPILED | programs.QUICK, "segmenter", *programs.DETECTORS]
SCRIPT = """
import json, sys, programs, torch, torchvision, torchvision.transforms.v2
assert torchvision.__name__ == "torchvision"
every = programs.COMPILED | programs.QUICK | programs.SLOW
print(json.dumps({x: programs.results(every[x], torch, torchvision) for x in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def found(request, tmp_path_factory):
    (script := tmp_path_factory.mktemp("torchvision") / "main.py").write_text(SCRIPT)
    path = filter(None, [os.path.dirname(programs.__file__), os.environ.get("PYTHONPATH")])
    command = [request.config.option.ecosystem, "-m", "rillflow", "run", script, *NAMES]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_matches_torchvision(name, found):
    assert not differences(name, found[name])
