"""A LightningModule for contrastive training."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_ddpx._torchmetrics import set_update_count
from lightning_ddpx.comm.groups import working_alone
from lightning_ddpx.contrastive import ClipLoss, RetrievalMetrics
from lightning_ddpx.data.rows import count_rows, slice_rows
from lightning_ddpx.sync.batchnorm import has_batch_norm
from lightning_ddpx.trainer.chunks import encode_in_chunks
from lightning_ddpx.trainer.mixin import GatherMixin
from lightning_ddpx.trainer.private import pins
from lightning_ddpx.trainer.private.checking import check_lightning
from lightning_ddpx.trainer.private.compat import is_running_alone, show_now_and_then
from lightning_ddpx.trainer.private.mixups import explain_mixups
from lightning_ddpx.trainer.private.versions import log_with_loaders_in_keys

if TYPE_CHECKING:
    _Module = LightningModule
else:
    _Module = object


class ContrastiveHooks(GatherMixin, _Module):
    """Write `encode`, and this trains on the global batch and scores retrieval over each whole split.

    Args:
        loss: Called as `loss(a, b)`, or `loss(a, b, groups)` if there are groups. `ClipLoss()` by default.
        optimizer: Makes an optimizer from the parameters. By default AdamW, which decays only matrices.
        scheduler: Makes a scheduler from the optimizer. It is stepped with the optimizer, except that
            `ReduceLROnPlateau` follows `val_loss` by the epoch.
        micro_batch_size: Encode at most this many of a rank's rows at once. The gradient stays the whole batch's.
    """

    def __init__(
        self,
        loss: nn.Module | None = None,
        optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        micro_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        check_lightning(self, pins.MODULE)
        explain_mixups()
        if micro_batch_size is not None and (type(micro_batch_size) is not int or micro_batch_size < 1):
            raise ValueError(f"micro_batch_size must be a positive integer or None, not {micro_batch_size!r}.")
        for name, factory, given in (("optimizer", optimizer, "parameters"), ("scheduler", scheduler, "optimizer")):
            if factory is not None and not callable(factory):
                raise TypeError(
                    f"{name} must be a function of the {given}, such as a functools.partial, not {factory!r}."
                )
        self.loss = ClipLoss() if loss is None else loss
        self.micro_batch_size = micro_batch_size
        self._make_optimizer, self._make_scheduler = optimizer, scheduler
        self._retrieval: dict[int, RetrievalMetrics] = {}
        self._warned: set[str] = set()
        self._replay_checked = False

    def encode(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The two views of this rank's rows, each of shape (rows, width). They need not be normalised."""
        raise NotImplementedError(f"{type(self).__name__} must define encode(batch), which returns the two views.")

    def groups(self, batch: Any) -> Tensor | None:
        """An integer for each row. Rows with the same one, on any rank, are not each other's negatives."""
        return None

    def split_batch(self, batch: Any, size: int) -> Sequence[Any]:
        """The batch in order, in chunks of at most `size` rows. Knows tensors, tuples, lists, dicts and dataclasses."""
        rows = count_rows(batch, "Override split_batch(batch, size) to say how to split it.")
        return [slice_rows(batch, slice(start, start + size)) for start in range(0, rows, size)]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self._warn_of_pitfalls()
        loss, a, _, _ = self._loss(batch)
        # Lightning reads a value for the progress bar in every step, which would make the host wait for a GPU.
        self.log("train_loss", loss, prog_bar=loss.is_cpu, batch_size=len(a))
        if not loss.is_cpu:
            show_now_and_then(self.trainer, "train_loss", loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._score("val", batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._score("test", batch, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._views(batch)

    def on_validation_epoch_start(self) -> None:
        self._retrieval.clear()

    def on_test_epoch_start(self) -> None:
        self._retrieval.clear()

    def on_validation_epoch_end(self) -> None:
        self._log_retrieval("val", self.trainer.num_val_batches)

    def on_test_epoch_end(self) -> None:
        self._log_retrieval("test", self.trainer.num_test_batches)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self._make_optimizer is not None:
            optimizer = self._make_optimizer(self.parameters())
        else:  # decay would pull the temperature, biases and norm gains toward zero
            matrices, others = ([one for one in self.parameters() if (one.dim() > 1) is big] for big in (True, False))
            groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
            optimizer = torch.optim.AdamW(groups, lr=1e-3)
        if self._make_scheduler is None:
            return optimizer
        scheduler = self._make_scheduler(optimizer)
        if isinstance(scheduler, ReduceLROnPlateau):
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _views(self, batch: Any) -> tuple[Tensor, Tensor]:
        if self.micro_batch_size is None:
            return self._checked_encode(batch)
        chunks = list(self.split_batch(batch, self.micro_batch_size)) or [batch]
        check = self.training and torch.is_grad_enabled() and not self._replay_checked  # it makes a GPU's host wait
        self._replay_checked |= check
        return encode_in_chunks(self, self._checked_encode, chunks, check)

    def _checked_encode(self, batch: Any) -> tuple[Tensor, Tensor]:
        views = self.encode(batch)
        if not isinstance(views, tuple | list) or len(views) != 2:
            raise TypeError(f"{type(self).__name__}.encode must return two tensors, not a {type(views).__name__}.")
        return views

    def _loss(self, batch: Any) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        (a, b), groups = self._views(batch), self.groups(batch)
        with working_alone(is_running_alone(self)):
            return self.loss(a, b) if groups is None else self.loss(a, b, groups), a, b, groups

    def _score(self, stage: str, batch: Any, loader: int) -> Tensor:
        loss, a, b, groups = self._loss(batch)
        self.log(f"{stage}_loss", loss, prog_bar=True, sync_dist=True, batch_size=len(a))
        self._metric(loader).update(a, b, groups)
        return loss

    def _metric(self, loader: int) -> RetrievalMetrics:
        if loader not in self._retrieval:
            self._retrieval[loader] = RetrievalMetrics(sync_on_compute=not is_running_alone(self)).to(self.device)
            # A rank may get no batch at all, and torchmetrics would warn of a compute without an update.
            set_update_count(self._retrieval[loader], 1)
        return self._retrieval[loader]

    def _log_retrieval(self, stage: str, batches: Any) -> None:
        loaders = batches if isinstance(batches, list) else [batches]
        for loader in range(len(loaders)):
            suffix = f"/dataloader_idx_{loader}" if len(loaders) > 1 else ""
            scores = self._metric(loader).compute()
            if not scores["mrr"].isnan():  # as it is without any rows
                scores = {f"{stage}_{name}{suffix}": score for name, score in scores.items()}
                log_with_loaders_in_keys(self, scores, sync_dist=True, batch_size=1)
        self._retrieval.clear()

    def _warn_of_pitfalls(self) -> None:
        if "accumulation" not in self._warned and self.trainer.accumulate_grad_batches > 1:
            self._warned.add("accumulation")
            rank_zero_warn(
                f"accumulate_grad_batches={self.trainer.accumulate_grad_batches} adds no negatives: each batch is "
                "contrasted only within itself. For a larger contrastive batch in the same memory, raise the batch "
                "size and set ContrastiveModule(micro_batch_size=...)."
            )
        if "batch norm" not in self._warned and self.micro_batch_size is not None:
            self._warned.add("batch norm")
            if has_batch_norm(self):
                rank_zero_warn(
                    f"With micro_batch_size={self.micro_batch_size}, batch norm takes its statistics from each chunk "
                    "and not from the whole batch. LayerNorm and GroupNorm do not depend on the chunks."
                )


class ContrastiveModule(ContrastiveHooks, LightningModule):
    __doc__ = ContrastiveHooks.__doc__
