"""Real ranks that many tests share, since starting them costs seconds."""

import contextlib
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import socket
import traceback
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from tests import simulator

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.package", "torch._dynamo", "pytest", "hypothesis", "hydra", "matplotlib.figure"])
_SIMULATING_SERVER = multiprocessing.forkserver.ForkServer()  # a second one, since the simulator must precede torch
_SIMULATING_SERVER.set_forkserver_preload(["tests.simulator.boot", "lightning_ddpx", "pytest", "hypothesis"])
TIMEOUT_SECONDS = int(os.environ.get("DDPX_TEST_TIMEOUT", 60))


def free_port():
    """A port in TIME_WAIT. For a minute the system gives it to no other test, yet a server that names it can bind."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def start_process(target, args, simulated=False):
    process = CONTEXT.Process(target=target, args=args)
    with contextlib.ExitStack() as undo:
        if simulated:
            simulator.build()  # here, where an error of the compiler is seen
            connect = _SIMULATING_SERVER.connect_to_new_process
            undo.enter_context(mock.patch("multiprocessing.forkserver.connect_to_new_process", connect))
        process.start()
    return process


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Ranks:
    """`run(function, *args)` calls it on every rank, with float64 as the default, and returns the results."""

    def __init__(self, size, backend="gloo", simulated=False):
        self.size, self.backend, self.simulated = size, backend, simulated
        self.workers = []

    def run(self, function, *args, **kwargs):
        outcomes = self._call(function, args, kwargs)
        if failures := [f"rank {rank}: {text}" for rank, (failed, _, text) in enumerate(outcomes) if failed]:
            self.stop()
            raise AssertionError("\n".join(failures))
        return [value for _, value, _ in outcomes]

    def errors(self, function, *args, **kwargs):
        """Each rank's error message. Every rank must raise."""
        outcomes = self._call(function, args, kwargs)
        self.stop()
        assert all(failed for failed, _, _ in outcomes), outcomes
        return [message for _, message, _ in outcomes]

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []

    def _call(self, function, args, kwargs):
        if not self.workers:
            port = free_port()
            for rank in range(self.size):
                ours, theirs = CONTEXT.Pipe()
                process = start_process(_serve, (rank, self.size, port, self.backend, theirs), self.simulated)
                theirs.close()
                self.workers.append((process, ours))
        try:
            for _, pipe in self.workers:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            outcomes = []
            for _, pipe in self.workers:
                patience = 5 if any(failed for failed, _, _ in outcomes) else 2 * TIMEOUT_SECONDS
                outcomes.append(pickle.loads(pipe.recv_bytes()) if pipe.poll(patience) else (True, "hangs", "hangs"))
            return outcomes
        except BaseException:
            self.stop()
            raise


def as_another_host(rank):
    """NCCL refuses two ranks of one host on one GPU. With these variables it takes them, and sends over sockets."""
    return {"NCCL_HOSTID": f"host of rank {rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}


def _share_gpus(rank):
    from tests.package import L

    os.environ.update(as_another_host(rank))
    L.accelerators.CUDAAccelerator.parse_devices = staticmethod(
        lambda count: [one % torch.cuda.device_count() for one in range(count)]
    )


def _serve(rank, size, port, backend, pipe):
    gc.freeze()  # or the collector would copy every page that is shared with the server
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    torch.set_num_threads(1)
    if 0 < torch.cuda.device_count() < size:
        _share_gpus(rank)
    if backend == "nccl":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=timedelta(seconds=TIMEOUT_SECONDS))
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            os._exit(0)
        torch.set_default_dtype(torch.float64)
        torch.autograd.set_multithreading_enabled(True)
        try:
            outcome = pickle.dumps((False, function(*args, **kwargs), ""))
        except BaseException as error:
            outcome = pickle.dumps((True, f"{type(error).__name__}: {error}", traceback.format_exc()))
        pipe.send_bytes(outcome)
