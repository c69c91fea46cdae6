from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_ddpx.data.snapshots import Snapshot

CHANGES = [
    lambda batch: batch["tensor"].add_(1),
    lambda batch: batch.pop("tensor"),
    lambda batch: batch.update(tensor=torch.ones(2)),
    lambda batch: batch["list"].append(1),
    lambda batch: batch["object"].array.fill(1),
    lambda batch: setattr(batch["object"], "more", 1),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change):
    batch = {"tensor": torch.ones(2), "list": list(range(100)), "object": SimpleNamespace(array=np.zeros(3))}
    batch["object"].whole = batch
    snapshot = Snapshot(batch)
    batch["tensor"].mul(2)
    assert not snapshot.has_changed()
    change(batch)
    assert snapshot.has_changed()
