"""A module's side of `trainer/hyperparameters.py`."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod

from lightning_ddpx.trainer import hyperparameters
from lightning_ddpx.trainer.packages import fabric_of
from lightning_ddpx.trainer.private.versions import loads_weights_only

if TYPE_CHECKING:
    _Module = LightningModule
else:
    _Module = object


class PackedHyperparameters(_Module):
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        hyperparameters.pack(checkpoint, self)

    @_restricted_classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning's, which also gives the module those of its hyperparameters that are objects."""
        load = super().load_from_checkpoint
        options = inspect.signature(load).bind(checkpoint_path, *args, **kwargs).arguments
        if options.get("hparams_file") is None:  # such a file replaces them all
            kwargs |= _read_objects(cls, checkpoint_path, options.get("kwargs", {}), options.get("weights_only"))
        return load(checkpoint_path, *args, **kwargs)


def _read_objects(kind: Any, source: Any, given: dict[str, Any], weights_only: bool | None) -> dict[str, Any]:
    """Lightning has no hook between reading a checkpoint and making the module, so this reads it once more."""
    weights_only = loads_weights_only(kind, weights_only)
    start = None if isinstance(source, str | Path) else source.tell()
    checkpoint = fabric_of(kind).utilities.cloud_io._load(source, map_location="cpu", weights_only=weights_only)
    if start is not None:
        source.seek(start)
    return hyperparameters.unpack(checkpoint, kind, given, weights_only)
