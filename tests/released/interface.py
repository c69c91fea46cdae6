"""The public interface as plain data, and what it means for a later one to keep its promises."""

import enum
import importlib
import inspect

import yaml
from lightning.pytorch.strategies import StrategyRegistry

from tests.cli.conftest import command_here

MODULES = ["", ".functional", ".testing", ".meds", ".contrastive", ".cli"]
STRATEGY_ATTRIBUTES = [
    "backend",
    "bucket_size_mb",
    "broadcast_buffers",
    "grad_sync",
    "shard_optimizer",
    "timeout",
    "check_replicas_every_n_steps",
    "resolved_backend",
]
SPECIAL_METHODS = {"__call__", "__getitem__", "__setitem__", "__len__"}
OWN_SIGNATURES = {"forward", "update", "compute"}  # torch and torchmetrics leave these to the subclass
POSITIONAL = {"POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"}


def parameters_of(function):
    """Each as "KIND name" or "KIND name=default"."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        described.append(f"{parameter.kind.name} {parameter.name}{default}")
    return described


def find(name):
    """What "module:Class.member" stands for."""
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def describe(thing):
    """The parameters of what is called, and None for anything else."""
    if inspect.isclass(thing):
        return parameters_of(thing.__init__) if is_ours(thing.__init__) and not issubclass(thing, enum.Enum) else None
    return parameters_of(thing) if inspect.isroutine(thing) else None


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("lightning_ddpx")


def members_of(kind):
    """The public names that our classes add to those of their foreign bases."""
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    foreign = {name for base in kind.__mro__ if not is_ours(base) for name in vars(base)}
    if not hasattr(kind, "backward") or hasattr(kind, "training_step"):  # an autograd Function is called by `apply`
        foreign -= OWN_SIGNATURES
    # The strategy's base class only serves the strategy itself.
    ours = [base for base in kind.__mro__ if is_ours(base) and base.__name__ != "StrategyBase"]
    names = {name for base in ours for name in vars(base)} - foreign
    return sorted(name for name in names if not name.startswith("_") or name in SPECIAL_METHODS)


def public_names():
    names = []
    for module in (f"lightning_ddpx{suffix}" for suffix in MODULES):
        for export in importlib.import_module(module).__all__:
            names.append(name := f"{module}:{export}")
            if inspect.isclass(find(name)):
                names += [f"{name}.{member}" for member in members_of(find(name))]
    return names


def strategy_attributes(strategy):
    return {name: getattr(strategy, name) for name in STRATEGY_ATTRIBUTES}


def registered_strategies():
    """The start method behind each name."""
    return {name: entry["init_params"]["start_method"] for name, entry in StrategyRegistry.items() if "ddpx" in name}


def broken_promises(released, present):
    """Why a call that fitted the `released` parameters might now fail, or mean something else."""
    old, new = (list(map(_parse, parameters)) for parameters in (released, present))
    problems = []
    names, new_names = ([name for _, name, _ in parameters] for parameters in (old, new))
    for place, (kind, name, default) in enumerate(old):
        if name not in new_names:
            problems.append(f"{name} is gone")
            continue
        new_kind, _, new_default = new[new_names.index(name)]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            problems.append(f"{name} was {kind} and is {new_kind}")
        if kind in POSITIONAL and new_names.index(name) != place:
            problems.append(f"{name} has moved")
        if default and new_default != default:
            problems.append(f"{name} had the default {default} and has {new_default or 'none'}")
    if [name for name in new_names if name in names] != [name for name in names if name in new_names]:
        problems.append("the order has changed")
    for kind, name, default in new:
        if name not in names and not default and not kind.startswith("VAR_"):
            problems.append(f"{name} is new and has no default")
    return problems


def _parse(parameter):
    kind, _, rest = parameter.partition(" ")
    name, _, default = rest.partition("=")
    # No caller spells the name of *args or **kwargs.
    return kind, {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(kind, name), default


def settings_with(choice, cwd):
    """Every setting that the command shows after `group=choice`, by its dotted key."""
    return dict(_leaves(yaml.safe_load(command_here(cwd, "--cfg", "job", choice))))


def _leaves(node, prefix=""):
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
