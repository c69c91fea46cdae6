"""Checkpoints of a ContrastiveModule whose hyperparameters are objects."""

import io
import os
import pickle
from functools import partial

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddpx import InfoNCELoss
from lightning_ddpx.trainer import hyperparameters
from tests.oracles import assert_same
from tests.package import WEIGHTS_ONLY, ContrastiveModule, L
from tests.trainer.jobs import X, trainer

pytestmark = pytest.mark.filterwarnings("ignore:Attribute .* is an instance")
needs_weights_only = pytest.mark.skipif(not WEIGHTS_ONLY, reason="an older Lightning trusts every checkpoint")

CONFIG = {
    "_target_": f"{__name__}.Towers",
    "widths": [4, 3],
    "extra": {"scale": 2, "names": ["a", "b"]},
    "head": {"_target_": f"{__name__}.Head"},
    "loss": {
        "_target_": "lightning_ddpx.MatryoshkaLoss",
        "loss": {"_target_": "lightning_ddpx.InfoNCELoss", "learn_temperature": True, "margin": 0.25},
        "widths": [3, 2],
    },
    "optimizer": {"_target_": "torch.optim.AdamW", "_partial_": True, "betas": [0.8, 0.9]},
    "scheduler": {"_target_": "torch.optim.lr_scheduler.CyclicLR", "_partial_": True, "base_lr": 0.01, "max_lr": 0.1},
}


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(3))
        self.tied = self.weight
        self.register_buffer("unsaved", torch.arange(3), persistent=False)

    def forward(self, rows):
        return rows @ self.tied + self.unsaved


class Towers(ContrastiveModule):
    def __init__(self, widths=(4, 3), extra=None, head=None, **options):
        super().__init__(**options)
        self.save_hyperparameters(logger=False)
        torch.manual_seed(0)
        self.tower, self.head, self.scale = nn.Linear(*widths), head or nn.Identity(), extra.scale if extra else 1

    def encode(self, rows):
        return self.head(self.tower(X[rows])), self.scale * self.tower(X[rows + 1])


class Rows(L.LightningDataModule):
    def __init__(self, sizes):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def train_dataloader(self):
        return DataLoader(range(self.hparams.sizes[0]), self.hparams.sizes[1])

    test_dataloader = train_dataloader


def fit(folder, epochs, path=None, strategy=None):
    saver = L.callbacks.ModelCheckpoint(folder / f"{epochs} from {bool(path)}")
    job = trainer(strategy, max_epochs=epochs, callbacks=saver, enable_checkpointing=True)
    data = Rows(OmegaConf.create([8, 2]))
    job.fit(model := instantiate(CONFIG), data, ckpt_path=path)
    return job, data, saver.best_model_path, model


def go_through_a_checkpoint(folder, strategy):
    job, data, path, model = fit(folder, 1, strategy=strategy)
    job.test(datamodule=data, ckpt_path="best", verbose=False)
    saved = torch.load(path, weights_only=True)
    assert saved["hyper_parameters"]["widths"] == [4, 3] and saved["hyper_parameters"]["extra"] == CONFIG["extra"]
    assert isinstance(model.hparams.loss, nn.Module)

    loaded = Towers.load_from_checkpoint(path)
    assert_same(loaded.encode(torch.arange(5)), model.encode(torch.arange(5)))
    assert (loaded.loss.widths, loaded.loss.loss.margin) == ((3, 2), 0.25) and loaded.head.tied is loaded.head.weight
    assert loaded.hparams.optimizer.keywords == {"betas": [0.8, 0.9]}
    assert loaded.configure_optimizers()["lr_scheduler"]["scheduler"].max_lrs == [0.1]
    assert_same(fit(folder, 2, path, strategy)[3].state_dict(), fit(folder, 2, None, strategy)[3].state_dict())


@pytest.mark.parametrize(("size", "strategy"), [(1, "auto"), (2, None), (2, {"shard_optimizer": True})])
def test_a_module_that_hydra_built_resumes_tests_and_loads(ranks, tmp_path, size, strategy):
    ranks(size).run(go_through_a_checkpoint, tmp_path, strategy)


def save(model, folder):
    job = trainer("auto", max_steps=1)
    job.fit(model, DataLoader(range(4), 4))
    job.save_checkpoint(path := folder / "model.ckpt")
    torch.load(path, weights_only=True)
    return path


def test_arguments_overrule_the_saved_ones_and_a_file_object_works(float64, tmp_path):
    path = save(Towers(loss=InfoNCELoss(margin=0.5), optimizer=partial(torch.optim.SGD, lr=0.5)), tmp_path)
    loaded = Towers.load_from_checkpoint(io.BytesIO(path.read_bytes()), "cpu", loss=InfoNCELoss(margin=0.1))
    assert loaded.loss.margin == 0.1 and loaded.configure_optimizers().defaults["lr"] == 0.5
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        loaded.load_from_checkpoint(path)


class WithOwnHook(Towers):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = 1


def test_an_own_hook_needs_no_super_and_the_constructor_takes_what_was_saved(float64, tmp_path):
    path = save(WithOwnHook(loss=InfoNCELoss(margin=0.5), optimizer=partial(torch.optim.SGD, lr=0.5)), tmp_path)
    checkpoint = torch.load(path)
    rebuilt = WithOwnHook(**checkpoint["hyper_parameters"])
    for model in (rebuilt, WithOwnHook.load_from_checkpoint(save(rebuilt, tmp_path))):
        assert (checkpoint["mine"], model.loss.margin, model.configure_optimizers().defaults["lr"]) == (1, 0.5, 0.5)


def test_a_modules_weights_are_saved_once(float64, tmp_path):
    head = nn.Sequential(nn.Linear(3, 20_000), nn.Linear(20_000, 3))
    path = save(Towers(head=head, optimizer=torch.optim.SGD), tmp_path)
    assert path.stat().st_size < 1.1 * sum(one.nbytes for one in head.parameters())


class Configured(Towers):
    def __init__(self, config):
        super(Towers, self).__init__()
        self.save_hyperparameters(config, logger=False)
        self.tower, self.head, self.scale = nn.Linear(*config.model.widths), nn.Identity(), config.scale


def test_one_config_for_everything_comes_back_as_it_was(float64, tmp_path):
    path = save(Configured(OmegaConf.create({"model": {"widths": [4, "${scale}"]}, "scale": 3})), tmp_path)
    assert torch.load(path, weights_only=True)["hyper_parameters"] == {"model": {"widths": [4, 3]}, "scale": 3}
    loaded = Configured.load_from_checkpoint(path)
    assert isinstance(loaded.hparams, DictConfig) and loaded.hparams.model.widths == [4, 3]


class MakesFolder:
    scale = 1

    def __init__(self, path):
        self.path = path

    def __deepcopy__(self, _):
        return self

    def __reduce__(self):
        return os.mkdir, (self.path,)


@needs_weights_only
def test_no_unknown_code_runs_without_trust(float64, tmp_path):
    path = save(Towers(extra=MakesFolder(str(mark := tmp_path / "ran"))), tmp_path)
    with pytest.raises(pickle.UnpicklingError, match=r"'extra' holds posix\.mkdir.*extra=\.\.\..*weights_only=False"):
        Towers.load_from_checkpoint(path)
    assert Towers.load_from_checkpoint(path, extra=None).scale == 1 and not mark.exists()
    Towers.load_from_checkpoint(path, weights_only=False)
    assert mark.exists()


def test_a_later_format_is_refused(float64, tmp_path):
    checkpoint = torch.load(path := save(Towers(loss=InfoNCELoss()), tmp_path))
    checkpoint[hyperparameters.KEY]["loss"]["ddpx_pickle_version"] += 1
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match="later lightning_ddpx"):
        Towers.load_from_checkpoint(path)


def test_a_checkpoint_with_the_objects_themselves_loads_as_it_did(float64, tmp_path):
    checkpoint = torch.load(path := save(model := Towers(loss=InfoNCELoss(margin=0.5)), tmp_path))
    del checkpoint[hyperparameters.KEY]
    torch.save(checkpoint | {"hyper_parameters": dict(model.hparams)}, path)
    trust = dict.fromkeys(WEIGHTS_ONLY, False)
    assert Towers.load_from_checkpoint(path, **trust).loss.margin == 0.5
