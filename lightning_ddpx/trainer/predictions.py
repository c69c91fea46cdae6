"""All ranks' predictions, in the order of the dataset."""

import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler, IterableDataset

from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.objects import dumps, gather_bytes
from lightning_ddpx.data.samplers import ShardSampler
from lightning_ddpx.trainer.packages import package_of
from lightning_ddpx.trainer.private.loaders import predict_loaders, seen_indices

_GATHER: Call[int] = Call("gathering predictions", filler=Filler.COUNTS, idle=Idle.MUST_CALL)


def predict_in_order(trainer: Trainer, model: LightningModule | None = None, *args: Any, **kwargs: Any) -> Any:
    """Like `trainer.predict`, but every rank gets the predictions of all, joined, on the CPU and in dataset order.

    `predict_step` returns a tensor, an array or a list with one entry for each sample, or a tuple, dict or dataclass of
    those, and the result has the same form. Several loaders give a list of results. A stream has no order of its own,
    so its batches come step by step and, within a step, rank by rank.
    """
    with tempfile.TemporaryDirectory() as folder:  # under spawn and fork, the result must reach another process
        collector = _Collector(Path(folder, "predictions"))
        callback = package_of(trainer).callbacks.LambdaCallback(
            on_predict_batch_end=collector.on_predict_batch_end, on_predict_epoch_end=collector.on_predict_epoch_end
        )
        trainer.callbacks.append(callback)  # type: ignore[attr-defined]
        try:
            trainer.predict(model, *args, return_predictions=False, **kwargs)  # type: ignore[misc]
        finally:
            trainer.callbacks.remove(callback)  # type: ignore[attr-defined]
        results = collector.results if collector.results is not None else collector.read()
    return results[0] if len(results) == 1 else results or None


class _Collector:
    def __init__(self, path: Path) -> None:
        self.results: list[Any] | None = None
        self._path, self._caller = path, os.getpid()
        self._batches: list[bytes] = []

    def read(self) -> list[Any]:
        return pickle.loads(self._path.read_bytes()) if self._path.exists() else []

    def on_predict_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int, dataloader_idx: int = 0
    ) -> None:
        self._batches.append(dumps((dataloader_idx, index, outputs)))

    def on_predict_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        loaders = predict_loaders(trainer)
        mine = self._batches, [_batch_indices(loader) for loader in loaders]
        found: dict[int, list[tuple]] = defaultdict(list)
        for rank, theirs in gather_bytes(find_team(), _GATHER, pickle.dumps(mine)).items():
            batches, indices = pickle.loads(theirs)
            for loader, index, outputs in map(pickle.loads, batches):
                keys = None if indices[loader] is None else indices[loader][index]
                found[loader].append((index, rank, outputs, keys))
        self.results = [_in_order(sorted(found[loader], key=lambda part: part[:2])) for loader in range(len(loaders))]
        if os.getpid() != self._caller and trainer.local_rank == 0:
            self._path.write_bytes(dumps(self.results))


def _batch_indices(loader: Any) -> list[Any] | None:
    """Each batch's, or its one index if the dataset holds whole batches. None if the ranks share no indices."""
    batches = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), getattr(batches, "sampler", None)
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        return None
    if find_team().size > 1 and not any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        return None
    seen: list[Any] | None = seen_indices(batches)
    if batches is None and isinstance(samplers[0], ShardSampler):
        seen = [item.tolist() if hasattr(item, "tolist") else item for item in samplers[0].last_rows()]
        if not all(isinstance(item, list | tuple) for item in seen):
            return seen if all(isinstance(item, Integral) for item in seen) else None
    return seen if seen is not None and all(isinstance(key, Integral) for keys in seen for key in keys) else None


def _in_order(parts: list[tuple]) -> Any:
    if not parts:
        return None
    outputs, indices = [outputs for _, _, outputs, _ in parts], [indices for _, _, _, indices in parts]
    if any(keys is None for keys in indices):
        return _join(outputs, None, None)
    if isinstance(indices[0], Integral):
        return _join([outputs[position] for position in np.argsort(indices, kind="stable")], None, None)
    order = np.argsort([key for keys in indices for key in keys], kind="stable")
    return _join(outputs, [len(keys) for keys in indices], order)


def _join(outputs: list[Any], counts: list[int] | None, order: np.ndarray | None) -> Any:
    first = outputs[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: _join([output[key] for output in outputs], counts, order) for key in first}
    if is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in fields(first)]
        return replace(first, **_join([{name: getattr(one, name) for name in names} for one in outputs], counts, order))
    lengths = [
        len(output) if isinstance(output, list | tuple) or getattr(output, "ndim", 0) > 0 else None
        for output in outputs
    ]
    if isinstance(first, tuple | list) and _holds_fields(outputs, counts):
        joined = [_join(list(column), counts, order) for column in zip(*outputs, strict=True)]
        return type(first)(*joined) if hasattr(first, "_fields") else type(first)(joined)
    if None in lengths or (counts is not None and lengths != counts):
        raise ValueError(
            "predict_in_order needs one entry for each sample from predict_step, but a "
            f"{type(first).__name__} had {lengths} entries" + (f" for batches of {counts}." if counts else ".")
        )
    if isinstance(first, Tensor | np.ndarray):
        rows = torch.cat(outputs) if isinstance(first, Tensor) else np.concatenate(outputs)
        return rows if order is None else rows[order]
    items = [item for output in outputs for item in output]
    return items if order is None else [items[position] for position in order]


def _holds_fields(outputs: list[Any], counts: list[int] | None) -> bool:
    """A tuple holds fields and a list holds samples, but for a tuple of strings or a list of whole-batch tensors."""
    if all(isinstance(item, str | bytes | int | float) for output in outputs for item in output):
        return False
    lengths = [len(output) for output in outputs]
    if isinstance(outputs[0], tuple) or counts not in (None, lengths):
        return True
    rows = [{len(item) if getattr(item, "ndim", 0) else None for item in output} for output in outputs]
    fit = (
        [len(one) == 1 and None not in one for one in rows] if counts is None else [one == {lengths[0]} for one in rows]
    )
    if len(set(lengths)) == 1 and lengths[0] > 1 and all(fit):
        raise ValueError(
            f"predict_step returned lists of {lengths[0]} tensors, which could be fields or samples. Return fields in "
            "a tuple or dict, and samples stacked in one tensor."
        )
    return False
