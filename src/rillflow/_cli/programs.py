"""Programs that `rillflow run` starts as a shell would, and not as Python scripts."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path


def _is_python(file: Path) -> bool:
    with file.open("rb") as content:
        first = content.readline(256)
    if file.suffix in (".py", ".pyc", ".pyw", ".pyz", ".zip") or first.startswith(b"PK"):
        return True
    return b"python" in first if first.startswith(b"#!") else b"\0" not in first


def find(name: str) -> str | None:
    """The program that a name stands for. None for a Python script, or if there is nothing."""
    path = Path(name)
    if os.path.isfile(name):
        return str(path.absolute()) if os.access(name, os.X_OK) and not _is_python(path) else None
    if os.path.dirname(name) or (os.path.exists(name) and not os.path.isdir(name)):
        return None
    if any(os.path.exists(path / main) for main in ("__main__.py", "__main__.pyc")):
        return None
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def start(program: str, arguments: list[str]) -> int:
    """Become the program, so that its signals and its exit status are the command's."""
    if sys.platform == "win32":  # There `exec` would return to the shell at once.
        is_batch = program.lower().endswith((".bat", ".cmd"))  # Windows gives those to its shell.
        if is_batch and re.search(r'[&|<>^%!"\r\n]', "".join([program, *arguments])):
            raise OSError(errno.EINVAL, "a batch file would take its arguments for commands")
        return subprocess.call([program, *arguments])
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(program, [program, *arguments])
