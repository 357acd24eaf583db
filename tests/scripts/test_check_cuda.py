"""The check of a GPU goes on after whatever a stage does, and reports it."""

import sys

from scripts import check_cuda
from scripts.check_cuda import Stage


def test_it_outlives_failures_crashes_and_hangs(tmp_path, monkeypatch):
    def python(code):
        return [sys.executable, "-S", "-c", code]

    monkeypatch.setattr(check_cuda, "GRACE_SECONDS", 0.2)
    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); print('stuck'); time.sleep(99)"
    stages = [
        Stage("fails", 9, python("1 / 0"), beside=python(deaf)),
        Stage("crashes", 9, python("import os; os.kill(os.getpid(), 9)")),
        Stage("hangs", 1.5, python(deaf)),
        Stage("absent", 9, ["no-such-program"]),
        Stage("works", 9, python("print('fine')"), needs_idle=True),
    ]
    report = tmp_path / "report.txt"
    assert not check_cuda.check(stages, 60, report)
    text = report.read_text()
    verdicts = [line[12:26].strip() for line in text.splitlines()[:5]]
    assert verdicts == ["FAILED (1)", "FAILED (-9)", "OUT OF TIME", "NOT RUN", "passed"]
    assert all(word in text for word in ("ZeroDivisionError", "stuck", "fine"))
    assert check_cuda.check(stages[-1:], 60, report)
    assert not check_cuda.check(stages[-1:], 0, report)


def test_a_failure_is_in_the_report_though_pytest_never_ends(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (file := tmp_path / "test_two.py").write_text(
        "import os\ndef test_fails(): assert 6 * 7 == 0\ndef test_dies(): os._exit(1)"
    )
    _, output = check_cuda.Process([sys.executable, *check_cuda.PYTEST, str(file)]).finish(60)
    assert "test_fails" in output and "assert (6 * 7) == 0" in output
