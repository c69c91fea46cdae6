"""Off shared memory, a sharded step's weights arrive while the next step runs. No code may notice."""

import contextlib
import copy
import io
import os
import threading
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.sharding import weights
from lightning_ddpx.sharding.tripwires import can_be_wired
from lightning_ddpx.trainer import runs
from tests.oracles import assert_same
from tests.package import LambdaCallback, ModelCheckpoint
from tests.ranks import rank
from tests.trainer.jobs import Validated, X, override, sgd, trainer
from tests.trainer.test_strategy import loader

STEPS = 4


class Layers(Validated):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh())
        self.unused = nn.Linear(2, 2)

    def forward(self, rows):
        return self.head(self.body(X.to(self.device)[rows])).squeeze(1)

    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 1), "interval": "step"}]


@contextlib.contextmanager
def slow_weights(delay=lambda: time.sleep(0.02 * rank())):
    """In many chunks, which the higher ranks send late."""
    share = weights.SentWeights.share

    def share_late(self):
        delay()
        share(self)

    torch.compiler.reset()  # an earlier test may have compiled something
    # The scheduler's step is the earliest point at which a test can reach for weights, so it must not stop their delay.
    observers = [hook for hook in runs._SEEING_GRADIENTS if hook != "lr_scheduler_step"]
    with (
        mock.patch.object(weights, "CHUNK_BYTES", 1),
        mock.patch.object(weights.SentWeights, "share", share_late),
        mock.patch.object(runs, "_SEEING_GRADIENTS", observers),
    ):
        yield


def job_on(size, device="cpu", **more):
    strategy = {"shard_optimizer": True, "backend": "gloo" if device == "cpu" else "auto"} if size > 1 else "auto"
    return trainer(strategy, accelerator=device, **{"max_steps": STEPS} | more)


def count_in_flight(parameters):
    return sum(type(one) is not nn.Parameter for one in parameters)


def blindly(function, *args):
    """As an extension runs, which knows nothing of `__torch_function__`."""
    with torch._C.DisableTorchFunction():
        return function(*args)


def total(tensors):
    return sum(one.detach().square().sum() for one in tensors)


# Each is given the model before its first step, and returns code that reads or writes its weights.


def earlier_references(model):
    return partial(total, list(model.parameters()))


def references_in_a_list_and_a_keyword(model):
    held = list(model.parameters())
    return lambda: total([torch.cat([held[5], held[3], held[1]]), *(torch.clone(input=one) for one in held)])


def references_in_a_list_of_another_kind(model):
    held = type("Own", (list,), {})(list(model.parameters())[1:6:2])
    return lambda: total([torch.stack(held)])


def earlier_aliases(model):
    return partial(total, [one.data for one in model.parameters()])


def earlier_arrays(model):
    arrays = [one.detach().numpy() for one in model.parameters()]
    return lambda: torch.tensor(sum((one**2).sum() for one in arrays))


def an_extension_through_the_modules(model):
    layers = [*model.body[::2], model.head]
    return lambda: blindly(total, [one for layer in layers for one in (layer.weight, layer.bias)])


def an_extension_on_all_parameters(model):
    return lambda: blindly(total, list(model.parameters()))


def constructors_through_the_optimizer(model):
    """These do not ask their argument's class."""
    (group,) = model.trainer.optimizers[0].param_groups
    return lambda: total([nn.Parameter(group["params"][-3]), *map(torch.tensor, group["params"])])


def an_extension_on_a_helpers_references(model):
    model.helper = SimpleNamespace(held=list(model.parameters()))
    return lambda: blindly(total, model.helper.held)


def a_scripted_module(model):
    scripted = torch.jit.script(nn.Sequential(model.body, model.head))
    return lambda: scripted(X).detach()


def a_compiled_module(model):
    graphs = []
    compiled = torch.compile(model.body, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    return lambda: (compiled(X).detach(), len(graphs))


def a_transform(model):
    return lambda: torch.func.grad(lambda x: model.body(x).sum())(X).detach()


def a_dispatch_mode(model):
    class Counts(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.operations += 1
            return function(*args, **kwargs or {})

    def read():
        with Counts() as mode:
            return model.body(X).detach(), mode.operations

    return read


def other_threads(model):
    held = list(model.parameters())

    def read():
        totals = []
        threads = [threading.Thread(target=lambda step=step: totals.append(total(held[::step]))) for step in (1, -1, 1)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return totals

    return read


def a_forked_process(model):
    held = list(model.parameters())

    def read():
        ours, theirs = os.pipe()
        if not (pid := os.fork()):
            os.write(theirs, repr(blindly(total, held).item()).encode())
            os._exit(0)
        os.close(theirs)
        with os.fdopen(ours) as pipe:
            os.waitpid(pid, 0)
            return float(pipe.read())

    return read


def a_state_dict(model):
    return lambda: total(model.state_dict().values())


def copies(model):
    held = list(model.parameters())

    def read():
        made = [copy.deepcopy(held[0]), copy.deepcopy(held[1]), *copy.deepcopy(model.body).parameters()]
        return count_in_flight(made), total(made)

    return read


def a_pickle(model):
    def read():
        torch.save(model.body[0], file := io.BytesIO())
        return b"lightning_ddpx" in file.getvalue(), total(
            torch.load(io.BytesIO(file.getvalue()), weights_only=False).parameters()
        )

    return read


def writes(model):
    held = list(model.parameters())

    @torch.no_grad()
    def write():
        for one in held[:2]:
            one.data = torch.full(one.shape, 0.1, device=model.device)
        held[2][0], held[3][0] = 0.5, 0.5
        torch._foreach_mul_(held[4:], 0.9)
        return 0

    return write


def a_second_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)

    def step():
        for one in optimizer.param_groups[0]["params"]:
            one.grad = blindly(torch.ones_like, one)
        optimizer.step()
        return 0

    return step


LAZY = [
    earlier_references,
    references_in_a_list_and_a_keyword,
    references_in_a_list_of_another_kind,
    an_extension_through_the_modules,
    an_extension_on_all_parameters,
    constructors_through_the_optimizer,
    a_transform,
    a_dispatch_mode,
    other_threads,
    a_forked_process,
    a_state_dict,
    copies,
    a_pickle,
    writes,
    a_second_optimizer,
]
WAITED_FOR = [earlier_aliases, earlier_arrays, an_extension_on_a_helpers_references, a_scripted_module]


def fit_and_reach(size, make, hook="lr_scheduler_step", device="cpu"):
    """The scheduler's step comes before any round, so a late rank has not yet sent its weights then."""
    model, results, in_flight, made = Layers(), [], [], []
    held = list(model.parameters())

    def reach(*_):
        if model.global_step > 1:  # after the rehearsal
            in_flight.append(count_in_flight(held))
            results.append(made[0]())

    override(model, on_train_start=lambda: made.append(make(model)), **{hook: reach})
    with slow_weights():
        job_on(size, device).fit(model, loader(size))
    assert not count_in_flight(held) and all(type(part._parameters) is dict for part in model.modules())
    return (results, model.cpu().state_dict()), in_flight


@pytest.mark.parametrize("make", LAZY + WAITED_FOR)
def test_code_finds_the_weights_of_one_process(ranks, make):
    want, _ = fit_and_reach(1, make)
    for got, in_flight in ranks(2).run(fit_and_reach, 2, make):
        assert_same(got, want)
        assert all(in_flight) or make in WAITED_FOR


@pytest.mark.parametrize("make", [an_extension_through_the_modules, writes])
def test_so_it_does_on_three_ranks_after_the_fetch(ranks, make):
    want, _ = fit_and_reach(1, make, "on_train_batch_start")
    for got, in_flight in ranks(3).run(fit_and_reach, 3, make, "on_train_batch_start"):
        assert_same(got, want)
        assert all(in_flight)


def test_the_compiler_never_meets_a_weight_in_flight(ranks):
    want, _ = fit_and_reach(1, a_compiled_module)
    for got, (first, *later) in ranks(2).run(fit_and_reach, 2, a_compiled_module):
        assert_same(got, want)
        assert first and not any(later)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_start", "on_train_epoch_end"])
def test_some_hooks_find_no_weight_in_flight(ranks, hook):
    want, _ = fit_in_epochs(1, hook)
    assert_same(ranks(2).run(fit_in_epochs, 2, hook), [(want, 0)] * 2)


def fit_in_epochs(size, hook):
    model, results = Layers(), []
    held = list(model.parameters())
    override(model, **{hook: lambda *_: results.append((blindly(total, held), count_in_flight(held)))})
    validation = {"limit_val_batches": int("validation" in hook), "num_sanity_val_steps": 0}
    with slow_weights():
        job_on(size, limit_train_batches=2, **validation).fit(model, loader(size), loader(size))
    return [value for value, _ in results], sum(count for _, count in results)


def scale_blindly(model, prepare):
    held = list(model.parameters())
    return torch.no_grad()(lambda: blindly(torch._foreach_mul_, list(map(prepare, held)), 0.9) and 0)


def write_blindly(size, prepare):
    try:
        return fit_and_reach(size, partial(scale_blindly, prepare=prepare))[0][1]
    except RuntimeError as error:
        return str(error)


def test_a_write_that_trips_no_wire_raises_and_its_advice_works(ranks):
    assert all("pass weight.detach()" in message for message in ranks(2).run(write_blindly, 2, as_it_is))
    assert_same(ranks(2).run(write_blindly, 2, detached), [write_blindly(1, detached)] * 2)


def as_it_is(weight):
    return weight


def detached(weight):
    return weight.detach()


def fit_blind_forward(size):
    model = Layers()
    weight, bias = model.body[2].parameters()
    model.body[2].forward = lambda x: blindly(nn.functional.linear, x, weight, bias)
    model.body[0].forward = lambda x: nn.functional.pad(x, (0, 1))  # so that no other weight brings those along
    with slow_weights():
        job_on(size).fit(model, loader(size))
    return model.state_dict()


def test_the_first_step_shows_which_weights_a_forward_reads_unseen(ranks):
    assert_same(ranks(2).run(fit_blind_forward, 2), [fit_blind_forward(1)] * 2)


def test_what_can_be_read_past_a_wire_gets_none():
    plain, shared = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2).share_memory_())
    special = type("Special", (nn.Parameter,), {})(torch.ones(2))
    assert list(map(can_be_wired, (plain, shared, special))) == [True, False, False]


def count_during_forward(device="cpu"):
    model, counts = Layers(), []
    held = list(model.parameters())
    for layer in (*model.body[::2], model.head):
        layer.register_forward_hook(lambda *_: counts.append(count_in_flight(held)))
    with slow_weights():
        job_on(2, device).fit(model, loader(2))
    return counts[-4:]


def assert_each_layer_waits_for_its_own(counts):
    assert [sum(after_layer) for after_layer in zip(*counts, strict=True)] == [8, 6, 4, 2]


def test_forward_waits_only_for_the_weights_that_it_has_come_to(ranks):
    assert_each_layer_waits_for_its_own(ranks(2).run(count_during_forward))


def save_each_step(size, folder):
    saving = ModelCheckpoint(folder / str(size), "{step}", every_n_train_steps=1, save_top_k=-1)
    with slow_weights():
        job_on(size, callbacks=saving, enable_checkpointing=True).fit(Layers(), loader(size))


def test_a_checkpoint_has_the_new_weights(ranks, tmp_path):
    save_each_step(1, tmp_path)
    ranks(2).run(save_each_step, 2, tmp_path)
    want, got = (torch.load(tmp_path / size / "step=3.ckpt")["state_dict"] for size in "12")
    assert_same(got, want)


def fail_before_sending(reads_in, device="cpu"):
    def fail():
        if rank() and model.global_step == 2:
            raise RuntimeError("the kettle is empty")

    model, seen = Layers(), []
    override(model, **{reads_in: lambda *_: seen.append(total(model.parameters()))})
    noting = LambdaCallback(on_exception=lambda *_: seen.append(total(model.parameters())))
    job = job_on(2, device, callbacks=noting)
    with slow_weights(fail), pytest.raises(RuntimeError) as caught:
        job.fit(model, loader(2))
    assert job.strategy.model is model and not count_in_flight(model.parameters())  # the run has been wound up
    with slow_weights():
        job_on(2, device).fit(model, loader(2))
    return str(caught.value), all(one.isfinite() for one in seen)


def assert_the_fault_is_named(outcomes):
    (first, is_sound), _ = outcomes
    assert "rank 1 raised RuntimeError" in first and "the kettle is empty" in first and is_sound


@pytest.mark.parametrize("reads_in", ["lr_scheduler_step", "on_train_batch_start"])
def test_a_fault_while_weights_are_in_flight_is_named(ranks, reads_in):
    assert_the_fault_is_named(ranks(2).run(fail_before_sending, reads_in))


def stall_before_sending():
    def stall():
        if rank() and model.global_step == 2:
            while not find_team().monitor._faults:
                time.sleep(0.05)

    def read(*_):
        if model.global_step == 3:
            find_team().run.timeout = 1
        total(model.parameters())

    override(model := Layers(), lr_scheduler_step=read)
    with slow_weights(stall), pytest.raises(RankError) as caught:
        job_on(2).fit(model, loader(2))
    return str(caught.value)


def test_a_rank_that_never_sends_its_weights_is_named_with_its_stack(ranks):
    message, _ = ranks(2).run(stall_before_sending)
    assert "the timeout of 1 s" in message and "rank 1" in message and "in stall" in message


def fail_on_all_ranks(size):
    def fail(*_):
        if model.global_step == 3:
            time.sleep(0.1)  # a rank that leaves may cut off what it has sent
            raise KeyError

    override(model := Layers(), on_train_batch_start=fail)
    with slow_weights(), pytest.raises(KeyError):
        job_on(size).fit(model, loader(size))
    return model.state_dict()


def test_an_error_leaves_the_weights_of_the_last_step(ranks):
    assert_same(ranks(2).run(fail_on_all_ranks, 2), [fail_on_all_ranks(1)] * 2)
