import threading

import pytest

from rillflow import futures


def test_callbacks_run_in_order_whenever_they_were_added():
    first, seen = futures.Future(), []
    first.add_done_callback(lambda done: seen.append(done.value()))
    early = first.then(lambda done: seen.append("then") or done.wait() + 1)
    with pytest.raises(RuntimeError, match="must be done"):
        first.value()
    threading.Timer(0.01, first.set_result, (1,)).start()
    assert futures.wait_all([early, early.then(lambda done: done.value() * 5)]) == [2, 10]
    assert seen == [1, "then"]
    with pytest.raises(RuntimeError, match="only once"):
        first.set_result(2)


def test_an_error_reaches_the_end_of_a_chain_and_a_collection():
    good, bad = futures.Future(), futures.Future()
    both, chained = futures.collect_all([good, bad]), bad.then(lambda done: done.value() + 1)
    bad.set_exception(KeyError("lost"))
    assert not both.done()
    good.set_result(0)
    for future in both, chained:
        with pytest.raises(KeyError, match="lost"):
            future.wait()
    assert futures.collect_all([good]).wait() == [good] and futures.collect_all([]).wait() == []
