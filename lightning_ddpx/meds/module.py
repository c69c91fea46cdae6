"""The Lightning module that pre-trains an event encoder."""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ddpx.meds.checkpoint import check_vocabulary, describe_run, saved_vocabulary
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.datamodule import MEDSDataModule
from lightning_ddpx.meds.vocabulary import Vocabulary, describe_difference
from lightning_ddpx.trainer.module import ContrastiveModule


class MEDSContrastiveModule(ContrastiveModule):
    """Train `encoder` so that a subject's two views match, through a projection head that both views share.

    Args:
        encoder: Maps an `EventBatch` to [subjects, encoder.width]. Its output is the embedding to use afterwards.
        vocabulary: The data module's. It is saved in checkpoints, and one saved with another is refused.
        optimizer: As for `ContrastiveModule`. The loss's own parameters get no weight decay.
        scheduler: As for `ContrastiveModule`. If it has a `total_steps` parameter that is not yet given, as
            `warmup_cosine` and `OneCycleLR` do, it is passed the run's number of optimizer steps.
        config: Settings to record in checkpoints, in JSON's types.
    """

    def __init__(
        self,
        encoder: nn.Module,
        vocabulary: Vocabulary,
        *,
        projection_width: int = 64,
        loss: nn.Module | None = None,
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Callable[..., Any] | None = None,
        micro_batch_size: int | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        sized = self._size_scheduler if needs_total_steps(scheduler) else scheduler
        grouped = self._group_parameters if callable(optimizer) else optimizer
        super().__init__(loss=loss, optimizer=grouped, scheduler=sized, micro_batch_size=micro_batch_size)
        width: Any = getattr(encoder, "width", None)
        check_integer("encoder.width", width, 1)
        check_integer("projection_width", projection_width, 1)
        if (size := getattr(encoder, "vocabulary_size", len(vocabulary))) != len(vocabulary):
            raise ValueError(f"The encoder has vocabulary_size={size}, but len(vocabulary) is {len(vocabulary)}.")
        self.encoder = encoder
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, projection_width))
        self.vocabulary = vocabulary
        self._ungrouped_optimizer: Any = optimizer
        self._unsized_scheduler: Any = scheduler
        # Any other type would keep the checkpoint from loading with weights_only=True.
        self._config = json.loads(json.dumps(dict(config or {})))

    def encode(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        return self.head(self.encoder(batch["a"])), self.head(self.encoder(batch["b"]))

    def groups(self, batch: Mapping[str, Any]) -> Tensor | None:
        return batch.get("groups")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # Lightning converts the module only after it has loaded a checkpoint, which rounds float64 weights to float32.
        self.trainer.precision_plugin.convert_module(self)
        data = getattr(self.trainer, "datamodule", None)
        theirs = getattr(data, "vocabulary", self.vocabulary)
        if difference := describe_difference(theirs, self.vocabulary):
            raise ValueError(f"The data module's vocabulary is not the model's: {difference}.")
        if isinstance(data, MEDSDataModule):
            data.match_age(self.vocabulary.has_age)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        data = getattr(self.trainer, "datamodule", None)
        checkpoint["meds"] = describe_run(self, self.vocabulary, data, self._config)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        check_vocabulary(checkpoint, self.vocabulary)
        self.vocabulary = saved_vocabulary(checkpoint)

    def _group_parameters(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        learned = {id(parameter): parameter for parameter in self.loss.parameters()}
        network = {"params": [parameter for parameter in parameters if id(parameter) not in learned]}
        # Decay would pull a learned temperature toward 1, and SigLIP's bias toward 0.
        undecayed = [{"params": list(learned.values()), "weight_decay": 0.0}] if learned else []
        return self._ungrouped_optimizer([network, *undecayed])

    def _size_scheduler(self, optimizer: Optimizer) -> Any:
        steps = self.trainer.estimated_stepping_batches
        if math.isinf(steps) or steps < 0:
            raise ValueError("The scheduler needs the run's length: set max_epochs, max_steps or its own total_steps.")
        return self._unsized_scheduler(optimizer, total_steps=max(int(steps), 1))


def needs_total_steps(scheduler: Callable[..., Any] | None) -> bool:
    parameter = inspect.signature(scheduler).parameters.get("total_steps") if scheduler else None
    return parameter is not None and parameter.default in (None, parameter.empty)
