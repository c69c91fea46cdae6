"""The ranks agree, through their store, on addresses at which gloo on each host can be reached by the others.

Left alone, gloo binds to the host name's address, which is often loopback. Then some ranks fail, and the rest wait
for the timeout.
"""

import contextlib
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_ddpx.comm import network
from lightning_ddpx.comm.reports import RankError

T = TypeVar("T")

VARIABLE = "GLOO_SOCKET_IFNAME"
_ADVICE = (
    f"On each host, set {VARIABLE} to the interface that reaches the other hosts (`ip address` lists them), "
    "and see that no firewall blocks TCP between the hosts."
)
PROBE_SECONDS = 10.0
_PROBED_HOSTS = 16  # by each host, so that a large job does not overflow a listener's backlog
_PROBED_ADDRESSES = 8  # of each host
_PARTING_SECONDS = 5.0


@dataclass(frozen=True)
class _Card:
    """What a rank knows before it has heard from the others."""

    host: str
    setting: str  # of the variable
    addresses: list[str]  # the best first. With a setting, that of its first interface
    problem: str | None = None


class Meeting:
    """Some ranks and a fresh part of their store. `wait(keys)` returns once each rank's key is in the store."""

    def __init__(self, store: dist.Store, rank: int, size: int, wait: Callable[[dict[int, str]], None]) -> None:
        self.store, self.rank, self.size = store, rank, size
        self._wait = wait

    def share(self, topic: str, mine: T, speakers: Sequence[int]) -> dict[int, T]:
        keys = {rank: f"{topic}/{rank}" for rank in speakers}
        if self.rank in keys:
            self.store.set(keys[self.rank], pickle.dumps(mine))  # type: ignore[arg-type]
        self._wait(keys)
        return dict(zip(keys, map(pickle.loads, self.store.multi_get(list(keys.values()))), strict=True))

    def error(self, problem: str) -> RankError:
        """For what all ranks find together. The store may go with the first that exits, so each waits for the rest."""
        deadline = time.monotonic() + _PARTING_SECONDS
        with contextlib.suppress(dist.DistError):
            self.store.add("informed", 1)
            while self.store.add("informed", 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.02)
        return RankError(f"Rank {self.rank} cannot connect to the others over gloo: {problem}\n{_ADVICE}")


def choose_address(meeting: Meeting, by_interface: bool = False) -> str | None:
    """All ranks call it together. None leaves the choice to torch: on one host, or if the variable is set.

    With `by_interface`, it is the host name's address or the first of an interface, as the variable could choose.
    """
    if sys.platform != "linux":
        return None
    cards = meeting.share("card", _my_card(meeting.store), range(meeting.size))
    for rank, card in cards.items():
        if card.problem:
            raise meeting.error(f"rank {rank} {card.problem}")
    first_ranks = {card.host: rank for rank, card in reversed(cards.items())}
    if len(first_ranks) == 1:
        return None

    # A host's first rank speaks for it.
    hosts = {rank: cards[rank] for rank in sorted(first_ranks.values())}
    candidates = _candidates(meeting.rank, hosts, by_interface) if meeting.rank in hosts else []
    outcomes: dict[int, dict[str, str | None]] = {rank: {} for rank in hosts}
    # In two turns, so that no job whose first choices work waits for a spare address that does not answer.
    for turn, some in enumerate([candidates[:1], candidates[1:]]):
        for rank, its in _probe(meeting, turn, list(hosts), some).items():
            outcomes[rank] |= its
        if chosen := _first_that_work(outcomes):
            mine = cards[meeting.rank]
            return None if mine.setting else chosen[first_ranks[mine.host]]
    raise meeting.error(_describe(outcomes, hosts))


@contextlib.contextmanager
def interface_for_default_group(store: dist.Store, rank: int, size: int) -> Iterator[None]:
    """Around `init_process_group("gloo")`, which can be told of an address only through the variable."""
    part = dist.PrefixStore("addresses", store)
    meeting = Meeting(part, rank, size, lambda keys: part.wait(list(keys.values())))
    address = choose_address(meeting, by_interface=True)
    if address is None or address == network.host_name_address():
        yield
        return
    before = os.environ.get(VARIABLE)  # None or empty
    os.environ[VARIABLE] = next(name for name, its in network.interfaces().items() if address in its)
    try:
        yield
    finally:
        del os.environ[VARIABLE]
        if before is not None:
            os.environ[VARIABLE] = before


def own_address(chosen: str | None, is_one_host: bool) -> str:
    """For a socket of our own, where `choose_address` may have left the choice to torch."""
    if chosen is not None or is_one_host:
        return chosen or "127.0.0.1"
    interface = os.environ.get(VARIABLE, "").split(",")[0]
    known = network.interfaces() if sys.platform == "linux" else {}
    return known[interface][0] if interface in known else network.host_name_address() or "127.0.0.1"


def _my_card(store: Any) -> _Card:
    host, setting = network.host_identity(), os.environ.get(VARIABLE, "")
    if not setting:
        named = network.host_name_address()
        routes = network.routes_to(network.resolve(name)) if (name := _host_of(store)) else []
        return _Card(host, setting, [one for one in (named, *routes) if one and network.is_external(one)])
    names, known = setting.rstrip(",").split(","), network.interfaces()
    if known and not known.keys() >= set(names):
        problem = f"has {VARIABLE}={setting}, but its interfaces with an address are {', '.join(known)}."
        return _Card(host, setting, [], problem)
    return _Card(host, setting, known.get(names[0], [])[:1])


def _host_of(store: Any) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _candidates(rank: int, hosts: Mapping[int, _Card], by_interface: bool) -> list[str]:
    mine = hosts[rank]
    if mine.setting:
        return mine.addresses
    # The store's own host may reach it over loopback, so it looks at its routes to the others.
    theirs = [address for other, card in hosts.items() if other != rank for address in card.addresses]
    found = mine.addresses + network.routes_to(filter(network.is_external, theirs))
    interfaces = network.interfaces().values()
    if by_interface:
        named, firsts = network.host_name_address(), {one: its[0] for its in interfaces for one in its}
        found = [one if one == named else firsts[one] for one in found if one == named or one in firsts]
    found += [its[0] for its in interfaces]  # a store in a file gives no route to go by
    return list(dict.fromkeys(filter(network.is_external, found)))[:_PROBED_ADDRESSES]


def _probe(meeting: Meeting, turn: int, hosts: list[int], candidates: list[str]) -> dict[int, dict[str, str | None]]:
    """For each host's candidates, why another host cannot reach it there, or None if they can."""
    with contextlib.ExitStack() as listeners:
        endpoints = []
        for address in candidates:
            with contextlib.suppress(OSError):
                endpoints.append((address, listeners.enter_context(network.listen(address)).getsockname()[1]))
        offers = meeting.share(f"offer {turn}", endpoints, hosts)
        failures = meeting.share(f"failures {turn}", _try_offers(meeting.rank, offers), hosts)
    reasons = {
        endpoint: f"from rank {rank}: {reason}"
        for rank in reversed(hosts)
        for endpoint, reason in failures[rank].items()
    }
    return {rank: {endpoint[0]: reasons.get(endpoint) for endpoint in offer} for rank, offer in offers.items()}


def _try_offers(rank: int, offers: Mapping[int, list[network.Endpoint]]) -> dict[network.Endpoint, str]:
    if rank not in offers:
        return {}
    others = sorted(offers.keys() - {rank}, key=lambda other: (other < rank, other))[:_PROBED_HOSTS]
    endpoints = [endpoint for other in others for endpoint in offers[other]]
    # Loopback, or a bridge such as docker's, would lead back to this host.
    own = {address for its in network.interfaces().values() for address in its}
    alike = {endpoint: "that is its own address too" for endpoint in endpoints if endpoint[0] in own}
    return alike | network.try_to_reach([one for one in endpoints if one not in alike], PROBE_SECONDS)


def _first_that_work(outcomes: Mapping[int, Mapping[str, str | None]]) -> dict[int, str] | None:
    """An address for each host. gloo cannot mix IPv4 and IPv6."""
    working = {rank: [one for one, reason in its.items() if reason is None] for rank, its in outcomes.items()}
    for family in map(network.family_of, working[0]):
        alike = {rank: [one for one in its if network.family_of(one) == family] for rank, its in working.items()}
        if all(alike.values()):
            return {rank: its[0] for rank, its in alike.items()}
    return None


def _describe(outcomes: Mapping[int, Mapping[str, str | None]], hosts: Mapping[int, _Card]) -> str:
    unreachable = [rank for rank, its in outcomes.items() if None not in its.values()]
    lines = ["not every host can be reached." if unreachable else "some hosts have only IPv4, and some only IPv6."]
    for rank in (unreachable or list(outcomes))[:8]:
        tried = ", ".join(f"{address} ({reason or 'reached'})" for address, reason in outcomes[rank].items())
        setting = f", with {VARIABLE}={hosts[rank].setting}," if hosts[rank].setting else ""
        lines.append(f"  The host of rank {rank}{setting} " + (f"was tried at {tried}" if tried else "has no address"))
    return "\n".join(lines)
