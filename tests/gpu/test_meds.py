from functools import partial

import lightning.pytorch
import pytest
import torch

from lightning_ddpx.meds import (
    MEDSContrastiveModule,
    MEDSDataModule,
    PooledEncoder,
    TripletTransformer,
    write_synthetic_cohort,
)
from tests.gpu.test_training import fit_watching
from tests.oracles import assert_same
from tests.trainer.jobs import lightnings_trainer

ENCODERS = {"pooled": partial(PooledEncoder, width=8), "transformer": partial(TripletTransformer, width=8, layers=1)}


def job_of(folder, encoder):
    data = MEDSDataModule(folder / "cohort", batch_size=7, max_events=12, cache_dir=folder / "cache")
    torch.manual_seed(0)
    network, sgd = ENCODERS[encoder](len(data.vocabulary), dropout=0.0), partial(torch.optim.SGD, lr=0.05)
    return MEDSContrastiveModule(network, data.vocabulary, optimizer=sgd), data


def fit_on_gpus(folder, encoder):
    (model, data), pinned = job_of(folder, encoder), []

    def note(batch, _):
        pinned.extend(one.is_pinned() for one in (batch["subject_id"], *vars(batch["a"]).values()))
        return batch

    data.on_before_batch_transfer = note
    steps = fit_watching(model, data, max_epochs=1, package=lightning.pytorch)
    return model.state_dict(), pinned, [waits for waits, _ in steps]


@pytest.mark.parametrize("encoder", ENCODERS)
def test_pretraining_equals_one_cpu_process_and_loads_into_pinned_memory(gpus, tmp_path, encoder):
    write_synthetic_cohort(tmp_path / "cohort", subjects=24)
    model, data = job_of(tmp_path, encoder)
    lightnings_trainer("auto", max_epochs=1).fit(model, data)
    for weights, pinned, waits in gpus(2).run(fit_on_gpus, tmp_path, encoder):
        assert_same(weights, model.state_dict(), 1e-8)
        assert pinned and all(pinned)
        assert bool(waits[2]) == (encoder == "pooled"), waits
