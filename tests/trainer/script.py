"""A user's script, for tests that need real launchers: python -m tests.trainer.script FOLDER SETTINGS"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_ddpx import DistEmbedding, predict_in_order
from lightning_ddpx.comm.watchdog import monitor
from tests.package import DDPXStrategy, OnExceptionCheckpoint
from tests.trainer.jobs import Regression, trainer

torch.set_default_dtype(torch.float64)
monitor.REPORT_SECONDS, monitor.CHECK_SECONDS, monitor.GRACE_SECONDS = 3.0, 1.0, 3.0


class Job(Regression):
    def __init__(self, folder, faults, pause):
        super().__init__(seed=0)
        self.folder, self.faults, self.pause = folder, faults, pause

    def training_step(self, rows, index):
        if self.global_step == 1:
            (self.folder / f"pid {self.global_rank}").write_text(str(os.getpid()))
            if fault := self.faults.get(str(self.global_rank)):
                getattr(self, fault)()
        time.sleep(self.pause)
        return super().training_step(rows, index)

    def explode(self):
        raise ValueError("the kettle is empty")

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def freeze(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def stall(self):
        time.sleep(600)

    def dawdle(self):
        time.sleep(7)

    def explode_in_backward(self):
        self.head.weight.register_hook(lambda _: self.explode())

    def block_in_backward(self):
        self.body[0].weight.register_hook(lambda _: torch.cuda.synchronize())

    def lone_barrier(self):
        dist.barrier()

    def lone_stop(self):
        self.trainer.should_stop = True

    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 0 and self.trainer.interrupted:
            time.sleep(6)  # longer than Lightning lets rank 0 outlive another rank


class TableJob(Job):
    def __init__(self, *args):
        super().__init__(*args)
        self.table = DistEmbedding(shape=(7, 1))

    def setup(self, stage):
        (self.folder / f"rows {self.global_rank}").write_text(str(len(self.table.weight)))

    def forward(self, rows):
        return super().forward(rows) + self.table(rows % 7).squeeze(1)


def main(
    folder,
    faults=None,
    pause=0,
    strategy=None,
    save=False,
    predict=False,
    table=False,
    devices=2,
    num_nodes=1,
    max_epochs=2,
    accelerator="cpu",
):
    strategy = strategy if isinstance(strategy, str) else DDPXStrategy(**strategy or {})
    job = trainer(strategy, accelerator=accelerator, devices=devices, num_nodes=num_nodes, max_epochs=max_epochs)
    job.callbacks += [OnExceptionCheckpoint(folder)] if save else []
    model = (TableJob if table else Job)(folder, faults or {}, pause)
    job.fit(model, DataLoader(range(24), batch_size=12 // (devices * num_nodes)))
    predictions = predict_in_order(job, model, DataLoader(range(5))) if predict else None
    torch.save((model.state_dict(), predictions), folder / f"result {job.global_rank}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
