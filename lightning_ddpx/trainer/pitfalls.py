"""Warns of the ways in which a `ContrastiveModule` trains otherwise than its author is likely to think."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.data.rows import leading_size
from lightning_ddpx.sync.batchnorm import has_batch_norm
from lightning_ddpx.trainer.views import rows_of


class Pitfalls:
    """It watches a module's first training step, whether that is ours or the user's own."""

    def __init__(self) -> None:
        self.is_over = False
        self._has_encoded = False
        self._collectives: int | None = None  # before the loss

    def before_step(self) -> None:
        self._collectives = find_team().count_collectives()

    def after_encoding(self, batch: Any, views: Any) -> None:
        """The encoder's collectives, such as batch norm's, are not the loss's, unless they have brought in rows."""
        if not self._has_encoded and not 0 < leading_size(batch) < rows_of(views, batch):
            self.before_step()
        self._has_encoded = True

    def before_backward(self, module: Any) -> None:
        self.is_over = True
        name, trainer = type(module).__name__, module.trainer
        if trainer.accumulate_grad_batches > 1:
            rank_zero_warn(
                f"accumulate_grad_batches={trainer.accumulate_grad_batches} adds no negatives: each batch is "
                "contrasted only within itself. For a larger contrastive batch in the same memory, raise the batch "
                "size and set ContrastiveModule(micro_batch_size=...)."
            )
        if module.micro_batch_size is not None and not self._has_encoded:
            rank_zero_warn(
                f"micro_batch_size={module.micro_batch_size} has no effect, since {name}.training_step does not call "
                "self.encode_batch(batch). Call that in place of self.encode(batch)."
            )
        elif module.micro_batch_size is not None and has_batch_norm(module):
            rank_zero_warn(
                f"With micro_batch_size={module.micro_batch_size}, batch norm takes its statistics from each chunk "
                "and not from the whole batch. LayerNorm and GroupNorm do not depend on the chunks."
            )
        if trainer.world_size > 1 and self._collectives == find_team().count_collectives():
            rank_zero_warn(
                f"The loss of {name} makes no collective, so it sees only one rank's negatives, and not those of all "
                f"{trainer.world_size}. Use one of lightning_ddpx's losses, or pass the views through "
                "self.all_gather_with_grad. A loss that takes each row by itself needs neither."
            )
