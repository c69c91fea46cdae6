"""A LightningModule for contrastive training."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_ddpx._torchmetrics import set_update_count
from lightning_ddpx.comm.groups import find_team, working_alone
from lightning_ddpx.contrastive import ClipLoss, RetrievalMetrics
from lightning_ddpx.contrastive.arguments import Arguments, find_problem
from lightning_ddpx.data.rows import count_rows, slice_rows
from lightning_ddpx.run.collectives import decide
from lightning_ddpx.trainer import hyperparameters
from lightning_ddpx.trainer.chunks import encode_in_chunks
from lightning_ddpx.trainer.default_loss import default_loss, has_older_helper
from lightning_ddpx.trainer.mixin import GatherMixin
from lightning_ddpx.trainer.pitfalls import Pitfalls
from lightning_ddpx.trainer.private import pins
from lightning_ddpx.trainer.private.checking import check_lightning
from lightning_ddpx.trainer.private.compat import is_running_alone, running_trainer_of, show_now_and_then
from lightning_ddpx.trainer.private.loading import UnpackingHyperparameters
from lightning_ddpx.trainer.private.mixups import explain_mixups
from lightning_ddpx.trainer.private.versions import log_with_loaders_in_keys
from lightning_ddpx.trainer.views import in_order, rows_of

if TYPE_CHECKING:
    _Module = LightningModule
else:
    _Module = object


class ContrastiveHooks(GatherMixin, UnpackingHyperparameters, _Module):
    """Write `encode`, and this trains on the global batch and scores retrieval over each whole split.

    Args:
        loss: What `compute_loss` calls. `ClipLoss()` by default.
        optimizer: Makes an optimizer from the parameters. By default AdamW, which decays only matrices, with a learning
            rate of 1e-3. That ruins a pre-trained encoder, which needs about 2e-5.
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
        loss, optimizer, scheduler = hyperparameters.opened(
            type(self), loss=loss, optimizer=optimizer, scheduler=scheduler
        )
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
        self._replay_checked = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "on_save_checkpoint" in vars(cls):  # Lightning's is empty, so few overrides call it
            cls.on_save_checkpoint = hyperparameters.packing_after(cls.on_save_checkpoint)  # type: ignore[method-assign]

    def encode(self, batch: Any) -> Any:
        """The views of this rank's rows, as a tuple or a dict. They need not be normalised.

        By default these are two of shape (rows, width), and perhaps any number of negatives as a third.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode(batch), which returns the views.")

    def compute_loss(self, views: Any, batch: Any) -> Tensor:
        """The loss, from what `encode` gives for this rank's whole batch. Override it for other views or losses.

        By default it is `self.loss(a, b)`, with `groups` if there are any, and a third view as `negatives`.
        `SupConLoss` is given all the views, with the groups as their labels.
        """
        with working_alone(is_running_alone(self)):
            return default_loss(self.loss, views, self.groups(batch), type(self).__name__)

    def encode_batch(self, batch: Any) -> Any:
        """`encode`, in micro-batches if they are set. It is for a step of your own to call, and not to override."""
        return self._views(batch)

    def groups(self, batch: Any) -> Tensor | None:
        """An integer for each row. Rows with the same one, on any rank, are not each other's negatives."""
        return None

    def split_batch(self, batch: Any, size: int) -> Sequence[Any]:
        """The batch in order, in chunks of at most `size` rows. Knows tensors, tuples, lists, dicts and dataclasses."""
        rows = count_rows(batch, "Override split_batch(batch, size) to say how to split it.")
        return [slice_rows(batch, slice(start, start + size)) for start in range(0, rows, size)]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        views = self._views(batch)
        loss = self._loss(views, batch)
        # Lightning reads a value for the progress bar in every step, which would make the host wait for a GPU.
        self.log("train_loss", loss, prog_bar=loss.is_cpu, batch_size=rows_of(views, batch))
        if not loss.is_cpu:
            show_now_and_then(self.trainer, "train_loss", loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._score("val", batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._score("test", batch, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._views(batch)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        if not self._pitfalls.is_over:
            self._pitfalls.before_step()
        return super().on_train_batch_start(batch, batch_idx)

    def on_before_backward(self, loss: Tensor) -> None:
        if not self._pitfalls.is_over:
            self._pitfalls.before_backward(self)
        super().on_before_backward(loss)

    def on_validation_epoch_start(self) -> None:
        self._forget_retrieval()

    def on_test_epoch_start(self) -> None:
        self._forget_retrieval()

    def on_validation_epoch_end(self) -> None:
        self._log_retrieval("val", self.trainer.num_val_batches)

    def on_test_epoch_end(self) -> None:
        self._log_retrieval("test", self.trainer.num_test_batches)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        hyperparameters.pack(checkpoint, self)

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

    # These are made at their first use, since a module from an earlier release's pickle lacks them.

    @cached_property
    def _pitfalls(self) -> Pitfalls:
        return Pitfalls()

    @cached_property
    def _unpaired(self) -> set[int]:
        """The loaders for which the first two views were not pairs of rows."""
        return set()

    def _views(self, batch: Any) -> Any:
        """Our steps do not go through `encode_batch`, which an older subclass may have as a helper of its own."""
        if self.micro_batch_size is None:
            views = self.encode(batch)
        else:
            chunks = list(self.split_batch(batch, self.micro_batch_size)) or [batch]
            check = self.training and torch.is_grad_enabled() and not self._replay_checked  # it makes a GPU's host wait
            self._replay_checked |= check
            with working_alone(is_running_alone(self)):
                views = encode_in_chunks(self, chunks, check)
        if not self._pitfalls.is_over and running_trainer_of(self) and self.trainer.training:
            self._pitfalls.after_encoding(batch, views)
        return views

    def _loss(self, views: Any, batch: Any) -> Tensor:
        if has_older_helper(type(self), ContrastiveHooks):
            rank_zero_warn(
                f"{type(self).__name__}.compute_loss is taken for a helper of its own, so the inherited steps do not "
                "call it. If they should, name its parameters (views, batch). Otherwise rename it."
            )
            return ContrastiveHooks.compute_loss(self, views, batch)
        with working_alone(is_running_alone(self)):
            return self.compute_loss(views, batch)

    def _score(self, stage: str, batch: Any, loader: int) -> Tensor:
        views = self._views(batch)
        loss = self._loss(views, batch)
        self.log(f"{stage}_loss", loss, prog_bar=True, sync_dist=True, batch_size=rows_of(views, batch))
        a, b, *_ = in_order(views) + [None] * 2
        if find_problem(Arguments(a, b)):
            self._unpaired.add(loader)
        else:
            self._metric(loader).update(a, b, self.groups(batch))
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
            with working_alone(is_running_alone(self)):  # views of other lengths can still be as long in some batches
                if decide(find_team(), loader in self._unpaired, unanimous=False):
                    continue
            suffix = f"/dataloader_idx_{loader}" if len(loaders) > 1 else ""
            scores = self._metric(loader).compute()
            if not scores["mrr"].isnan():  # as it is without any rows
                scores = {f"{stage}_{name}{suffix}": score for name, score in scores.items()}
                log_with_loaders_in_keys(self, scores, sync_dist=True, batch_size=1)
        self._forget_retrieval()

    def _forget_retrieval(self) -> None:
        self._retrieval.clear()
        self._unpaired.clear()


class ContrastiveModule(ContrastiveHooks, LightningModule):
    __doc__ = ContrastiveHooks.__doc__
