"""A team's live links to its other ranks: their rendezvous, the control link, the transports and the monitor."""

import atexit
import logging
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist

from lightning_ddpx import _torch
from lightning_ddpx.comm import addresses, network
from lightning_ddpx.comm.meter import MeteredTransport
from lightning_ddpx.comm.reports import RankError, call_site, name_ranks
from lightning_ddpx.comm.transports import links
from lightning_ddpx.comm.transports.base import POLL_SECONDS, Link, Transport
from lightning_ddpx.comm.transports.c10d import NcclTransport
from lightning_ddpx.comm.transports.gloo import BULK_THREADS, GlooTransport, Settings
from lightning_ddpx.comm.transports.links import GlooLink, GridLink, MeshLink, place_in_grid
from lightning_ddpx.comm.transports.shm import SharedMemoryError, ShmTransport
from lightning_ddpx.comm.watchdog import monitor
from lightning_ddpx.comm.watchdog.lifelines import Lifelines

if TYPE_CHECKING:
    from lightning_ddpx.comm.team import Team

log = logging.getLogger("lightning_ddpx")


class _Arrival(NamedTuple):
    backend: str  # that the rank asks for
    host: str
    cores: set[int]  # that it may run on. Empty if that is not known


class Connection:
    """All ranks make it together. After a fault, `previous` tells which of them will never come."""

    def __init__(self, team: "Team", group: dist.ProcessGroup, backend: str, previous: "Connection | None") -> None:
        self.is_closed = False
        self.why_no_shm: str | None = None
        self._team = team
        self._transports: dict[str, Transport] = {}
        self._closers: list[Callable[[], None]] = []

        store, arrivals, address, lifelines = _meet(team, group, backend, previous.monitor if previous else None)
        if previous is not None:
            previous.close(store_stays=True)
        self.monitor: monitor.Monitor = monitor.Monitor(store, team, lifelines)
        self._settings = Settings(team.timeout, self.monitor, address, _has_core(arrivals, team.rank))
        atexit.register(self.close)

        # Three groups, since buckets are in flight while control messages and other tensors pass.
        self._direct_link = GlooLink(self._control_group(store, "control"))
        self._gloo_link: Link = self._direct_link
        if team.size > links.DIRECT_RANKS:
            in_column, in_row = place_in_grid(team.rank, team.size)
            column = self._control_group(store, f"column {in_column[0]}", in_column)
            row = self._control_group(store, f"row {in_row[0]}", in_row)
            self._gloo_link = GridLink(column, row, self._direct_link, team.size)
        self._best_link: Link = self._gloo_link
        data = self._private_gloo(store, "data")
        self._add(data)
        data.send_buckets_over(self._private_gloo(store, "buckets", threads=BULK_THREADS))
        if "nccl" in dist.get_backend_config(group):
            self._add(NcclTransport(group))
        if all(arrival.backend != "gloo" for arrival in arrivals):
            self._attach_shm()

    def prepare(self, backend: str) -> None:
        if backend != "gloo":
            self._attach_shm()
        if backend == "shm" and self.why_no_shm:
            raise RuntimeError(
                f"backend='shm' needs all ranks on one Linux host, but {self.why_no_shm}. Use 'auto' or 'gloo'."
            )

    def link(self, backend: str) -> Link:
        self.monitor.check()
        return self._gloo_link if backend == "gloo" else self._best_link

    def transport(self, device: torch.device, backend: str) -> Transport:
        self.monitor.check()  # a call that has no round would not notice a fault otherwise
        best = "gloo" if backend == "gloo" else "shm" if device.type == "cpu" else "nccl"
        return self._transports.get(best) or self._transports["gloo"]

    def retire(self) -> None:
        """Close the links. The monitor still answers, so that the others know that this rank lives."""
        self.monitor.retire()
        while self._closers:
            self._closers.pop()()

    def close(self, store_stays: bool = False) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        atexit.unregister(self.close)
        self.monitor.close(store_stays)
        self.retire()

    def _add(self, transport: GlooTransport | NcclTransport | ShmTransport) -> None:
        team = self._team
        self._transports[transport.name] = MeteredTransport(transport, team.meter, team.rank, team.size)
        self._closers.append(transport.close)

    def _control_group(self, store: dist.Store, name: str, ranks: range | None = None) -> GlooTransport:
        group = self._private_gloo(store, name, ranks)
        self._closers.append(group.close)
        return group

    def _private_gloo(
        self, store: dist.Store, name: str, ranks: range | None = None, threads: int = 2
    ) -> GlooTransport:
        # A group with unfinished work is never freed. Through a client of its own, it keeps no store's server alive.
        client = dist.PrefixStore(name, store.clone())  # type: ignore[attr-defined]
        ranks = ranks or range(self._team.size)
        return GlooTransport(client, ranks.index(self._team.rank), len(ranks), self._settings, threads)

    def _attach_shm(self) -> None:
        if "shm" in self._transports or self.why_no_shm:
            return
        try:
            shm = ShmTransport.attach(self._team.rank, self._team.size, self._direct_link, self.monitor)
        except SharedMemoryError as error:
            self.why_no_shm = str(error)
        else:
            self._add(shm)
            self._best_link = MeshLink(shm.mesh, self._direct_link)


def _meet(
    team: "Team", group: dist.ProcessGroup, backend: str, previous: monitor.Monitor | None
) -> tuple[dist.Store, list[_Arrival], str | None, Lifelines | None]:
    """A fresh part of the group's store, what each rank says of itself, its address for gloo, and its lifelines."""
    try:
        store = _torch.store_of(group)
        # Only ranks that have been through equally many faults meet, or one's next run could join another's last.
        attempt = store.add(f"ddpx/{team.faults}/attempts/{team.rank}", 1)
        store = dist.PrefixStore(f"ddpx/{team.faults}/{attempt}", store)
        meeting = addresses.Meeting(store, team.rank, team.size, partial(_wait_for_keys, team, store, previous))
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else set()
        mine = _Arrival(backend, network.host_identity(), cores)
        arrivals = list(meeting.share("arrived", mine, range(team.size)).values())
        address, lifelines = addresses.choose_address(meeting), None
        if team.world is team:  # a wait in a subgroup looks at the world's monitor too
            is_one_host = all(arrival.host == mine.host for arrival in arrivals)
            lifelines = Lifelines(meeting, addresses.own_address(address, is_one_host))
        return store, arrivals, address, lifelines
    except dist.DistError as error:
        raise RankError(f"Rank {team.rank} cannot meet the others in {call_site()}: {monitor.STORE_IS_GONE}") from error


def _has_core(arrivals: list[_Arrival], rank: int) -> bool:
    mine = arrivals[rank]
    rivals = [other for other in arrivals if other.host == mine.host and other.cores & mine.cores]
    return 0 < len(rivals) <= len(mine.cores)


def _wait_for_keys(team: "Team", store: dist.Store, previous: monitor.Monitor | None, keys: dict[int, str]) -> None:
    """gloo's own rendezvous would not say who is missing."""

    def missing() -> list[int]:
        return [rank for rank, key in keys.items() if not store.check([key])]

    start = time.monotonic()
    report_at = min(monitor.REPORT_SECONDS, team.timeout)
    check_at = monitor.CHECK_SECONDS
    while not store.check(list(keys.values())):
        seconds = time.monotonic() - start
        time.sleep(min(0.002 + seconds / 10, POLL_SECONDS))
        monitor.check_world(team)
        if previous is not None:
            previous.check()
        if previous is not None and seconds >= check_at:
            check_at = 2 * seconds
            silent = previous.silent_ranks()
            if gone := [rank for rank in missing() if rank in silent]:
                raise RankError(f"Rank {team.rank} cannot go on in {call_site()}: {monitor.describe_gone(gone)}")
        if seconds >= report_at:
            late = name_ranks(missing())
            report = f"Rank {team.rank} has waited {seconds:.0f} s for {late} to join it in {call_site()}."
            if seconds >= team.timeout:
                raise RankError(report)
            log.warning(report)
            report_at = team.timeout
