"""What the benchmarks share: starting ranks, timing in turns, and reading peak memory. Linux only."""

import ctypes
import multiprocessing
import os
import pickle
import platform
import socket
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_ddpx.comm.groups import disconnect

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lightning_ddpx"])


class Host(NamedTuple):
    """A network namespace that stands for a machine."""

    namespace: str
    interface: str
    address: str


def on_ranks(
    size: int, function: Callable[..., Any], *args: Any, backend: str = "gloo", hosts: Sequence[Host] = ()
) -> list[Any]:
    """Each rank's result of `function(*args)`, in fresh processes of one thread. With `hosts`, each has its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ["OMP_NUM_THREADS"] = "1"
    jobs = []
    for rank in range(size):
        ours, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_be_rank, args=(rank, size, port, backend, hosts, function, args, theirs))
        process.start()
        theirs.close()
        jobs.append((process, ours))
    try:
        return [pickle.loads(pipe.recv_bytes()) for _, pipe in jobs]
    finally:
        for process, _ in jobs:
            process.join(10)
            process.kill()


def median_seconds(contenders: Mapping[str, Callable[[], Any]], rounds: int, repeats: int = 1) -> dict[str, float]:
    """Contenders take turns, since a machine's speed wanders. A turn lasts until the slowest rank is done."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, call in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            seconds = torch.tensor((time.perf_counter() - start) / repeats)
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            times[name].append(seconds.item())
    return {name: statistics.median(turns[1:]) for name, turns in times.items()}  # the first round warms up


def added_peak_mib(call: Callable[[], Any]) -> float:
    """How far `call` raises this process's resident memory above what it was before."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status_mib("VmRSS")
    call()
    return status_mib("VmHWM") - before


def status_mib(field: str, file: str = "status") -> float:
    line = next(line for line in Path("/proc/self", file).read_text().splitlines() if line.startswith(f"{field}:"))
    return int(line.split()[1]) / 1024


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    return f"{model}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"


def print_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def _move_to_host(rank: int, hosts: Sequence[Host]) -> None:
    with Path("/run/netns", hosts[rank].namespace).open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {hosts[rank].namespace}")
    os.environ.update(MASTER_ADDR=hosts[0].address, GLOO_SOCKET_IFNAME=hosts[rank].interface)
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= len(hosts):
        os.sched_setaffinity(0, [cores[rank]])


def _be_rank(
    rank: int,
    size: int,
    port: int,
    backend: str,
    hosts: Sequence[Host],
    function: Callable,
    args: Sequence,
    pipe: Connection,
) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    if hosts:
        _move_to_host(rank, hosts)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, rank=rank, world_size=size)
    try:
        result = function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    dist.barrier()
    disconnect()
    pipe.send_bytes(pickle.dumps(result))
