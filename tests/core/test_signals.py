"""A signal that arrives during a sweep is handled afterwards, when all is back in its place."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
from support.small_loop import SmallLoop, flat, gradient


class Preempted(Exception):
    pass


@pytest.fixture
def handle():
    before = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def signalled_in_a_sweep(folder, *numbers):
    """The loop, after its backward passes. It sends the signals to its own process in the first sweep."""
    unsent = list(numbers)

    def send(hidden):
        while unsent and not torch.is_grad_enabled():
            os.kill(os.getpid(), unsent.pop(0))
            time.sleep(0.02)  # for the main thread to run its handler, if it could
        return hidden

    return SmallLoop(folder, send, size=1.0, grad_norm_threshold=1e-3).backward()


def state(loop):
    return flat([*loop.model.parameters(), gradient(loop.model)])


@pytest.mark.parametrize("thread", ["main", "another"])
def test_each_handler_runs_once_and_sees_the_steps_own_weights(tmp_path, handle, thread):
    loop, seen, records = signalled_in_a_sweep(tmp_path, signal.SIGTERM, signal.SIGUSR1), [], []
    before = state(loop)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        handle(number, lambda number, _: seen.append((number, torch.equal(state(loop), before))))
    if thread == "main":
        records.append(loop.finish()[1])
    else:
        worker = threading.Thread(target=lambda: records.append(loop.finish()[1]))
        worker.start()
        worker.join()
    assert sorted(seen) == sorted([(signal.SIGTERM, True), (signal.SIGUSR1, True)])
    assert records[0]["verdict"] == "diffuse"
    signal.raise_signal(signal.SIGUSR1)
    assert len(seen) == 3


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Preempted)])
def test_what_a_handler_raises_reaches_the_loop_and_loses_no_other_signal(tmp_path, handle, number, error):
    def preempt(*_):
        raise Preempted

    loop, seen = signalled_in_a_sweep(tmp_path, number, signal.SIGUSR1), []
    handle(signal.SIGINT, signal.default_int_handler), handle(signal.SIGTERM, preempt)
    handle(signal.SIGUSR1, lambda number, _: seen.append(number))
    before = state(loop)
    with pytest.raises(error):
        loop.finish()
    assert seen == [signal.SIGUSR1] and torch.equal(state(loop), before)


def test_a_long_search_gives_way_to_a_request_to_end(tmp_path, handle):
    loop, seen = signalled_in_a_sweep(tmp_path, signal.SIGTERM), []
    before = state(loop)
    handle(signal.SIGTERM, lambda *_: seen.append(torch.equal(state(loop), before)))
    with mock.patch("gradloc._probe.held_signals.PATIENCE_SECONDS", 0):
        assert loop.finish()[1]["reason"] == "interrupted"
    assert seen == [True]
