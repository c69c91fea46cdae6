"""Runs within runs, runs after faults, and a strategy that is used outside of one."""

import contextlib
import copy
import os
import pickle
import signal
import time
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning_ddpx import DistributedDataParallel, RankError, all_gather_with_grad
from lightning_ddpx.comm.watchdog import monitor
from tests.oracles import assert_same, gradients
from tests.package import LambdaCallback, OnExceptionCheckpoint, SIGTERMException, StepProfiler
from tests.ranks import Ranks, rank
from tests.trainer.jobs import Regression, Validated, X, deal, in_batches, own, sgd, steps_of, train_alone, trainer
from tests.trainer.test_shards import SHARDED, Coded
from tests.trainer.test_strategy import loader

UNEVEN = deal((3, 1))
GLOO = {"backend": "gloo"}


def trained_evenly():
    return train_alone(Regression(0), in_batches(range(24), 6))


class Counts(Validated):
    def __init__(self, seed=None):
        super().__init__(seed)
        self.rows, self.gathered = SumMetric(), []

    def training_step(self, rows, index):
        self.rows.update(len(rows))
        self.gathered += all_gather_with_grad(rows).tolist()
        self.log("logged", float(len(rows)), sync_dist=True, reduce_fx="sum", on_step=False, on_epoch=True)
        return super().training_step(rows, index)

    def on_train_epoch_end(self):
        self.log("counted", self.rows.compute(), sync_dist=True)


def fit_with_hook(hook, options):
    """The hook runs in every step, also where rank 1 is a filler."""
    model = Counts()
    job = trainer(options, callbacks=LambdaCallback(on_train_batch_start=lambda *_: hook(model)), max_epochs=1)
    job.fit(model, own(UNEVEN))
    return model.state_dict(), model.gathered, [job.callback_metrics[key].item() for key in ("logged", "counted")]


def fit_without_hook():
    steps = steps_of(UNEVEN)
    rows = [row for step in steps for batch in step.values() for row in batch.tolist()]
    return train_alone(Regression(0), steps, epochs=1), rows, [float(len(rows))] * 2


def fit_around_probes(options, inner):
    probes = []

    def probe(outer):
        model, job = Counts(), trainer(inner)
        model.on_train_start = lambda: outer.log("told", 1.0, sync_dist=True)
        job.fit(model, loader(2))
        probes.append((model.state_dict(), job.callback_metrics["logged"].item(), "told" in job.callback_metrics))

    return fit_with_hook(probe, options), probes


@pytest.mark.parametrize(("options", "inner"), [({}, {}), ({}, GLOO), (GLOO, {})])
def test_a_hook_may_fit_with_another_trainer(ranks, options, inner):
    want = fit_without_hook(), [(trained_evenly(), 24.0, False)] * 3
    assert_same(ranks(2).run(fit_around_probes, options, inner), [want] * 2)


class Probe(Regression):
    """Trains a head of its own on another model's features, whose gradient it computes but does not use."""

    def __init__(self, encoder):
        super().__init__(seed=0)
        self.encoder = encoder

    def forward(self, rows):
        return self.head(self.encoder.body(X[rows])).squeeze(1)

    def configure_optimizers(self):
        return sgd(self.head.parameters())

    def on_train_batch_end(self, *_):
        self.last_gradient = self.encoder.body[0].weight.grad.clone()
        self.encoder.zero_grad()


def share_the_model(how, options):
    def probe(job, model):
        if job.current_epoch:
            return
        model.zero_grad()
        if how == "fit":
            inner = Probe(model)
            trainer(options, sync_batchnorm=True, max_epochs=1).fit(inner, own(UNEVEN))
            found.append(inner.last_gradient)
        else:
            wrapper = DistributedDataParallel(model if how == "whole" else model.body)
            model.body(X[rank() :: 2]).sin().sum().backward()
            found.append(model.body[0].weight.grad.clone())
            wrapper.close()

    model, found = Regression(norm=True), []
    trainer(options, sync_batchnorm=True, callbacks=LambdaCallback(on_train_epoch_end=probe)).fit(model, own(UNEVEN))
    return dict(model.named_parameters()), found[0]


def over_all_rows(model, index, batches):
    return model.losses(torch.cat(list(batches.values()))).mean()


@pytest.mark.parametrize(("how", "options"), [("fit", {}), ("fit", GLOO), ("whole", SHARDED), ("part", GLOO)])
def test_a_second_trainer_or_wrapper_may_hold_the_running_model(ranks, how, options):
    steps, halfway, model = steps_of(UNEVEN), Regression(0, norm=True), Regression(0, norm=True)
    train_alone(model, steps, over_all_rows)
    train_alone(halfway, steps, over_all_rows, epochs=1)
    if how == "fit":
        probe = Probe(halfway)
        train_alone(probe, steps[:-1], over_all_rows, epochs=1, optimizer=probe.configure_optimizers())
        halfway.zero_grad()
        over_all_rows(probe, 0, steps[-1]).backward()
    else:
        (halfway.body(X).sin().sum() / 2).backward()
    want = dict(model.named_parameters()), halfway.body[0].weight.grad
    assert_same(ranks(2).run(share_the_model, how, options), [want] * 2, 1e-9)


def weigh_a_shared_layer():
    torch.manual_seed(0)
    shared, found = nn.Linear(4, 4), []
    wrappers = [DistributedDataParallel(nn.Sequential(shared, nn.Linear(4, 1))) for _ in range(2)]

    def use_both(_):
        shared.zero_grad()
        shared(X[rank()]).sum().backward()
        found.append(shared.weight.grad[0].clone())

    fit_with_hook(use_both, {})
    for wrapper in wrappers:
        wrapper.close()
    return found


def test_a_parameter_of_two_wrappers_is_weighed_once(ranks):
    assert_same(ranks(2).run(weigh_a_shared_layer), [[X[:2].mean(0), X[0], X[0]]] * 2)


def fail_on_rank_one(options=None):
    model, job = Regression(), trainer(options)
    model.on_train_batch_end = lambda *_: 1 / (rank() - 1)
    with pytest.raises((ZeroDivisionError, RankError), match="division by zero"):
        job.fit(model, loader(2))
    return job


def fit_around_failures(options):
    return fit_with_hook(lambda _: fail_on_rank_one(), options)


@pytest.mark.parametrize("options", [SHARDED, GLOO])
def test_a_run_goes_on_after_one_inside_it_has_failed(ranks, options):
    assert_same(ranks(2).run(fit_around_failures, options), [fit_without_hook()] * 2)


def fail_before_the_ranks_have_met_again():
    def fail_twice(_):
        fail_on_rank_one()
        if rank() == 1:
            raise FloatingPointError("the second fault")

    with pytest.raises((FloatingPointError, RankError), match="the second fault"):
        fit_with_hook(fail_twice, {})
    return fit_with_hook(lambda _: None, {})


def test_a_second_fault_reaches_all_ranks_and_their_next_runs_belong_together(ranks):
    assert_same(ranks(2).run(fail_before_the_ranks_have_met_again), [fit_without_hook()] * 2)


def terminate_within(folder):
    def probe(*_):
        model = Regression()
        model.on_train_batch_end = lambda *_: rank() and os.kill(os.getpid(), signal.SIGTERM)
        trainer().fit(model, loader(2))

    callbacks = [LambdaCallback(on_train_epoch_end=probe), OnExceptionCheckpoint(folder)]
    with pytest.raises(SIGTERMException):
        trainer(SHARDED, callbacks=callbacks, enable_checkpointing=True, default_root_dir=folder).fit(
            Regression(), loader(2)
        )


def test_sigterm_in_a_nested_run_lets_the_outer_save_all_its_shards(ranks, tmp_path):
    ranks(2).run(terminate_within, tmp_path)
    assert len(torch.load(tmp_path / "on_exception.ckpt")["optimizer_states"][0]["state"]) == 4


def fit_and_test_within():
    def test(job, model):
        state = copy.copy(job.state)
        scores.append(job.test(model, loader(2, 7), verbose=False)[0]["val_loss"])
        job.state = state

    model, scores = Validated(), []
    trainer(callbacks=LambdaCallback(on_train_end=test)).fit(model, loader(2))
    return model.state_dict(), scores[0]


def test_a_hook_may_start_its_own_trainer_again(ranks):
    model = Regression(0)
    want = train_alone(model, in_batches(range(24), 6)), model.losses(torch.arange(7)).mean().item()
    assert_same(ranks(2).run(fit_and_test_within), [want] * 2)


def fit_around_a_wrapper(outer, inner):
    found = []

    def use_a_wrapper(_):
        torch.manual_seed(0)
        with contextlib.closing(DistributedDataParallel(nn.Linear(4, 1), backend=inner)) as wrapper:
            wrapper(X[rank()]).sum().backward()
            found.append((wrapper.backend, gradients(wrapper.module)["weight"][0]))

    return fit_with_hook(use_a_wrapper, {"backend": outer}), found


@pytest.mark.parametrize(("outer", "inner"), [("gloo", "auto"), ("auto", "gloo"), ("gloo", "shm")])
def test_a_second_wrapper_gets_its_backend_and_fillers_count_in_neither(ranks, outer, inner):
    for result, found in ranks(2).run(fit_around_a_wrapper, outer, inner):
        assert_same(result, fit_without_hook())
        assert {backend for backend, _ in found} == {outer if inner == "auto" else inner}
        assert_same([gradient for _, gradient in found], [X[:2].mean(0), X[0], X[0]])


def use_collectives_after_a_failure(options, folder):
    job = fail_on_rank_one(options)
    time.sleep(0.2 * rank())
    if rank() == 0 or options == SHARDED:
        job.save_checkpoint(folder / "rescued.ckpt")
    strategy, mine = job.strategy, torch.tensor(rank() + 1.0)
    gathered, word = strategy.all_gather(mine).tolist(), strategy.broadcast(f"from {rank()}", 1)
    state = torch.load(folder / "rescued.ckpt")["optimizer_states"][0]["state"]
    return gathered, word, strategy.reduce(mine, reduce_op="sum").item(), len(state)


@pytest.mark.parametrize("options", [GLOO, SHARDED])
def test_collectives_and_checkpoints_span_the_ranks_after_a_caught_error(ranks, options, tmp_path):
    assert ranks(2).run(use_collectives_after_a_failure, options, tmp_path) == [([1, 2], "from 1", 3, 4)] * 2


def reduce_while_failing():
    def reduce(job, *_):
        with pytest.warns(UserWarning, match=f"on rank {rank()} gives only that rank's own values"):
            totals.append(job.strategy.reduce(torch.ones(()), reduce_op="sum").item())

    model, totals = Regression(), []
    model.on_train_batch_end = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer(callbacks=LambdaCallback(on_exception=reduce)).fit(model, loader(2))
    return totals


def test_a_reduce_in_on_exception_waits_for_nobody_and_says_so(ranks):
    assert ranks(2).run(reduce_while_failing) == [[1], [1]]


def outlive_a_killed_rank(folder):
    monitor.CHECK_SECONDS, monitor.GRACE_SECONDS = 0.2, 2.0
    model, job = Regression(), trainer()
    model.on_train_batch_end = lambda *_: rank() and os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RankError, match="rank 1 has exited"):
        job.fit(model, loader(2))
    job.save_checkpoint(folder / "rescued.ckpt")
    with pytest.raises(RankError) as raised:
        job.strategy.reduce(torch.ones(()))
    (folder / "error").write_text(str(raised.value))


def test_after_a_rank_was_killed_a_script_can_save_and_a_reduce_names_the_rank(tmp_path):
    with pytest.raises(EOFError):  # from rank 1, once rank 0 has answered
        Ranks(2).run(outlive_a_killed_rank, tmp_path)
    assert "rank 1 has exited" in (tmp_path / "error").read_text()
    assert torch.load(tmp_path / "rescued.ckpt")["global_step"] == 1


def fit_in_new_groups(options, late_rank, fails):
    number, weights = rank(), []
    for _ in range(2):
        if fails:
            fail_on_rank_one(options)
        wrapper = DistributedDataParallel(nn.Linear(1, 1))  # it lives on, and must not keep the old group alive
        dist.barrier()
        time.sleep(0.3 if number == late_rank else 0)
        dist.destroy_process_group()
        trainer(options, devices=2).fit(model := Regression(number), loader(2))
        weights.append(model.state_dict())
    wrapper.close()
    return weights


@pytest.mark.parametrize(("options", "late_rank", "fails"), [({}, 0, False), ({}, 1, True), (GLOO, None, True)])
def test_a_fit_may_follow_destroy_process_group(options, late_rank, fails):
    job = Ranks(2)
    weights = job.run(fit_in_new_groups, options, late_rank, fails)
    job.stop()
    assert_same(weights, [[trained_evenly()] * 2] * 2)


def set_up_before_a_model():
    job = trainer(GLOO)
    job.strategy.setup_environment()
    told = job.strategy.broadcast(rank() + 7), job.strategy.resolved_backend == "gloo"
    model = Regression()
    model.on_train_epoch_start = job.strategy.setup_environment
    job.fit(model, loader(2))
    del model.on_train_epoch_start
    job.strategy.setup_environment()
    pickle.dumps(job.strategy)
    return told, model.state_dict(), changes_to(job)


def test_setup_environment_works_without_a_run(ranks):
    assert_same(ranks(2).run(set_up_before_a_model), [((7, True), trained_evenly(), [])] * 2)


def load_after_a_fit(size, strategy, folder):
    model = Coded({} if size > 1 else None)
    job = trainer(strategy if size > 1 else "auto", max_epochs=1)
    job.fit(model, loader(size))
    job.save_checkpoint(path := folder / f"{size}.ckpt")
    job.optimizers[0].state.clear()
    job.strategy.load_optimizer_state_dict(torch.load(path))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    job.optimizers[0].step()
    return model.state_dict()


@pytest.mark.parametrize("strategy", [{}, SHARDED])
def test_load_optimizer_state_dict_works_after_a_fit(ranks, strategy, tmp_path):
    want = load_after_a_fit(1, None, tmp_path)
    assert_same(ranks(2).run(load_after_a_fit, 2, strategy, tmp_path), [want] * 2, 1e-9)


PARTS = [
    "_data_connector",
    "_logger_connector",
    "_signal_connector",
    "precision_plugin",
    "fit_loop.epoch_loop",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.automatic_optimization",
    "fit_loop.epoch_loop.val_loop",
    "validate_loop",
    "predict_loop",
]


def changes_to(job):
    """The parts that have a class or an attribute which those of a new Trainer lack."""
    new = trainer()
    parts = [(path, attrgetter(path)(job), attrgetter(path)(new)) for path in PARTS]
    changed = [path for path, one, other in parts if type(one) is not type(other) or vars(one).keys() - vars(other)]
    return changed + ["save_checkpoint"] * ("save_checkpoint" in vars(job))


def run_everything(fails):
    model, during = Counts(), []
    watch = LambdaCallback(on_validation_start=lambda job, _: during.extend(changes_to(job)) or 1 / (not fails))
    job, attributes = trainer(SHARDED, callbacks=[watch, StepProfiler()], num_sanity_val_steps=0), set(vars(model.rows))
    with pytest.raises((ZeroDivisionError, RankError)) if fails else contextlib.nullcontext():
        job.fit(model, DataLoader(range(5)), DataLoader(range(5)))
        job.predict(model, DataLoader(range(5)))
    return set(during), changes_to(job), set(vars(model.rows)) - attributes, job.model is model


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_puts_everything_back(ranks, fails):
    assert ranks(2).run(run_everything, fails) == [({*PARTS, "save_checkpoint"}, [], set(), True)] * 2
