import gzip
import json
import threading

import pytest
import torch

import rillflow as flow
from rillflow._core.modes import settings
from rillflow.profiler import ProfilerActivity, profile, record_function, schedule


def rows(prof):
    return {row.key: row for row in prof.key_averages()}


def test_counts_time_and_memory_by_operator():
    x = flow.ones(4, 8)
    prof = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with prof, record_function("block"):
        x.exp().exp().t()
        x.add_(1)
    found = rows(prof)
    block = found.pop("block")
    assert (found["exp"].count, found["exp"].self_cpu_memory_usage) == (2, 256)
    assert found["add"].cpu_memory_usage == 0
    assert (block.cpu_memory_usage, block.self_cpu_memory_usage) == (256, 0)
    inside = sum(row.cpu_time_total for row in found.values())
    assert block.self_cpu_time_total == pytest.approx(block.cpu_time_total - inside)


def test_sees_arithmetic_whose_call_is_already_planned():
    x = flow.ones(3)
    x * x
    with profile() as prof:
        x * x * x
    assert rows(prof)["mul"].count == 2


def test_sees_backward_nodes_graphs_and_other_threads():
    x = flow.ones(3, requires_grad=True)
    compiled = flow.nn.Graph.trace(lambda x: x.sin() * 2)
    compiled(x.detach())
    with profile(profile_memory=True, record_shapes=True) as prof:
        y = x.tanh()
        y.sum().backward()
        compiled(x.detach())
        thread = threading.Thread(target=x.sqrt)
        thread.start()
        thread.join()
    assert {y.grad_fn.name(), "graph", "sqrt"} <= rows(prof).keys()
    assert len({event.thread for event in prof.events()}) == 2


def test_leaves_nothing_behind_after_an_error():
    with pytest.raises(IndexError), profile() as prof, record_function("failing"):
        flow.ones(2)[flow.tensor([5])]
    assert settings.profiler is None
    assert rows(prof)["failing"].cpu_time_total > 0


def test_a_label_that_outlasts_the_profile_ends_with_it():
    label = record_function("long")
    with profile() as prof:
        thread = threading.Thread(target=lambda: (label.__enter__(), flow.ones(2).exp()))
        thread.start()
        thread.join()
    before = rows(prof)["long"]
    label.__exit__()
    assert 0 < before.self_cpu_time_total < before.cpu_time_total
    assert rows(prof)["long"] == before


def test_forked_workers_do_not_record():
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = flow.utils.data.DataLoader(
        [0], collate_fn=lambda _: settings.profiler is None, **options
    )
    with profile():
        assert settings.profiler is not None
        assert list(loader) == [True]


def test_table_sorts_limits_and_groups_by_shape():
    a, b = flow.ones(2), flow.ones(1024)
    with profile(record_shapes=True, profile_memory=True) as prof:
        a.exp(), a.exp(), b.exp()
    averages = prof.key_averages(group_by_input_shape=True)
    assert [(row.input_shapes, row.count) for row in averages] == [([[2]], 2), ([[1024]], 1)]
    _, _, row, _ = averages.table(sort_by="self_cpu_memory_usage", row_limit=1).splitlines()
    assert "4.00 KiB" in row and "[[1024]]" in row
    assert averages.table(sort_by="cuda_time_total") == str(averages)


@pytest.mark.parametrize("file", ["trace.json", "trace.json.gz"])
def test_names_stay_text(tmp_path, file):
    name = '"}]\\ \n\x1b[2J</script> é \ud800'
    with profile() as prof:
        record_function(name)(flow.ones(2).exp)()
    prof.export_chrome_trace(tmp_path / file)
    with (gzip.open if file.endswith("gz") else open)(tmp_path / file) as opened:
        label, inner = json.load(opened)["traceEvents"][-2:]
    assert (label["name"], inner["name"]) == (name, "exp")
    assert label["ts"] <= inner["ts"] and inner["dur"] <= label["dur"]
    assert all(line.isprintable() for line in str(prof.events()).split("\n"))


@pytest.mark.parametrize("more", [{}, {"repeat": 2, "skip_first": 3, "skip_first_wait": 1}])
def test_schedules_match_pytorch(more):
    ours, theirs = (
        fw.profiler.schedule(wait=2, warmup=1, active=2, **more) for fw in (flow, torch)
    )
    assert [ours(n).name for n in range(20)] == [theirs(n).name for n in range(20)]


@pytest.mark.parametrize(("keep", "counts"), [(False, [2, 2]), (True, [2, 4])])
def test_each_cycle_is_handed_over(tmp_path, keep, counts):
    seen, x = [], flow.ones(2)

    def ready(prof):
        seen.append((prof.step_num, rows(prof)["exp"].count, rows(prof)["ProfilerStep*"].count))
        flow.profiler.tensorboard_trace_handler(tmp_path / "log")(prof)

    plan = schedule(wait=1, warmup=1, active=2)
    with profile(schedule=plan, on_trace_ready=ready, acc_events=keep) as prof:
        for _ in range(8):
            x.exp()
            prof.step()
    assert seen == list(zip([4, 8], counts, counts, strict=True))
    assert len(list(tmp_path.glob("log/*.pt.trace.json"))) == 2


def test_the_older_interface():
    older = flow.autograd.profiler.profile
    with older(record_shapes=True) as prof, older(enabled=False):
        flow.ones(2).exp()
    assert "exp" in prof.table()


def nested():
    with profile(), profile():
        pass


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (nested, RuntimeError, "another profile"),
        (lambda: profile().key_averages(), RuntimeError, "nothing is recorded"),
        (lambda: profile().step(), RuntimeError, "between start"),
        (lambda: profile(with_stack=True), NotImplementedError, "with_stack"),
        (lambda: profile(activities=[ProfilerActivity.CUDA]), ValueError, "must include"),
        (lambda: profile(schedule=lambda step: 1).start(), TypeError, "ProfilerAction"),
        (lambda: schedule(wait=0, warmup=0, active=0), ValueError, "active must be at least 1"),
        (lambda: record_function(3), TypeError, "must be a string"),
        (lambda: flow.profiler.EventList().table("speed"), ValueError, "sort_by"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_metadata_and_the_event_lists_own_keyword(tmp_path):
    with flow.profiler.profile(record_shapes=True) as prof:
        prof.add_metadata("name", 'a "run"')
        prof.add_metadata_json("sizes", "[1, 2]")
        flow.ones(1).exp(), flow.ones(2).exp()
    prof.export_chrome_trace(path := tmp_path / "trace.json")
    trace = json.loads(path.read_text())
    assert (trace["name"], trace["sizes"]) == ('a "run"', [1, 2]) and trace["traceEvents"]
    rows = prof.events().key_averages(group_by_input_shapes=True)
    assert [row.input_shapes for row in rows if row.key == "exp"] == [[[1]], [[2]]]
