"""LightningCLI builds the strategy and a `ContrastiveModule` from YAML."""

import importlib
import sys

import pytest
import torch
import yaml
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lightning_ddpx import NTXentLoss
from tests.package import NAME, ContrastiveModule, DDPXStrategy, ours

STRATEGY = {
    "backend": "gloo",
    "timeout": 90,
    "uneven": "pad",
    "find_unused_parameters": True,
    "static_graph": True,
    "gradient_as_bucket_view": True,
    "batched_grad_copy": True,
    "check_reduction": False,
    "skip_all_reduce_unused_params": True,
    "dim": 0,
    "output_device": "cpu",
    "init_sync": False,
    "forward_sync_buffers": False,
    "bucket_cap_mb": 5,
    "bucket_cap_mb_list": [5],
    "ddp_comm_hook": f"{default_hooks.__name__}.fp16_compress_hook",
}


class Towers(ContrastiveModule):
    def __init__(self, width: int = 3, **kwargs):
        super().__init__(**kwargs)
        self.layer = nn.Linear(4, width)


def build(tmp_path, monkeypatch, strategy, model=None):
    trainer = {"strategy": strategy, "accelerator": "cpu", "devices": 2, "logger": False}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"trainer": trainer, "model": model or {}}))
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", str(tmp_path / "config.yaml")])
    return importlib.import_module(f"{NAME}.cli").LightningCLI(Towers, run=False, seed_everything_default=False)


def with_arguments(arguments):
    return {"class_path": f"{ours.__name__}.DDPXStrategy", "init_args": arguments}


def test_the_strategy_takes_ddps_arguments_and_its_saved_config_loads(tmp_path, monkeypatch):
    cli = build(tmp_path, monkeypatch, with_arguments(STRATEGY))
    saved = yaml.safe_load(cli.parser.dump(cli.config, skip_none=False))["trainer"]["strategy"]
    for strategy in (cli.trainer.strategy, build(tmp_path, monkeypatch, saved).trainer.strategy):
        assert type(strategy) is DDPXStrategy
        assert (strategy.bucket_size_mb, strategy.broadcast_buffers, strategy.timeout) == (5, False, 90)


def test_a_refused_argument_says_what_to_use(tmp_path, monkeypatch):
    with pytest.raises((TypeError, ValueError), match="devices="):
        build(tmp_path, monkeypatch, with_arguments({"device_ids": [0]}))


@pytest.mark.parametrize(("name", "arguments"), [("CosineAnnealingLR", {"T_max": 7}), ("ReduceLROnPlateau", {})])
def test_the_module_takes_classes_for_its_loss_optimizer_and_scheduler(tmp_path, monkeypatch, name, arguments):
    model = {
        "loss": {"class_path": "lightning_ddpx.NTXentLoss"},
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.25}},
        "scheduler": {"class_path": f"torch.optim.lr_scheduler.{name}", "init_args": arguments},
    }
    module = build(tmp_path, monkeypatch, "ddpx_find_unused_parameters_true", model).model
    made = module.configure_optimizers()
    assert type(module.loss) is NTXentLoss and made["optimizer"].defaults["lr"] == 0.25
    assert type(made["lr_scheduler"]["scheduler"]) is getattr(torch.optim.lr_scheduler, name)
