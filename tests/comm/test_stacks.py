"""On a GPU, backward runs in threads that torch starts. One from `_thread` looks the same to Python."""

import _thread
import gc
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from lightning_ddpx import RankError, all_gather_with_grad
from lightning_ddpx.comm.agree import attempt
from lightning_ddpx.comm.foreign import watching
from lightning_ddpx.comm.groups import connect
from lightning_ddpx.comm.reports import format_stacks, torch_collective, working_frames
from lightning_ddpx.comm.watchdog import monitor
from tests.ranks import Ranks, rank


def in_backward(work):
    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: work())
    leaf.sum().backward()


def test_a_report_shows_torchs_threads_during_backward_and_no_others():
    started, done, reports = threading.Barrier(3), threading.Event(), []

    def slow_hook():
        started.wait()
        done.wait()

    def progress_bar():
        started.wait()
        done.wait()

    def report():
        with ThreadPoolExecutor(1) as monitor_thread:
            reports.append(monitor_thread.submit(lambda: format_stacks(working_frames(), limit=20)).result())

    _thread.start_new_thread(slow_hook, ())
    threading.Thread(target=progress_bar).start()
    started.wait()
    try:
        in_backward(report)
        report()
    finally:
        done.set()
    main, autograd = reports[0].split("In an autograd thread:\n", 1)  # xdist has such a thread too
    assert "in in_backward" in main and "in slow_hook" in autograd
    assert "in progress_bar" not in reports[0] and "in slow_hook" not in reports[1]


def look_from_inside_a_call():
    seen = []

    def look():
        seen.append(torch_collective([[(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]]))

    for watcher in (lambda _: look(), lambda _: attempt(look, print)):  # `attempt` stands for any code of ours
        with watching(watcher):
            dist.all_reduce(torch.ones(1))
    return seen


def test_a_call_is_found_below_python_code_unless_that_is_ours(ranks):
    assert ranks(2).run(look_from_inside_a_call) == [["torch.distributed.all_reduce", None]] * 2


def lone_hook():
    dist.all_reduce(torch.ones(1))


def call_alone_in_backward():
    monitor.CHECK_SECONDS = 0.5
    team = connect()
    if rank() == 0:
        with pytest.raises(RankError) as error:
            all_gather_with_grad(torch.ones(1))
        return str(error.value)

    def wait_for_the_device_thread():
        _thread.start_new_thread(lone_hook, ())
        for _ in range(200):
            time.sleep(0.1)
            team.monitor.check()

    with pytest.raises(RankError):
        in_backward(wait_for_the_device_thread)
    return None


def test_a_lone_call_in_an_autograd_thread_is_named():
    job = Ranks(2)
    message, _ = job.run(call_alone_in_backward)
    job.stop()
    assert "rank 1 has entered torch.distributed.all_reduce" in message and "in lone_hook" in message


def test_no_collection_starts_while_another_threads_frames_are_read():
    """In Python 3.11 that can crash the process."""
    walkers, before = [], gc.get_threshold()

    def note(*_):
        # A whole stack would make the frame objects whose making starts a collection.
        walkers.extend({sys._getframe(1).f_code.co_name} & {"walk_stack"})

    def descend(depth):
        return descend(depth - 1) if depth else monitor_thread.submit(working_frames).result()

    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        with ThreadPoolExecutor(1) as monitor_thread:
            (stack,) = descend(50)
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(note)
    assert len(stack) > 50 and not walkers and gc.isenabled()
