"""Pins every private name of Lightning, torch and torchmetrics that the source uses, so that an upgrade fails here.

The source is searched for such names, so none can be added without a pin, or outside the files that are meant for them.
Lightning's pins are in trainer/private/pins.py, since they are also checked at run time.
"""

import ast
import functools
import importlib
import inspect
import re
from collections import defaultdict
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn

import lightning_ddpx
from lightning_ddpx import _torch
from lightning_ddpx.trainer.private import pins
from lightning_ddpx.trainer.private.pinning import Code, Hook
from tests.ranks import TIMEOUT_SECONDS
from tests.trainer.jobs import Stream

SOURCE = Path(lightning_ddpx.__file__).parent
HOMES = ("_torch.py", "_torchmetrics.py", "trainer/private/", "fabric/private/")
DOCUMENTED = {
    "_exit",
    "_getframe",
    "_current_frames",
    "_replace",
    "_asdict",
    "_fields",
    "_generate_next_value_",
}  # Python's
KEY_SUFFIXES = {"_epoch", "_step"}  # of logged values

# The path to each name from `owners()`. For a method that we call or override, its parameters.
PINS = {
    # torchmetrics
    "metric._computed": None,
    "metric._defaults": None,
    "metric._enable_grad": None,
    "metric._reductions": None,
    "metric._sync_dist": "dist_sync_fn process_group",
    "metric._update_count": None,
    # torch
    "torch._C._current_autograd_node": None,
    "torch._C._current_graph_task_id": None,
    "torch._C._dispatch_has_kernel_for_dispatch_key": None,
    "torch._C._storage_Use_Count": None,
    "torch._C._will_engine_execute_node": None,
    "torch._C.DisableTorchFunctionSubclass": None,
    "torch._C.DisableTorchFunction": None,
    "torch._C._DisableFuncTorch": None,
    "torch._C._DisableTorchDispatch": None,
    "torch._assert_async": None,
    "torch._dynamo.callback_handler.register_start_callback": "callback",
    "torch._dynamo.callback_handler.start_callbacks": None,
    "torch._dynamo.convert_frame.input_codes.seen": None,
    "torch._foreach_copy_": None,
    "torch._foreach_mul_": None,
    "torch._foreach_zero_": None,
    "torch.ops.c10d._allgather_base_": None,
    "torch.ops.c10d._reduce_scatter_base_": None,
    "torch.Tensor._backward_hooks": None,
    "torch.Tensor._make_subclass": None,
    "torch.Tensor._post_accumulate_grad_hooks": None,
    "torch.Tensor._use_count": None,
    "torch.Tensor._values": None,
    "torch.Tensor._version": None,
    "torch.UntypedStorage._cdata": None,
    "torch.amp.GradScaler._unscale_grads_": "self optimizer inv_scale found_inf allow_fp16",
    "torch.amp.grad_scaler._MultiDeviceReplicator.get": "self device",
    "stream_iterator._dataset": None,
    "stream_iterator._dataset_fetcher.ended": None,
    "torch.utils.data.dataloader._SingleProcessDataLoaderIter": None,
    "workers_process._popen._send_signal": "sig",
    "workers_iterator._num_workers": None,
    "workers_iterator._prefetch_factor": None,
    "workers_iterator._try_put_index": "",
    "workers_iterator._worker_queue_idx_cycle": None,
    "module._non_persistent_buffers_set": None,
    "replicator._per_device_tensors": None,
    "node._sequence_nr": None,
    "bag_node._raw_saved_indices.unpack_hook": None,
    "bag_node._saved_indices": None,
    "torch.autograd.Function._backward_cls": None,
    "torch.autograd.Variable._execution_engine.queue_callback": None,
    "torch.autograd._profiler_enabled": None,
    "torch.distributed.ProcessGroup._device_types": None,
    "torch.distributed.ProcessGroup._get_backend": None,
    "torch.distributed.ProcessGroup._get_sequence_number_for_group": None,
    "torch.distributed.ProcessGroupGloo._Options._devices": None,
    "torch.distributed.ProcessGroupGloo._Options._threads": None,
    "torch.distributed.ProcessGroupGloo._Options._timeout": None,
    "torch.distributed.ProcessGroupGloo._allgather_base": None,
    "torch.distributed.ProcessGroupGloo._reduce_scatter_base": None,
    "torch.distributed.distributed_c10d._world.pg_map": None,
    "torch.distributed.distributed_c10d._get_process_group_store": "pg",
    "torch.distributed.distributed_c10d._resolve_process_group": None,
    "torch.nn.modules.batchnorm._BatchNorm._check_input_dim": "self input",
    "torch.nn.modules.batchnorm._NormBase": None,
    "torch.nn.modules.dropout._DropoutNd": None,
    "torch.nn.parallel.DistributedDataParallel._get_active_ddp_module": "",
    "torch.nn.parallel.DistributedDataParallel._active_ddp_module": None,
    "torch.utils._pytree.tree_leaves": None,
    "torch.utils._pytree.tree_map_only": None,
    "module._apply": "fn recurse",
    "module._buffers": None,
    "module._modules": None,
    "module._parameters": None,
    "module._save_to_state_dict": "destination prefix keep_vars",
    "module._load_from_state_dict": "state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs",
    "optimizer._optimizer_step_post_hooks": None,
    "loader._iterator": None,
    "torch.utils.data.dataloader._BaseDataLoaderIter": None,
}
PINNED_ON_RANKS = {"_module_parameters", "_ddp_params_and_buffers_to_ignore", "_in_backward_optimizers"}
PINNED_IN_SOURCE = {"_group_start", "_group_end"}  # of NCCL's backend, which a CPU build lacks


@functools.cache
def owners():
    module = nn.Linear(1, 1)
    workers = iter(torch.utils.data.DataLoader([], num_workers=1, multiprocessing_context="fork"))
    next(workers, None)  # which ends its worker
    return SimpleNamespace(
        stream_iterator=iter(torch.utils.data.DataLoader(Stream([]))),
        workers_iterator=workers,
        workers_process=workers._workers[0],
        metric=torchmetrics.SumMetric(),
        module=module,
        node=module(torch.ones(1)).grad_fn,
        bag_node=nn.EmbeddingBag(1, 1)(torch.tensor([[0]])).grad_fn,
        replicator=torch.amp.grad_scaler._MultiDeviceReplicator(torch.ones(1)),
        optimizer=torch.optim.SGD(module.parameters()),
        loader=torch.utils.data.DataLoader([]),
        torch=torch,
    )


@pytest.mark.parametrize("path", PINS)
def test_the_name_exists_with_the_parameters_that_we_pass(path):
    if path.endswith(".unpack_hook") and not _torch.TELLS_OF_UNPACK_HOOKS:
        pytest.skip("used only from torch 2.13 on")
    found = attrgetter(path)(owners())
    if PINS[path] is not None:
        assert list(inspect.signature(found).parameters) == PINS[path].split()


def use_torchs_wrapper():
    model, seen = nn.Linear(1, 1), []
    setattr(model, _torch.IGNORED_BY_DDP, ["bias"])
    model.register_forward_hook(lambda *_: seen.extend(map(_torch.is_in_torchs_ddp, (model.weight, model.bias))))
    nn.parallel.DistributedDataParallel(model)(torch.ones(1))
    before = _torch.count_collectives(dist.group.WORLD)
    dist.all_reduce(torch.ones(1))
    return seen, _torch.count_collectives(dist.group.WORLD) - before, _torch.timeout_of(dist.group.WORLD)


def test_the_names_that_need_a_process_group(ranks):
    assert ranks(2).run(use_torchs_wrapper) == [([True, False], 1, TIMEOUT_SECONDS)] * 2


def test_nccls_backend_has_the_names_with_which_we_abort():
    stubs = (Path(torch.__file__).parent / "_C" / "_distributed_c10d.pyi").read_text()
    backend = stubs.partition("\nclass ProcessGroupNCCL(")[2].partition("\nclass ")[0]
    assert all(f"def {name}(self)" in backend for name in PINNED_IN_SOURCE)


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


@functools.cache
def sources():
    return {str(path.relative_to(SOURCE)): ast.parse(path.read_text()) for path in sorted(SOURCE.rglob("*.py"))}


def package_of(file):
    return file.partition("/")[0]


def members_used(tree, with_strings):
    """The private attributes that a file touches, the private methods that it defines, and its private imports."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            names.update(part.name for part in node.body if isinstance(part, ast.FunctionDef))
        elif isinstance(node, ast.ImportFrom):
            names.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and with_strings:
            names.update({node.value} - KEY_SUFFIXES)
    return set(filter(is_private, names)) - DOCUMENTED - {"_lightning", "_torch", "_torchmetrics"}


def members_defined(tree):
    names = set()
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(owner):
            if isinstance(node, ast.FunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.add(node.attr if ast.unparse(node.value) == "self" else None)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                names.add(node.target.id)
    return names


def pinned_names():
    texts = [*PINS, *(pin.path for pin in pins.ALL), *(pin.text for pin in pins.ALL if isinstance(pin, Code))]
    return set(re.findall(r"\w+", " ".join(texts))) | PINNED_ON_RANKS | PINNED_IN_SOURCE


def test_every_private_name_in_the_files_for_them_is_pinned():
    homes = {file: tree for file, tree in sources().items() if file.startswith(HOMES)}
    unpinned = {file: members_used(tree, with_strings=True) - pinned_names() for file, tree in homes.items()}
    assert len(homes) > len(HOMES) and not any(unpinned.values()), unpinned


def test_all_other_files_use_only_their_own_packages_private_members():
    others = {file: tree for file, tree in sources().items() if not file.startswith(HOMES)}
    defined = defaultdict(set)
    for file, tree in others.items():
        defined[package_of(file)] |= members_defined(tree)
    foreign = {file: members_used(tree, False) - defined[package_of(file)] for file, tree in others.items()}
    assert not {file: names for file, names in foreign.items() if names}


def test_every_private_method_that_we_override_is_pinned():
    overridden = set()
    for file in sources().keys() - {"__main__.py"}:
        module = importlib.import_module("lightning_ddpx." + file.removesuffix(".py").replace("/", "."))
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if kind.__module__ == module.__name__:
                bases = [base for base in kind.__mro__ if not base.__module__.startswith("lightning_ddpx")]
                methods = [name for name, value in vars(kind).items() if inspect.isfunction(value) and is_private(name)]
                overridden |= {name for name in methods if any(hasattr(base, name) for base in bases)}
    assert "_apply" in overridden and not overridden - pinned_names() - DOCUMENTED


def nodes_of(kind, within=("trainer/", "fabric/")):
    trees = [tree for file, tree in sources().items() if file.startswith(within)]
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def test_every_method_of_lightning_that_we_override_or_wrap_is_pinned_as_a_hook():
    ours = set()
    for kind in set(nodes_of(ast.ClassDef, "trainer/private/")) - set(nodes_of(ast.ClassDef, "trainer/private/pin")):
        methods = [part for part in kind.body if isinstance(part, ast.FunctionDef)]
        ours |= {one.name for one in methods if is_private(one.name) or f"super().{one.name}(" in ast.unparse(one)}
    for call in nodes_of(ast.Call, within="trainer/"):
        if ast.unparse(call.func) == "wrapped" and isinstance(call.args[1], ast.Constant):
            ours.add(call.args[1].value)
    for base in lightning_ddpx.DDPXStrategy.__mro__:
        if base.__module__.startswith("lightning_ddpx"):
            methods = {name for name, one in vars(base).items() if inspect.isfunction(one) and name[:2] != "__"}
            ours |= methods & set(dir(lightning.pytorch.strategies.DDPStrategy))
    hooks = {pin.path.rpartition(".")[2] for pin in pins.ALL if isinstance(pin, Hook)}
    assert {"advance", "update_metrics", "pre_backward"} <= ours
    assert sorted(ours - hooks) == []


def is_pinned(path):
    return any(f"{pin.path}.".startswith(f"{path}.") for pin in pins.ALL)


def paths_followed(function):
    """From `package_of` and `fabric_of`, also through local names."""
    known = {"package": "pytorch", "theirs": "pytorch", "fabric": "fabric"}

    def path_of(node):
        if isinstance(node, ast.Attribute):
            return path_of(node.value) and f"{path_of(node.value)}.{node.attr}"
        if isinstance(node, ast.Call):
            return {"package_of": "pytorch", "fabric_of": "fabric"}.get(ast.unparse(node.func))
        return known.get(node.id) if isinstance(node, ast.Name) else None

    for node in (node for node in ast.walk(function) if isinstance(node, ast.Assign)):
        sides = [getattr(side, "elts", [side]) for side in (node.targets[0], node.value)]
        known |= {ast.unparse(name): path for name, value in zip(*sides, strict=False) if (path := path_of(value))}
    return {path for node in ast.walk(function) if (path := path_of(node)) and "__" not in path}


def test_every_path_into_a_package_of_lightning_is_pinned():
    paths = {path for function in nodes_of(ast.FunctionDef) for path in paths_followed(function)}
    assert "fabric.utilities.seed.reset_seed" in paths and not [path for path in paths if not is_pinned(path)]


def test_every_import_from_lightning_is_pinned():
    statements = [node for tree in sources().values() for node in tree.body if isinstance(node, ast.ImportFrom)]
    paths = {f"{node.module}.{alias.name}" for node in statements for alias in node.names}
    paths = {path.removeprefix("lightning.") for path in paths if path.startswith("lightning.")}
    pinned = [f"{pin.path}." for pin in pins.IMPORTED]
    assert paths and not [path for path in paths if not any(one.startswith(f"{path}.") for one in pinned)]


def test_no_handler_or_default_hides_a_rename():
    for file, tree in sources().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ExceptHandler):
                assert "AttributeError" not in ast.unparse(node.type), file
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "contextlib.suppress"):
                words = [one.value for one in node.args if isinstance(one, ast.Constant) and isinstance(one.value, str)]
                assert not set(filter(is_private, words)) - DOCUMENTED, file
                assert "AttributeError" not in ast.unparse(node), file


def test_only_the_team_assigns_to_its_fields():
    for file, tree in sources().items():
        stores = [
            node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        ]
        through_a_team = [ast.unparse(node) for node in stores if re.search(r"team\b", ast.unparse(node.value))]
        assert file == "comm/team.py" or not through_a_team, file
