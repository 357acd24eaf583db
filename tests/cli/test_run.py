"""`rillflow run`, in an environment that also has the real PyTorch."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from rillflow._cli import programs

pytestmark = pytest.mark.slow


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(textwrap.dedent(text))


def test_imports_give_rillflows_own_modules(process):
    write(
        "script.py",
        """
        import sys
        import oneflow, rillflow, torch
        import torch.nn.functional as F
        from torch.utils.data import DataLoader
        from torchvision.models import resnet18

        assert torch is oneflow is rillflow and F is rillflow.nn.functional
        assert DataLoader is rillflow.utils.data.DataLoader
        assert resnet18 is rillflow.vision.models.resnet18
        assert F.__spec__.name == "rillflow.nn.functional"
        aliased = [module for name, module in sys.modules.items() if name.startswith("torch.")]
        assert all(module.__name__.startswith("rillflow") for module in aliased)
        try:
            import torch.no_such_part
        except ModuleNotFoundError as error:
            print(error.name)
        """,
    )
    assert process("run script.py") == (0, "torch.no_such_part\n", "")


def test_a_script_runs_as_under_python(process):
    write("code/sibling.py", "")
    write("code/script.py", "import sys, sibling; print(__name__, sys.argv); sys.exit(7)")
    printed = "__main__ ['code/script.py', '--help', '-m', 'x']\n"
    assert process("run code/script.py --help -m x") == (7, printed, "")


def test_a_module_runs_by_name(process):
    write("tool/__main__.py", "import sys, torch; print(torch.__name__, sys.argv[1:])")
    assert process("run -m tool -v").out == "rillflow ['-v']\n"


SCRIPTS = {
    "failure": b"\nraise ValueError('its own')",
    "syntax error": b"def (",
    "own place": b"print(__file__, __spec__, __package__)",
    "exit handler": b"import atexit, pickle\nclass A: ...\n"
    b"atexit.register(lambda: print(pickle.dumps(A)))",
    "from Notepad": "\ufeffif True:\r\n\tprint(ascii('é'))".encode(),
    "declared encoding": "# coding: latin-1\nprint(ascii('é'))".encode("latin-1"),
}


@pytest.mark.parametrize("text", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_prints_and_fails_just_as_under_python(process, text):
    Path("script.py").write_bytes(text)
    python = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert python.stdout or python.stderr
    assert process("run script.py") == (python.returncode, python.stdout, python.stderr)


def test_a_folder_runs_its_main_module(process):
    write("tool/__main__.py", "import torch; print(torch.__name__)")
    assert process("run tool") == (0, "rillflow\n", "")


def test_spawned_workers_are_aliased_too(process):
    write(
        "script.py",
        """
        import torch

        class Names(torch.utils.data.Dataset):
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return torch.__name__

        if __name__ == "__main__":
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            print(*torch.utils.data.DataLoader(Names(), **options))
        """,
    )
    assert process("run script.py")[:2] == (0, "['rillflow']\n")


def test_a_missing_script_is_named(command):
    assert "absent.py does not exist" in command("run absent.py").complaint()


def test_a_program_on_the_path_and_its_children_get_the_aliases(process):
    write("bin/launcher", '#!/bin/sh\n"$@"\nexit 7')
    Path("bin/launcher").chmod(0o755)
    Path("launcher").mkdir()  # As a folder of logs may have a tool's name.
    write("site/sitecustomize.py", "print('site')")
    write(
        "train.py",
        """
        import sys
        from importlib import metadata
        print("rillflow" in sys.modules, metadata.version("torch"))
        import torch
        print(torch.__name__, torch.int8, sys.argv[1:])
        """,
    )
    variables = {
        "PATH": os.pathsep.join([os.path.abspath("bin"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([os.path.abspath("site"), *sys.path]),
    }
    status, out, err = process(f"run launcher {sys.executable} train.py $HOME;x -m", **variables)
    assert (status, err) == (7, "")
    assert out.splitlines()[-3:] == [
        "site",
        "False 2.13.0",
        "rillflow torch.int8 ['$HOME;x', '-m']",
    ]


@pytest.mark.parametrize(
    ("content", "is_program"),
    [
        (b"#!/bin/sh\n", True),
        (b"\x7fELF\x02\x01\x01\0", True),
        (b"#!/usr/bin/env python3\n", False),
        (b"import torch\n", False),
    ],
)
def test_an_executable_file_is_a_program_unless_it_is_python(content, is_program):
    (file := Path("train")).write_bytes(content)
    assert programs.find("./train") is None
    file.chmod(0o755)
    assert programs.find("./train") == (str(file.absolute()) if is_program else None)


def test_a_batch_file_gets_no_text_that_its_shell_would_run(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(programs.subprocess, "call", len)
        patch.setattr(programs.sys, "platform", "win32")
        assert programs.start("train.exe", ["a&b"]) == programs.start("train.bat", ["a b"]) == 2
        with pytest.raises(OSError, match="batch file"):
            programs.start("train.CMD", ["a&b"])
