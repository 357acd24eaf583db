"""`rillflow train` under the launcher."""

from pathlib import Path

import pytest

import rillflow as flow
from tests.distributed.jobs import launch

pytestmark = pytest.mark.slow

TINY = "pictures --model resnet8 --image-size 12 --batch-size 8"


def train(ranks, line):
    return launch("--nproc_per_node", ranks, "-m", "rillflow", "train", *line.split())


def test_ranks_share_the_work_and_one_reports_and_saves(pictures, command):
    assert command(f"train {TINY} --epochs 1").status == 0
    job = train(3, "pictures --resume --epochs 8 --workers 1")
    assert (job.returncode, job.stderr) == (0, "")
    first, *epochs, last = job.stdout.splitlines()
    assert first.endswith("with 4 held out, on 3 ranks.") and last == "Saved checkpoint.pt."
    assert len(epochs) == 7 and "validation accuracy 100.0%" in epochs[-1]
    assert [path.name for path in Path().glob("*.pt")] == ["checkpoint.pt"]
    steps = flow.load("checkpoint.pt")["model"]["bn1.num_batches_tracked"]
    assert steps == 8 * 2  # Each rank has 6 of the 16 pictures, in batches of 3.

    assert "epoch 9/9" in command("train pictures --resume --epochs 9").out


def test_the_ranks_share_the_search_for_broken_pictures(pictures):
    for path in pictures.glob("red/*"):
        path.write_text("no picture")
    job = train(2, TINY)
    assert (job.returncode, job.stdout) == (1, "")
    assert all(job.stderr.count(f"red/{number}.png") == 1 for number in range(10))


def test_a_diverging_run_stops_on_every_rank(pictures):
    job = train(2, f"{TINY} --lr 1e30")
    assert job.returncode == 1 and "lower --lr" in job.stderr and "Traceback" not in job.stderr
