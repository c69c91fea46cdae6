"""A user's script whose ranks die, are signalled or save slowly: python -m tests.trainer.mortal FOLDER SETTINGS

`acts` names what a rank does, and where: {"1": {"step": "die"}}.
"""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_ddpx.comm.watchdog import monitor
from tests.package import Callback, DDPXStrategy, OnExceptionCheckpoint
from tests.trainer.jobs import Regression, trainer

torch.set_default_dtype(torch.float64)
monitor.REPORT_SECONDS, monitor.CHECK_SECONDS, monitor.GRACE_SECONDS = 3.0, 1.0, 1.5
SLOW_SECONDS = 6  # more than any grace period here, and than Lightning's own observer would wait


class SlowToWrite:
    def __reduce__(self):
        time.sleep(SLOW_SECONDS)
        return int, ()


class Actor:
    def __init__(self, folder, acts):
        self.folder, self.acts = folder, acts

    def act(self, rank, place):
        self.rank = rank
        for name in self.acts.get(str(rank), {}).get(place, "").split():
            getattr(self, name)()

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def quit(self):
        os._exit(0)

    def leave(self):
        sys.exit(0)

    def explode(self):
        raise ValueError("the kettle is empty")

    def terminate(self):
        os.kill(os.getpid(), signal.SIGTERM)

    def stall(self):
        time.sleep(600)

    def hold_the_gil(self):
        ctypes.PyDLL(None).sleep(SLOW_SECONDS)

    def fork(self):
        """A child that holds the rank's sockets until the test is over."""
        if os.fork() == 0:
            os.setsid()
            os.close(1)
            (self.folder / "child").write_text(str(os.getpid()))
            time.sleep(60)
            os._exit(0)

    def barrier(self):
        dist.barrier()

    def all_reduce_on_gpu(self):
        dist.all_reduce(ones := torch.ones(1, device="cuda"))
        ones.item()

    def save(self):
        torch.save(SlowToWrite(), self.folder / "partial")
        (self.folder / "partial").rename(self.folder / "saved")

    def checkpoint(self):
        self.trainer.save_checkpoint(self.folder / "checkpoint")

    def announce(self):
        (self.folder / f"pid {self.rank}").write_text(str(os.getpid()))


class Strategy(DDPXStrategy):
    def setup_distributed(self):
        self.actor.act(self.node_rank * self.num_processes + self.local_rank, "start")
        super().setup_distributed()

    def make_default_group(self, store):
        self.actor.act(self.global_rank, "arrived")
        super().make_default_group(store)
        self.actor.act(self.global_rank, "grouped")


class Acts(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            trainer.strategy.actor.act(trainer.global_rank, "step")
        time.sleep(0.02)

    def on_exception(self, trainer, module, exception):
        with (trainer.strategy.actor.folder / "exceptions").open("a") as file:
            print(trainer.global_rank, trainer.global_step, type(exception).__name__, file=file)


def main(folder, acts=None, strategy=None, workers=0, devices=2, num_nodes=1, max_epochs=10_000, **options):
    strategy = Strategy(**strategy or {})
    strategy.actor = Actor(folder, acts or {})
    job = trainer(strategy, devices=devices, num_nodes=num_nodes, max_epochs=max_epochs, **options)
    strategy.actor.trainer = job
    job.callbacks += [Acts(), OnExceptionCheckpoint(folder)]
    model, loader = Regression(0), DataLoader([row % 24 for row in range(240)], batch_size=2, num_workers=workers)
    job.fit(model, loader)
    strategy.actor.act(job.global_rank, "between")
    job.strategy.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
