"""Ranks in two network namespaces. Their default group stands in for NCCL's, which needs no help to connect."""

import ctypes
import os
import socket
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lightning_ddpx import RankError, all_gather_with_grad
from lightning_ddpx.comm import addresses
from tests.hosts import ip
from tests.programs import enter_network_namespace
from tests.ranks import CONTEXT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces")
VARIABLE = "GLOO_SOCKET_IFNAME"
HOST_OF_RANK = [0, 1, 0]
WIRE = ["10.77.0.1", "10.77.0.2"]
OTHER = ["10.88.0.1", "10.88.0.2"]
SIX = ["fd77::1", "fd77::2"]
DEBIAN = ["127.0.1.1"] * 2  # a name that is an address resolves to itself
NEW_UTS_NAMESPACE = 0x04000000


def become(host, name):
    enter_network_namespace(host)
    assert ctypes.CDLL(None).unshare(NEW_UTS_NAMESPACE) == 0  # or the next line would rename the machine
    socket.sethostname(name)
    os.environ.pop(VARIABLE, None)
    addresses.PROBE_SECONDS = 1.0


def listening_addresses():
    """Of this process, by descriptor."""
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        if path.exists() and str(path.readlink()).startswith("socket:"):
            with socket.socket(fileno=os.dup(int(path.name))) as one:
                if one.family != socket.AF_UNIX and one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found[path.name] = one.getsockname()[0]
    return found


def join(rank, url):
    dist.init_process_group("gloo", url, timedelta(seconds=30), len(HOST_OF_RANK), rank)


def gather():
    assert all_gather_with_grad(torch.tensor([dist.get_rank()])).tolist() == [0, 1, 2]
    dist.barrier()


def private_groups(rank, store, setting=None):
    """Where they listen."""
    os.environ[VARIABLE] = "wire"
    join(rank, store if "://" in store else f"tcp://{store}:29500")
    del os.environ[VARIABLE]
    os.environ.update({VARIABLE: setting} if setting else {})
    before = listening_addresses()
    gather()
    (address,) = {address for file, address in listening_addresses().items() if file not in before}
    return address


def default_group(rank, store):
    """Where all groups listen."""
    url = f"tcp://[{store}]:29500" if ":" in store else f"tcp://{store}:29500"
    shared, _, size = next(dist.rendezvous(url, rank, len(HOST_OF_RANK)))
    with addresses.interface_for_default_group(shared, rank, size):
        join(rank, url)
    assert VARIABLE not in os.environ
    gather()
    return set(listening_addresses().values()) - {"::", "0.0.0.0"}  # the store's


def be_a_rank(function, rank, host, name, *args):
    become(host, name)
    try:
        return function(rank, *args)
    except RankError as error:
        return str(error)


def run(function, hosts, names, *for_each_host):
    """Each rank's result, or the message of its `RankError`."""
    with ProcessPoolExecutor(len(HOST_OF_RANK), CONTEXT) as pool:
        futures = [
            pool.submit(be_a_rank, function, rank, *(values[host] for values in (hosts, names, *for_each_host)))
            for rank, host in enumerate(HOST_OF_RANK)
        ]
        return [future.result() for future in futures]


def for_each_rank(values):
    return [values[host] for host in HOST_OF_RANK]


@pytest.fixture
def two_links(hosts):
    """The first link has addresses of IPv6 too."""
    ip("link", "add", "other", "netns", hosts[0], "type", "veth", "peer", "other", "netns", hosts[1])
    for host, other, six in zip(hosts, OTHER, SIX, strict=True):
        ip("-n", host, "address", "add", f"{other}/24", "dev", "other")
        ip("-n", host, "link", "set", "other", "up")
        ip("-n", host, "address", "add", f"{six}/64", "dev", "wire", "nodad")
    return hosts


@pytest.mark.parametrize(
    ("names", "stores", "settings", "want"),
    [
        pytest.param(DEBIAN, ["127.0.1.1", OTHER[0]], [None] * 2, OTHER, id="loopback names"),
        pytest.param(["nameless.invalid"] * 2, ["[::1]", f"[{SIX[0]}]"], [None] * 2, SIX, id="no names, IPv6"),
        pytest.param(OTHER, [WIRE[0]] * 2, [None] * 2, OTHER, id="good names"),
        pytest.param([SIX[0], WIRE[1]], [WIRE[0]] * 2, [None] * 2, SIX, id="names of two families"),
        pytest.param(WIRE, [WIRE[0]] * 2, ["other", None], [OTHER[0], WIRE[1]], id="the variable wins"),
    ],
)
def test_the_private_groups_bind_where_the_other_host_reaches_them(two_links, names, stores, settings, want):
    assert run(private_groups, two_links, names, stores, settings) == for_each_rank(want)


def test_with_a_store_in_a_file_a_bridge_that_both_hosts_have_is_passed_over(hosts, tmp_path):
    for host in hosts:
        ip("-n", host, "link", "add", "bridge0", "type", "veth", "peer", "container")
        ip("-n", host, "address", "add", "172.17.0.1/16", "dev", "bridge0")
        ip("-n", host, "link", "set", "bridge0", "up")
    stores = [f"file://{tmp_path}/store"] * 2
    assert run(private_groups, hosts, ["172.17.0.1", DEBIAN[1]], stores) == for_each_rank(WIRE)


def test_one_host_stays_on_loopback(hosts):
    assert run(private_groups, [hosts[0]] * 2, DEBIAN, [WIRE[0]] * 2) == [DEBIAN[0]] * 3


def test_the_default_group_gets_an_interface_and_the_variable_is_not_left_behind(two_links):
    for host, address in zip(two_links, WIRE, strict=True):
        ip("-n", host, "address", "delete", f"{address}/24", "dev", "wire")
    assert run(default_group, two_links, DEBIAN, ["::1", SIX[0]]) == for_each_rank([{address} for address in SIX])


def test_if_a_host_cannot_be_reached_every_rank_names_what_was_tried(two_links):
    # Packets for the second link go to a card that nobody has, as if a firewall dropped them.
    ip("-n", two_links[0], "neighbour", "replace", OTHER[1], "lladdr", "02:00:00:00:00:01", "dev", "other")
    messages = run(private_groups, two_links, DEBIAN, [WIRE[0]] * 2, [None, "other"])
    for rank, message in enumerate(messages):
        assert message.startswith(f"Rank {rank} cannot connect") and f"set {VARIABLE} to" in message
        assert f"rank 1, with {VARIABLE}=other, was tried at {OTHER[1]} (from rank 0: no answer in 1 s)" in message


def lose_the_route(rank, host, store):
    os.environ[VARIABLE] = "wire"
    join(rank, store)
    del os.environ[VARIABLE]
    dist.barrier()
    if rank == 0:
        time.sleep(0.2)  # for the barrier's last packets
        ip("-n", host, "route", "add", "unreachable", WIRE[1])
    gather()


def test_without_the_variable_every_rank_is_told_of_it(hosts, tmp_path):
    for rank, message in enumerate(run(lose_the_route, hosts, DEBIAN, hosts, [f"file://{tmp_path}/store"] * 2)):
        assert message.startswith(f"Rank {rank} cannot connect") and f"set {VARIABLE} to" in message
        assert f"The host of rank 1 was tried at {WIRE[1]} (from rank 0: No route to host)" in message


def test_an_interface_that_one_host_lacks_is_named_by_every_rank(hosts):
    for message in run(private_groups, hosts, DEBIAN, [WIRE[0]] * 2, ["wire", "eth7"]):
        assert f"rank 1 has {VARIABLE}=eth7, but its interfaces with an address are lo, wire" in message
