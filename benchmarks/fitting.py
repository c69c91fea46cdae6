"""Times steps inside `Trainer.fit`, and measures its peak memory."""

import gc
import logging
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from harness import status_mib
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddpx.sync.heap import keep_freed_memory

WARM_UP_STEPS = 3


@dataclass
class Contender:
    network: Callable[[], nn.Module]
    batch: Callable[[], torch.Tensor]
    optimizers: Callable[[nn.Module], Any]
    strategy: Callable[[], Any] | None  # None: each process trains alone
    keeps_heap: bool = False  # whether it gets the malloc setting that ddpx makes for itself
    module: "type[Model] | None" = None  # for a step of another kind


class Model(L.LightningModule):
    def __init__(self, contender: Contender) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.network, self.contender, self.starts = contender.network(), contender, []

    def on_train_batch_start(self, *_: Any) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.starts.append(time.perf_counter())

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.network(batch) - 1).square().mean()

    def configure_optimizers(self) -> Any:
        return self.contender.optimizers(self.network)


def fused_adamw(network: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(network.parameters(), fused=True)


def fit(contender: Contender, steps: int) -> tuple[float, Model]:
    """The median step of the slowest rank, in seconds."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gc.collect()
    model, on_gpu = (contender.module or Model)(contender), dist.get_backend() == "nccl"
    alone = [dist.get_rank()] if on_gpu else 1
    torch.manual_seed(1 + dist.get_rank())
    loader = DataLoader([contender.batch() for _ in range(WARM_UP_STEPS + steps + 1)], batch_size=None)
    trainer = L.Trainer(
        strategy=contender.strategy() if contender.strategy else "auto",
        accelerator="cuda" if on_gpu else "cpu",
        devices=dist.get_world_size() if contender.strategy else alone,
        use_distributed_sampler=False,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    dist.barrier()
    stop_keeping = keep_freed_memory(2 * sum(one.nbytes for one in model.parameters()) if contender.keeps_heap else 0)
    trainer.fit(model, loader)
    stop_keeping()
    medians: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(medians, statistics.median(b - a for a, b in pairwise(model.starts[WARM_UP_STEPS:])))
    return max(medians), model


def race(contenders: Mapping[str, Contender], steps: int, rounds: int) -> dict[str, float]:
    """Each contender's median over rounds in which they take turns."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(fit(contender, steps)[0])
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def check_weights(contenders: Mapping[str, Contender]) -> None:
    """All but the floor must reach the same weights, to a thousandth of how far those move."""
    start = reference = None
    for name, contender in contenders.items():
        if contender.strategy:
            start = _weights(Model(contender)) if start is None else start
            weights = _weights(fit(replace(contender, optimizers=partial(_linear, contender.optimizers)), 2)[1])
            reference = weights if reference is None else reference
            assert (weights - reference).norm() < 1e-3 * (reference - start).norm(), f"{name} reaches other weights"


def _linear(optimizers: Callable, network: nn.Module) -> torch.optim.Optimizer:
    """With a large epsilon Adam's step follows the gradient's scale, which it otherwise hides."""
    optimizer = optimizers(network)
    for part in (optimizer, getattr(optimizer, "dense", optimizer)):
        for group in part.param_groups:
            group.update(lr=0.1, eps=1.0, weight_decay=0.0)
    return optimizer


def _weights(model: Model) -> torch.Tensor:
    return torch.cat([value.flatten() for value in model.state_dict().values()])


def peak_mib(contender: Contender) -> tuple[float, float]:
    """What a fit adds to a fresh process at its peak, with shared pages counted once, and the optimizer's part."""
    start, peak, done = status_mib("RssAnon"), [0.0], threading.Event()

    def watch() -> None:
        mapped = shared = 0.0
        while not done.wait(0.001):
            if mapped != (mapped := status_mib("RssShmem")) or time.monotonic() % 0.1 < 0.002:  # Pss is slow to read
                shared = status_mib("Pss_Shmem", "smaps_rollup")
            peak[0] = max(peak[0], status_mib("RssAnon") - start + shared)

    threading.Thread(target=watch, daemon=True).start()
    _, model = fit(contender, 2)
    done.set()
    optimizer = model.trainer.optimizers[0]
    state = getattr(optimizer, "optim", optimizer).state.values()
    state_mib = sum(one.nbytes for entry in state for one in entry.values() if torch.is_tensor(one)) / 2**20
    return torch.cuda.max_memory_allocated() / 2**20 if dist.get_backend() == "nccl" else peak[0], state_mib
