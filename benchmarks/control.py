"""A rank's own work for the control of one step, among many ranks: python benchmarks/control.py

One process plays rank 0, and the network is a stub that answers at once as if every other rank had sent the same. So
this measures what Python does, and not how long messages travel. The same step in a process that works alone is
subtracted.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from harness import describe_machine, print_header, print_row
from torch import Tensor, nn

from lightning_ddpx.comm.groups import default_team
from lightning_ddpx.comm.team import Solo, Team
from lightning_ddpx.comm.transports import links
from lightning_ddpx.comm.transports.gloo import GlooTransport
from lightning_ddpx.data.shares import Shares
from lightning_ddpx.run.feeds.training import TrainingFeed
from lightning_ddpx.run.logs import Entry, Key
from lightning_ddpx.run.scope import Scope
from lightning_ddpx.sync.replica import Replica


class EchoGroup:
    """Stands for a gloo group whose other ranks all do as this one does."""

    def __init__(self, size: int) -> None:
        self._size = size

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return self._size

    def alltoall_base(self, inbox: Tensor, outbox: Tensor, *_: Any) -> Any:
        inbox.copy_(outbox)
        return self

    def _allgather_base(self, whole: Tensor, mine: Tensor, *_: Any) -> Any:
        whole.view(self._size, -1).copy_(mine)
        return self

    def allreduce(self, *_: Any) -> Any:
        return self

    def broadcast(self, *_: Any) -> Any:
        return self

    # It is its own finished work.

    def is_completed(self) -> bool:
        return True

    def wait(self, *_: Any) -> None:
        pass

    def get_future(self) -> Any:
        return SimpleNamespace(add_done_callback=lambda callback: callback(None))


def echo(size: int) -> GlooTransport:
    transport = object.__new__(GlooTransport)
    vars(transport).update(rank=0, size=size, _group=EchoGroup(size), _unfinished=0, _may_spin=False, _bucket_lane=None)
    return transport


def stubbed_team(size: int) -> Team:
    team = Team(None)
    vars(team).update(size=size, members=tuple(range(size)), _regular_step=type(team.step).regular(size))
    link: Any = links.GlooLink(echo(size))
    if size > links.DIRECT_RANKS:
        column, row = links.place_in_grid(0, size)
        link = links.GridLink(echo(len(column)), echo(len(row)), link, size)
    data, monitor = echo(size), SimpleNamespace(is_retired=False)
    connection = SimpleNamespace(monitor=monitor, link=lambda _: link, transport=lambda *_: data)
    vars(team).update(_connection=connection)
    return team


def stepper(size: int, logs: int) -> Callable[[], None]:
    """A step of a model of one number, without Lightning. The logs are merged, and then written nowhere."""
    team, model = stubbed_team(size) if size > 1 else Solo(), nn.Linear(1, 1, bias=False)
    scope = Scope(team)
    for context in (default_team(team), team.running(scope), scope.lockstep.leading()):
        scope.enter_context(context)
    replica = Replica(model, team)
    scope.train(replica, list, lambda: None)
    batch, value = torch.ones(8, 1), torch.ones(())
    source: Any = SimpleNamespace(fetch=lambda: ((batch, 0, 0), False), shares=Shares([], "sequential", False, None))  # type: ignore[arg-type]
    feed = TrainingFeed(team, scope.signals, scope.evenness, source, 0, bool)

    def training_step() -> Any:
        for number in range(logs):
            scope.log.add(Entry(Key(0, "training_step", f"value {number}", None), "mean", 8, value.dtype, {}), value)
        return model(batch).sum(), None

    def step() -> None:
        with scope.lockstep.training_step():
            if size > 1:
                scope.lockstep.vote_on_training_batch(feed, may_defer=True)
            with scope.lockstep.optimization():
                loss: Any = scope.lockstep.automatic_step(training_step, [], is_first=True)
                model.zero_grad()
                replica.before_backward(loss)
                loss.backward()
            scope.lockstep.end_training_batch()

    return step


def median_ms(step: Callable[[], None], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def main(sizes: Sequence[int], repeats: int) -> None:
    torch.set_num_threads(1)
    print(describe_machine())
    print_header("ranks", "a regular step's control", "ten synced logs add")
    alone = median_ms(stepper(1, 0), repeats)
    for size in sizes:
        plain, logged = (median_ms(stepper(size, logs), repeats) for logs in (0, 10))
        print_row(f"{size:,}", f"{plain - alone:.2f} ms", f"{logged - plain:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 16, 64, 1024])
    parser.add_argument("--repeats", type=int, default=500)
    arguments = parser.parse_args()
    main(arguments.ranks, arguments.repeats)
