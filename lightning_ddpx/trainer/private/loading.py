"""Opens what `trainer/hyperparameters.py` has packed, when a module is made from a checkpoint."""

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

_OPTIONS = ("map_location", "hparams_file", "strict", "weights_only")


class UnpackingHyperparameters(_Module):
    @_restricted_classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning's, which also gives the module those of its hyperparameters that are objects."""
        options = dict(zip(_OPTIONS, args, strict=False)) | kwargs
        if options.get("hparams_file") is None:  # such a file replaces them all
            given = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
            kwargs |= _read_objects(cls, checkpoint_path, given, options.get("weights_only"))
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)


def _read_objects(kind: Any, source: Any, given: dict[str, Any], weights_only: bool | None) -> dict[str, Any]:
    """Lightning has no hook between reading a checkpoint and making the module, so this reads it once more."""
    weights_only = loads_weights_only(kind, weights_only)
    start = None if isinstance(source, str | Path) else source.tell()
    checkpoint = fabric_of(kind).utilities.cloud_io._load(source, map_location="cpu", weights_only=weights_only)
    if start is not None:
        source.seek(start)
    return hyperparameters.unpack(checkpoint, kind, given, weights_only)
