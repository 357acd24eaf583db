"""The programs in `examples/` assert what they show. The guides quote them, and have doctests."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rillflow as flow

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
LAUNCHERS = {
    "auto_parallel": ["-m", "rillflow.distributed.launch", "--nproc_per_node", "2"],
    "from_pytorch": ["-m", "rillflow", "run"],
    "global_tensors": ["-m", "rillflow.distributed.launch", "--nproc_per_node", "2"],
    "ofrecord": ["-m", "rillflow.distributed.launch", "--nproc_per_node", "2"],
}


def blocks(language, guide):
    return re.findall(rf"```{language}\n(.*?)```", guide.read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs(example, tmp_path):
    command = [sys.executable, *LAUNCHERS.get(example.stem, []), example]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_guide_shows_what_happens(guide):
    session = "\n".join(blocks("pycon", guide))
    test = doctest.DocTestParser().get_doctest(session, {"flow": flow}, guide.name, str(guide), 0)
    assert not doctest.DocTestRunner().run(test).failed


@pytest.mark.parametrize(
    ("guide", "sources"),
    [
        ("adding-an-operator", ["examples/new_operator.py", "tests/samples/activation.py"]),
        ("automatic-parallelism", ["examples/auto_parallel.py"]),
        ("large-embeddings", ["examples/large_embeddings.py"]),
        ("writing-a-kernel", ["examples/new_kernel.py"]),
    ],
)
def test_guide_quotes_its_example(guide, sources):
    text = "".join((ROOT / source).read_text("utf-8") for source in sources)
    assert not [x for x in blocks("python", ROOT / f"docs/guides/{guide}.md") if x not in text]
