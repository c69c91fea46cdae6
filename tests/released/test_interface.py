"""Code and command lines that were written for a release still work."""

import importlib
import json
from pathlib import Path

import pytest
from hydra.utils import get_object
from lightning.pytorch.strategies import StrategyRegistry

from lightning_ddpx import DDPXStrategy
from tests.released import interface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


@each_release
def test_every_public_name_takes_the_arguments_that_it_took(release):
    problems = []
    for name, parameters in read(release, "interface")["names"].items():
        module, _, path = name.partition(":")
        if path.partition(".")[0] not in importlib.import_module(module).__all__:
            problems.append(f"{name} is not in __all__")
        try:
            found = interface.find(name)
        except AttributeError:
            problems.append(f"{name} is gone")
            continue
        if parameters is not None:
            present = interface.parameters_of(found.__init__ if isinstance(found, type) else found)
            problems += [f"{name}: {problem}" for problem in interface.broken_promises(parameters, present)]
        elif not isinstance(found, type) and callable(found):
            problems.append(f"{name} has become a method")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("present", "is_kept"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a, b=1, new=0, *, c=2, newer=0, d=3, **more: None, True),
        (lambda a=0, b=1, c=2, d=3: None, True),
        (lambda a, b=1, *, c=2: None, False),
        (lambda x, b=1, *, c=2, d=3: None, False),
        (lambda a, new=0, b=1, *, c=2, d=3: None, False),
        (lambda a, b=1, *, d=3, c=2: None, False),
        (lambda a, *, b=1, c=2, d=3: None, False),
        (lambda a, b=True, *, c=2, d=3: None, False),
        (lambda a, b, *, c=2, d=3: None, False),
        (lambda a, b=1, *, c=2, d=3, new: None, False),
    ],
)
def test_only_additions_keep_the_promise(present, is_kept):
    released = interface.parameters_of(lambda a, b=1, *, c=2, d=3: None)
    assert (interface.broken_promises(released, interface.parameters_of(present)) == []) == is_kept


@each_release
def test_the_strategy_keeps_its_names_and_attributes(release):
    described = read(release, "interface")
    assert described["strategies"].items() <= interface.registered_strategies().items()
    assert all(isinstance(StrategyRegistry.get(name), DDPXStrategy) for name in described["strategies"])

    strategy = DDPXStrategy(find_unused_parameters=True, static_graph=True, gradient_as_bucket_view=True)
    assert described["strategy_attributes"].items() <= interface.strategy_attributes(strategy).items()


def test_the_strategys_attributes_show_its_arguments():
    arguments = {
        "backend": "gloo",
        "bucket_size_mb": 3,
        "broadcast_buffers": False,
        "grad_sync": "synchronous",
        "shard_optimizer": True,
        "timeout": 7,
        "check_replicas_every_n_steps": 5,
    }
    assert arguments.items() <= interface.strategy_attributes(DDPXStrategy(**arguments)).items()


@each_release
def test_every_config_choice_has_the_keys_that_it_had(release, tmp_path):
    described = read(release, "configs")
    for choice, keys in described["choices"].items():
        missing = {*described["common_keys"], *keys} - interface.settings_with(choice, tmp_path).keys()
        assert not missing, choice


@each_release
def test_every_target_of_a_released_config_resolves(release):
    assert all(callable(get_object(target)) for target in read(release, "configs")["targets"])
