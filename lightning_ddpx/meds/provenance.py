"""Which subjects each stage of a model's training saw, and so whether a score could come from having seen them.

A checkpoint lists its encoder's stages under `seen`. They hold digests, and no subject's id.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_ddpx.meds.cache import EventStore

Stage = dict[str, Any]
PRETRAINING, FINETUNING, PROBING = "pre-training", "fine-tuning", "probing"


def stage_on(store: EventStore, name: str, labels: str | None = None) -> Stage:
    """Only pre-training makes no choice on `tuning`."""
    parts = []
    for split in ("train",) if name == PRETRAINING else ("train", "tuning"):
        members = store.members(split)
        # With the numbers of events, since the ids of two de-identified cohorts may be the same.
        parts += [store.subject_ids[members], np.diff(store.offsets)[members]]
    return {"name": name, "subjects": digest(parts), "labels": labels}


def stages_of(saved: Mapping[str, Any]) -> list[Stage]:
    """Those of `checkpoint["meds"]`. The first release kept only a digest of the train ids."""
    return saved["seen"] if saved.get("seen") is not None else [{"name": PRETRAINING, "ids": saved.get("train_digest")}]


def has_same_splits(stage: Stage, store: EventStore) -> bool:
    if "ids" in stage:
        return stage["ids"] == store.train_digest()
    return stage["subjects"] == stage_on(store, stage["name"])["subjects"]


def check_stages(stages: Iterable[Stage], store: EventStore) -> list[str]:
    """A warning if `held_out` may hold subjects that any of the stages saw."""
    if not (others := [stage["name"] for stage in stages if not has_same_splits(stage, store)]):
        return []
    return [
        f"The checkpoint does not record this folder's splits as those of its {' and '.join(dict.fromkeys(others))}. "
        "Unless this is another cohort, the model may have seen the subjects scored here, and scores may be too high."
    ]


def check_no_labels_seen(stages: Iterable[Stage]) -> list[str]:
    """For an encoder that is about to be scored as a pre-trained one."""
    return [
        f"The encoder has already been fine-tuned, on {stage['labels']}. Its scores owe to those labels too, and not "
        "only to the number shown, so they do not measure pre-training."
        for stage in stages
        if stage["name"] == FINETUNING
    ]


def digest(parts: Iterable[object]) -> str:
    """Of arrays, tensors and plain data."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            part = part.contiguous().flatten().view(torch.uint8).numpy()  # NumPy has no bfloat16
        total.update(hashlib.sha256(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()).digest())
    return total.hexdigest()
