import ctypes
import os
import resource
import socket
import struct
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightning_ddpx import all_gather_with_grad
from lightning_ddpx.comm.groups import connect, disconnect
from lightning_ddpx.comm.transports.base import LentBuffer
from lightning_ddpx.comm.transports.mesh import Door, knock
from tests.oracles import randn
from tests.ranks import Ranks, rank

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
CPU = torch.device("cpu")
SIZES = [1, 15, 16, 17, 65_536, 200_003, 700_001]


def average_buffers(dtype, background, lent=False):
    transport = connect(backend="shm").transport(CPU)
    buffers = [(LentBuffer if lent else transport.buffer)(size, dtype, CPU) for size in SIZES]
    for turn in range(3):
        for buffer in buffers:
            if lent:
                buffer.tensor = torch.empty(buffer.numel, dtype=dtype)
            elif turn == rank() + 1:
                buffer.renew()
            buffer.tensor.copy_(randn(buffer.numel, seed=rank() + turn) * 1e4)
        transport.start_average(buffers, background)()
    return [buffer.tensor.clone() for buffer in buffers]


@pytest.mark.rotate
@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize(
    ("dtype", "background"),
    [(torch.float64, False), (torch.float32, True), (torch.float16, True), (torch.bfloat16, False)],
)
@pytest.mark.parametrize("lent", [False, True])
def test_the_average_is_right_and_the_same_bits_everywhere(ranks, size, dtype, background, lent):
    first, *others = ranks(size).run(average_buffers, dtype, background, lent)
    for position, numel in enumerate(SIZES):
        terms = torch.stack([(randn(numel, seed=number + 2) * 1e4).to(dtype).double() for number in range(size)])
        torch.testing.assert_close(first[position].double(), terms.mean(0), rtol=0, atol=4e4 * torch.finfo(dtype).eps)
        assert all(torch.equal(other[position], first[position]) for other in others)


def average_with_few_descriptors(spare):
    """As a user who may put only `spare` more descriptors in flight."""
    limit = 128
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    os.setuid(60_000 + os.getppid() % 5000)  # root is exempt, and a user of its own has no others in flight
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as any ordinary process is. It opens /proc/self/fd
    sender, receiver = socket.socketpair()
    with sender, receiver:
        if rank() == 0:
            socket.send_fds(sender, [b"."], [0] * (limit - spare))
        transport = connect(backend="shm").transport(CPU)
        buffers = [transport.buffer(3, torch.float32, CPU), LentBuffer(3, torch.float32, CPU)]
        for _ in range(2):
            buffers[0].renew()
            buffers[0].tensor.fill_(rank())
            buffers[1].tensor = torch.full([3], 2.0 * rank(), dtype=torch.float32)
            transport.start_average(buffers, background=False)()
        time.sleep(0.05 * (rank() == 1))  # the others must not run ahead
        windows = transport.share_memory(1)
        windows[rank()].fill_(rank())
        transport.reduce(torch.ones(1), "sum")
        return [buffer.tensor.tolist() for buffer in buffers], torch.cat(windows).tolist()


@pytest.mark.skipif(sys.platform == "linux" and os.geteuid() != 0, reason="becomes another user, which needs root")
def test_no_more_descriptors_are_in_flight_than_ranks():
    job = Ranks(5)
    results = job.run(average_with_few_descriptors, spare=5)
    job.stop()
    assert results == [([[2.0] * 3, [4.0] * 3], [0, 1, 2, 3, 4])] * 5


def connect_with_a_refusal(target, backend):
    disconnect()
    try:
        with mock.patch(target, side_effect=PermissionError("not here")) if rank() == 1 else mock.patch("os.nice"):
            team = connect(backend=backend)
        return team.transport(CPU).name, team.why_no_shm, all_gather_with_grad(torch.tensor([rank()])).tolist()
    finally:
        disconnect()


@pytest.mark.parametrize(
    "target",
    [
        "os.memfd_create",
        "lightning_ddpx.comm.transports.shm.Door",
        "lightning_ddpx.comm.transports.shm.knock",
        "socket.send_fds",
    ],
)
def test_if_one_rank_cannot_attach_all_fall_back_together(ranks, target):
    for name, why, rows in ranks(3).run(connect_with_a_refusal, target, "auto"):
        assert (name, rows) == ("gloo", [0, 1, 2])
        assert "rank 1 could not" in why and "not here" in why


def test_asking_for_shm_where_it_cannot_be_had_raises(ranks):
    for message in ranks(2).errors(connect_with_a_refusal, "os.memfd_create", "shm"):
        assert "backend='shm'" in message and "rank 1 could not create shared memory" in message


def test_the_door_admits_only_those_who_know_the_secret():
    door = Door(backlog=4)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
        silent.connect(door.address)
        with knock(door.address, bytes(16), 1, 0) as stranger, knock(door.address, door.secret, 2, 0) as member:
            admitted = door.admit()
            assert list(admitted) == [(2, 0)]
            assert stranger.recv(1) == silent.recv(1) == b""
            with admitted[2, 0] as inside:
                inside.send(struct.pack("i", 7))
                assert member.recv(4) == struct.pack("i", 7)
    with pytest.raises(ConnectionRefusedError):
        knock(door.address, door.secret, 3, 0)


def what_is_open():
    average_buffers(torch.float32, background=False)
    files = [str(path.readlink()) for path in Path("/proc/self/fd").iterdir() if path.exists()]
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if "lightning_ddpx" in line]
    sockets = {line.split()[6]: line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]}
    mine = [sockets[file[8:-1]] for file in files if file.startswith("socket:") and file[8:-1] in sockets]
    listening = [row for row in mine if int(row[3], 16)]
    return [file for file in files if "memfd" in file], mappings, listening, {row[7] for row in mine if len(row) > 7}


def test_nothing_can_be_attached_to_and_nothing_is_left_after_a_kill():
    before, job = set(Path("/dev/shm").iterdir()), Ranks(2)
    results = job.run(what_is_open)
    job.stop()
    names = {name for *_, names in results for name in names if "lightning_ddpx" in name}
    for files, mappings, listening, _ in results:
        assert not files and not listening
        assert mappings and all("/memfd:" in line and "(deleted)" in line for line in mappings)
    assert names and not any(name in Path("/proc/net/unix").read_text() for name in names)
    # Tests that run beside this one have files there for a while. One left by the killed ranks would stay.
    new, deadline = set(Path("/dev/shm").iterdir()) - before, time.monotonic() + 240
    while any(path.exists() for path in new):
        assert time.monotonic() < deadline, new
        time.sleep(0.1)
