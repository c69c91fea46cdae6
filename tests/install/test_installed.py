"""The package as pip installs it: beside a user's own Hydra app, and with only torch and Lightning."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.utils import instantiate

import lightning_ddpx
from lightning_ddpx import DDPXStrategy, SigLipLoss
from tests.install.environments import ROOT, Environment, build_wheel

APP = ROOT / "examples/hydra_app"
BARE = ["torch", "lightning"]
OTHERS = ["hydra", "omegaconf", "polars", "sklearn", "matplotlib", "cloudpickle", "threadpoolctl"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module", params=["wheel", pytest.param("editable", marks=pytest.mark.full)])
def with_hydra(request, tmp_path_factory):
    source = ["--no-index", request.getfixturevalue("wheel")] if request.param == "wheel" else ["--editable", ROOT]
    return Environment(tmp_path_factory.mktemp("venv"), [*BARE, "hydra-core"], *source)


def test_the_wheel_holds_the_commands_configs_and_two_groups_for_other_apps(wheel):
    def files_in(folder):
        with zipfile.ZipFile(wheel) as archive:
            names = [name for name in archive.namelist() if name.startswith(folder) and name.endswith(".yaml")]
            return {name.removeprefix(folder): archive.read(name) for name in names}

    want = {str(path.relative_to(ROOT / "configs")): path.read_bytes() for path in ROOT.glob("configs/**/*.yaml")}
    assert files_in("lightning_ddpx/cli/configs/") == want
    groups = {name: text for name, text in want.items() if name.startswith(("strategy/", "loss/"))}
    assert files_in("lightning_ddpx/configs/") == groups


def test_the_example_app_takes_our_groups_and_overrides_without_a_warning(with_hydra, tmp_path):
    overrides = [
        "loss=ntxent",
        "strategy.backend=gloo",
        "strategy.bucket_size_mb=5",
        "strategy.broadcast_buffers=false",
    ]
    output = with_hydra.run("python", shutil.copytree(APP, tmp_path / "app") / "train.py", *overrides, cwd=tmp_path)
    assert "NTXentLoss on 2 ranks over gloo\nbucket_size_mb=5 broadcast_buffers=False\n" in output
    assert float(re.findall(r"val_recall_at_1: (\S+)", output)[-1]) > 0.9
    assert not re.findall(
        r".*(?:hydra|omegaconf).*Warning.*|.*Warning.*(?:hydra|search ?path).*", output, re.IGNORECASE
    )


UNASKING = """
import sys
from hydra import compose, initialize
from hydra.core.global_hydra import GlobalHydra

with initialize(version_base="1.3"):
    compose()
    print(GlobalHydra.instance().config_loader().list_groups(""), {"torch", "lightning_ddpx"} & set(sys.modules))
"""


def test_an_app_that_does_not_ask_gets_no_group_and_no_import(with_hydra, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/app.py").write_text(UNASKING)
    assert with_hydra.run("python", "app/app.py", cwd=tmp_path) == "['hydra'] set()\n"


@pytest.mark.filterwarnings("error::UserWarning:hydra")
def test_an_unchanged_app_asks_on_its_command_line_and_keeps_its_own_choices(tmp_path):
    files = {
        "train.yaml": "defaults: [_self_, trainer: ddp, model: mine, loss: clip]",
        "trainer/ddp.yaml": "{_target_: lightning.pytorch.trainer.Trainer, strategy: ddp, accelerator: cpu}",
        "model/mine.yaml": "width: 3",
        "loss/clip.yaml": "is_mine: true",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    overrides = [
        "hydra.searchpath=[pkg://lightning_ddpx.configs]",
        "+strategy@trainer.strategy=ddpx",
        "trainer.strategy.bucket_size_mb=5",
        "+loss@model.loss=siglip",
    ]
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = compose("train", overrides)
        assert GlobalHydra.instance().config_loader().get_group_options("model") == ["mine"]
    strategy = instantiate(config.trainer).strategy
    assert isinstance(strategy, DDPXStrategy) and strategy.bucket_size_mb == 5
    assert isinstance(instantiate(config.model.loss), SigLipLoss) and config.loss == {"is_mine": True}


def test_an_app_on_pytorch_lightning_overrides_the_target():
    overrides = [
        "strategy._target_=lightning_ddpx.pytorch_lightning.DDPXStrategy",
        "strategy.bucket_size_mb=5",
        "trainer._target_=pytorch_lightning.Trainer",
        "trainer.default_root_dir=null",
    ]
    with initialize_config_dir(str(APP / "configs"), version_base="1.3"):
        strategy = instantiate(compose("train", overrides).trainer).strategy
    assert type(strategy) is lightning_ddpx.pytorch_lightning.DDPXStrategy and strategy.bucket_size_mb == 5


def test_torch_and_lightning_suffice_for_a_fit_and_other_parts_name_what_they_lack(wheel, tmp_path):
    bare = Environment(tmp_path / "venv", BARE, "--no-index", wheel)
    bare.run("python", shutil.copy(Path(__file__).with_name("bare.py"), tmp_path), *OTHERS, cwd=tmp_path)
    found = torch.load(tmp_path / "found.pt")
    assert not found["present"] and Path(found["file"]).is_relative_to(bare.folder)

    weight = 0.0
    for rows in torch.arange(9.0).square().split(4):
        weight -= 0.1 * 2 * (weight - rows.mean().item())
    assert found["weight"] == pytest.approx(weight)
    assert found["command"].startswith("SystemExit: The lightning-ddpx command needs")
    assert found["command"].endswith("pip install hydra-core matplotlib polars scikit-learn threadpoolctl")
    assert re.fullmatch(r"ModuleNotFoundError: lightning_ddpx.meds needs .* pip install polars", found["meds"])
    assert re.fullmatch(r"ModuleNotFoundError: lightning_ddpx.testing needs .* install cloudpickle", found["testing"])
