"""`rillflow install`, from a folder of wheels into an environment of its own."""

import os
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

WHEELS = {
    "torch-2.13.0": ["nvidia-cublas-cu12", "triton", "symbols"],
    "torch-1.0": ["symbols<2", "nvidia-cublas-cu12", "absent; extra == 'more'"],
    "nvidia_cublas_cu12-12.0": [],
    "nvidia_ml_py-1.0": [],
    "triton-3.0": [],
    "symbols-1.0": [],
    "symbols-2.0": [],
    "torchvision-0.28.0": ["torch==2.13.0"],
    "torchvision-0.29.0": ["torch==2.14.0"],
    "metrics-1.0": ["Torch<2.5", "symbols", "nvidia-ml-py"],
    "trainer-1.0": ["torch[more]>=2.1", "metrics", "torchvision", "logs; extra == 'logs'"],
    "logs-1.0": [],
    "algebra-1.0": ["symbols<2", "torch"],
}


def write_wheel(stem, needs):
    name, version = stem.split("-")
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {x}" for x in ("logs", "more")]
    files = {
        f"{name}.py": f"version = {version!r}",
        f"{stem}.dist-info/METADATA": "\n".join(lines + [f"Requires-Dist: {x}" for x in needs]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    record = f"{stem}.dist-info/RECORD"
    with zipfile.ZipFile(f"my wheels; $x/{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in {**files, record: "".join(f"{x},,\n" for x in [*files, record])}.items():
            wheel.writestr(path, text)


class Environment:
    """It borrows pip, NumPy and rillflow from this one, and nothing else."""

    def __init__(self):
        Path("my wheels; $x").mkdir()
        for stem, needs in WHEELS.items():
            write_wheel(stem, needs)
        venv.create("env", symlinks=True)
        (self.site,) = Path("env").glob("lib/*/site-packages")
        Path("borrowed").mkdir()
        for name in "pip", "numpy", "rillflow":
            folder = Path(pytest.importorskip(name).__file__).parent
            for source in folder.parent.glob(f"{name}.libs"), [folder]:
                for path in source:
                    Path("borrowed", path.name).symlink_to(path)
        self._variables = os.environ | {"PYTHONPATH": os.path.abspath("borrowed")}

    def install(self, *arguments, tool="rillflow"):
        options = "--no-index", "--find-links", "my wheels; $x", "--disable-pip-version-check"
        command = ["env/bin/python", "-m", tool, "install", *options, *arguments]
        return subprocess.run(command, env=self._variables, capture_output=True, text=True)

    def installed(self, folder=None):
        found = metadata.distributions(path=[str(folder or self.site)])
        return {f"{x.name}-{x.version}" for x in found}


@pytest.fixture
def environment():
    if sys.platform == "win32":
        pytest.skip("it makes symbolic links")
    return Environment()


def test_dependencies_come_and_pytorch_does_not(environment):
    Path("frozen.txt").write_text("torch==2.0.1; python_version > '3'\ntriton==3.0\ntrainer[logs]")
    done = environment.install("-r", "frozen.txt")
    assert (done.returncode, done.stderr) == (0, "rillflow install: left out torch, triton\n")
    assert environment.installed() == {
        "trainer-1.0", "logs-1.0", "metrics-1.0", "symbols-2.0", "nvidia_ml_py-1.0",
        "torchvision-0.28.0",
    }  # fmt: skip


@pytest.mark.repetition
def test_a_real_pytorch_stays_as_it_is(environment):
    environment.install("--no-deps", "torch==1.0", tool="pip")
    done = environment.install("--upgrade", "--force-reinstall", "trainer", "torch")
    assert (done.returncode, done.stderr) == (0, "rillflow install: left out torch, torchvision\n")
    kept = {"torch-1.0", "symbols-1.0"}
    assert environment.installed() == kept | {"trainer-1.0", "metrics-1.0", "nvidia_ml_py-1.0"}
    assert environment.install("symbols==2.0").returncode == 1  # PyTorch takes only the older one.
    assert environment.installed() >= kept


@pytest.mark.repetition
def test_options_and_failures_are_pips(environment):
    assert environment.install("--target", "other", "metrics").returncode == 0
    assert environment.installed("other") == {"metrics-1.0", "symbols-2.0", "nvidia_ml_py-1.0"}
    done = environment.install("logs", "absent$(touch made)")
    assert done.returncode == 1 and "absent$(touch made)" in done.stderr
    assert not environment.installed() and not Path("made").exists()


@pytest.mark.repetition
def test_a_package_that_it_breaks_is_named(environment):
    environment.install("algebra")
    errors = environment.install("symbols==2.0").stderr
    assert "algebra 1.0 requires symbols<2" in errors and "torch" not in errors


def test_it_needs_a_package(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("install")
    assert "ARGUMENT" in capsys.readouterr().err
