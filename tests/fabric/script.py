"""A user's Fabric script, for tests that need real launchers: python -m tests.fabric.script FOLDER SETTINGS"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from lightning_ddpx.comm.watchdog import monitor
from tests import package
from tests.fabric.loops import DDPXStrategy, Network, set_up, train

torch.set_default_dtype(torch.float64)
monitor.GRACE_SECONDS = 1.5


def explode():
    raise ValueError("the kettle is empty")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stall():
    time.sleep(600)


def work(fabric, folder, faults, linger):
    fault = globals().get(faults.get(str(fabric.global_rank)))
    loader = fabric.setup_dataloaders(DataLoader(range(13), batch_size=3))
    weights = train(fabric, *set_up(fabric, Network()), loader, after=fault)
    time.sleep(linger * fabric.global_rank)
    torch.save(weights, folder / f"result {fabric.global_rank}")


def main(folder, strategy="ddpx", faults=None, linger=0, in_function=False):
    strategy = strategy if isinstance(strategy, str) else DDPXStrategy(**strategy)
    fabric = package.fabric.Fabric(strategy=strategy, accelerator="cpu", devices=2)
    if in_function:
        fabric.launch(work, folder, faults or {}, linger)
    else:
        fabric.launch()
        work(fabric, folder, faults or {}, linger)


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
