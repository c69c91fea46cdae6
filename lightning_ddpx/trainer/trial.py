"""Takes one training step on one rank and on several, for `lightning_ddpx.testing`.

It runs as a program of its own, so the caller needs no main guard, and may already have used threads or CUDA.
"""

import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_ddpx._torch import AnyDropout
from lightning_ddpx.comm.groups import disconnect
from lightning_ddpx.trainer.packages import is_overridden, package_of

Gradients = dict[str, Tensor | None]


def gradients_of(
    build: Callable, splits: Sequence[Sequence[Any]], dtype: torch.dtype, timeout: float
) -> list[Gradients | str]:
    """For each way of splitting a batch between ranks, the gradients after one step, or the output of a failure.

    A rank whose part is None has no batch. The first failure ends the trials.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(cloudpickle.dumps((build, splits, dtype, timeout)))
        cluster = ("SLURM_", "TORCHELASTIC_", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "RANK", "WORLD_SIZE")
        environment = {key: value for key, value in os.environ.items() if not key.startswith(cluster)}
        environment |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", __name__, name, *(str(len(parts)) for parts in splits)]
        output = subprocess.run(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        paths = [folder / f"gradients {number}" for number in range(len(splits))]
        return [torch.load(path) if path.exists() else output.stdout for path in paths]


class _Plain(LightningModule):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def training_step(self, batch: Any) -> Tensor:
        return self.module(batch)


class _Capture:
    """Keeps each gradient as the first optimizer to use it finds it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.gradients: Gradients = {}

    def on_before_optimizer_step(self, trainer: Trainer, _: LightningModule, optimizer: Optimizer) -> None:
        for name, parameter in self.module.named_parameters():
            if self.gradients.get(name) is None:
                self.gradients[name] = None if parameter.grad is None else parameter.grad.to_dense().clone()


def _without_dropout(module: nn.Module) -> None:
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d"):  # this process exists only for the trial
        setattr(nn.functional, name, lambda input, *_, **__: input)
    for layer in module.modules():
        if isinstance(layer, AnyDropout):
            layer.p = 0.0
        elif isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
            layer.dropout = 0.0


def _step(folder: Path, number: int, rank: int, size: int) -> None:
    build, splits, dtype, timeout = pickle.loads((folder / "job").read_bytes())
    os.environ["LOCAL_RANK"] = str(rank)
    # One process gets a group too, so that the user's own torch.distributed calls run there.
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / f"store {number}"), size), rank=rank, world_size=size
    )
    seed_everything(0, verbose=False)
    if not isinstance(module := build(), nn.Module):
        raise TypeError(f"build must return a module, not a {type(module).__name__}.")
    _without_dropout(module)
    package = package_of(module)
    model: Any = module if isinstance(module, package.LightningModule) else _Plain(module)
    if not is_overridden("configure_optimizers", model):
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters())
    capture = _Capture(module)
    trainer = package.Trainer(
        strategy="ddpx",
        accelerator="cpu",
        devices=size,
        precision="64-true" if dtype == torch.float64 else "32-true",
        sync_batchnorm=True,
        use_distributed_sampler=False,
        max_epochs=1,
        limit_val_batches=0,
        callbacks=package.callbacks.LambdaCallback(on_before_optimizer_step=capture.on_before_optimizer_step),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=folder,
    )
    trainer.strategy.timeout = timeout
    mine = [] if (part := splits[number][rank]) is None else [part]
    trainer.fit(model, DataLoader(mine, batch_size=None, collate_fn=lambda part: part))  # type: ignore[arg-type]
    if rank == 0:
        torch.save(capture.gradients, folder / f"gradients {number}")


def _be_rank(folder: Path, number: int, rank: int, size: int) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    try:
        _step(folder, number, rank, size)
    except BaseException:
        print(f"On rank {rank} of {size}:\n{traceback.format_exc()}", flush=True)
        os._exit(1)
    disconnect()


def _main(folder: Path, sizes: list[int]) -> None:
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for number, size in enumerate(sizes):
        ranks = [context.Process(target=_be_rank, args=(folder, number, rank, size)) for rank in range(size)]
        for process in ranks:
            process.start()
        while living := [process for process in ranks if process.is_alive()]:
            wait([process.sentinel for process in living])
            if any(process.exitcode for process in ranks):
                for process in ranks:
                    process.join(1)  # the rank that has the cause may not be the first to exit
                    process.kill()
        if any(process.exitcode for process in ranks):
            sys.exit(f"Exit codes of the {size} rank(s): {[process.exitcode for process in ranks]}")


if __name__ == "__main__":
    _main(Path(sys.argv[1]), [int(size) for size in sys.argv[2:]])
