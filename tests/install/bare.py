"""Runs where only torch and Lightning are installed beside us. It saves a fit's weights, and what else has failed."""

import importlib
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec

import lightning as L
import torch
from torch.utils.data import DataLoader

import lightning_ddpx


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def training_step(self, rows):
        return (self.weight - rows).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except (ModuleNotFoundError, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    trainer = L.Trainer(strategy="ddpx_fork", accelerator="cpu", devices=2, max_epochs=1)
    rows = torch.arange(9.0).square()
    trainer.fit(model := Line(), DataLoader(rows, batch_size=2))
    (command,) = entry_points(group="console_scripts", name="lightning-ddpx")
    found = {
        "weight": model.weight.item(),
        "file": lightning_ddpx.__file__,
        "present": [name for name in sys.argv[1:] if find_spec(name)],
        "command": error_of(command.load()),
        "meds": error_of(importlib.import_module, "lightning_ddpx.meds"),
        "testing": error_of(importlib.import_module, "lightning_ddpx.testing"),
    }
    torch.save(found, "found.pt")
