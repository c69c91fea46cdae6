"""What users of `ddp` rely on."""

import logging
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader

from tests.oracles import assert_same
from tests.package import DDPXStrategy, EarlyStopping, L, StochasticWeightAveraging, Tuner, needs_weight_averaging
from tests.ranks import rank
from tests.trainer.jobs import Regression, Validated, X, in_batches, sgd, train_alone, trainer


def loader(size=1, rows=24):
    return DataLoader(range(rows), batch_size=6 // size)


def job_of(size, **more):
    """Ours on the running ranks, or Lightning's single-device strategy as the oracle."""
    return trainer(None if size > 1 else "auto", **more)


def fit(size, make_callbacks=list, kind=Validated, **more):
    model, job = kind(), job_of(size, callbacks=make_callbacks(), **more)
    job.fit(model, loader(size), loader(size, 7))
    return model.state_dict(), job.global_step, job.callback_metrics["val_loss"]


def stop_early():
    return [EarlyStopping("val_loss", min_delta=0.05, patience=1)]


def average_weights():
    return [L.callbacks.WeightAveraging()]


def average_stochastically():
    return [StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1, device=None)]


class Quasi(Validated):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")


class Gan(Validated):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.generator = False, nn.Linear(4, 4)

    def training_step(self, rows, index):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with optimizer.toggle_model(sync_grad=index % 2 == 1):
                real = X[rows].requires_grad_()
                (slope,) = torch.autograd.grad(self.head(self.body(real)).sum(), real, create_graph=True)
                fake = F.softplus(sign * self.head(self.body(self.generator(X[rows]))))
                self.manual_backward(fake.mean() + slope.square().mean())
                if index % 2 == 1:
                    optimizer.step()
                    optimizer.zero_grad()

    def configure_optimizers(self):
        return sgd(self.generator.parameters()), sgd([*self.body.parameters(), *self.head.parameters()])


class Thaws(Validated):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)

    def training_step(self, rows, index):
        self.body.requires_grad_(self.global_step in (1, 2, 5))
        return super().training_step(rows, index)


def compiled():
    model = Validated()
    if not dist.is_initialized():  # the oracle. Under its own strategies, Lightning 2.4 cannot compile `self.log`
        model.log = torch.compiler.disable(model.log)
    return torch.compile(model, backend="aot_eager")


@pytest.mark.parametrize(
    "more",
    [
        {"make_callbacks": stop_early, "max_epochs": 20},
        pytest.param({"make_callbacks": average_weights}, marks=needs_weight_averaging),
        {"make_callbacks": average_stochastically, "max_epochs": 4},
        {"kind": Quasi, "max_epochs": 1},
        {"kind": Gan},
        {"kind": Thaws},
        {"kind": Thaws, "accumulate_grad_batches": 3},
        {"kind": compiled, "accumulate_grad_batches": 2},
        {"val_check_interval": 3, "max_steps": 7, "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
    ],
)
def test_it_does_what_one_device_does(ranks, more):
    assert_same(ranks(3).run(fit, 3, **more), [fit(1, **more)] * 3, 1e-9)


def validate_compiled():
    return trainer().validate(compiled(), loader(1, 7), verbose=False)


def test_a_compiled_step_may_log_on_one_rank(ranks):
    assert_same(ranks(1).run(validate_compiled), [trainer("auto").validate(Validated(), loader(1, 7))], 1e-6)


def fit_in_bfloat16(size):
    torch.set_default_dtype(torch.float32)
    return fit(size, precision="bf16-mixed")


def test_bf16_mixed(ranks):
    first, second = ranks(2).run(fit_in_bfloat16, 2)
    assert_same(first, second, 0)
    assert_same(first, fit_in_bfloat16(1), 0.02)


def fit_twice_and_test(size):
    model, job = Validated(), job_of(size)
    job.fit(model, loader(size))
    job.fit_loop.max_epochs = 3
    job.fit(model, loader(size))
    assert job.model is model
    return model.state_dict(), job.test(model, loader(size, 7), verbose=False)


def test_fit_twice_then_test(ranks):
    assert_same(ranks(2).run(fit_twice_and_test, 2), [fit_twice_and_test(1)] * 2)


class Tunable(Regression):
    lr = 0.1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def find_learning_rate(folder):
    model, job = Tunable(), trainer(default_root_dir=folder, max_epochs=8)
    Tuner(job).lr_find(model, loader(2), num_training=30)
    job.fit(model, loader(2))
    return model.lr, model.state_dict()


def test_the_learning_rate_finder(ranks, tmp_path):
    (rate, weights), second = ranks(2).run(find_learning_rate, tmp_path)
    assert rate != Tunable.lr
    assert_same(second, (rate, weights), 0)
    model = Regression(0)
    assert_same(
        weights,
        train_alone(model, in_batches(range(24), 6), epochs=8, optimizer=torch.optim.SGD(model.parameters(), rate)),
    )


def save_or_resume(size, path, resume):
    torch.set_default_dtype(torch.float32)
    model, job = Regression(norm=True), trainer(sync_batchnorm=True, precision="64-true", max_epochs=1 + resume)
    job.fit(model, loader(size), ckpt_path=path if resume else None)
    job.save_checkpoint(path)


def test_a_checkpoint_resumes_on_other_ranks_and_loads_into_the_plain_model(ranks, tmp_path):
    ranks(2).run(save_or_resume, 2, path := tmp_path / "last.ckpt", resume=False)
    ranks(3).run(save_or_resume, 3, path, resume=True)
    torch.set_default_dtype(torch.float32)
    want = train_alone(Regression(0, norm=True).double(), in_batches(range(24), 6))
    assert_same(torch.load(path, weights_only=True)["state_dict"], want)


def fit_and_listen(arguments):
    model = Regression()
    with mock.patch.object(logging.getLogger(f"{L.__name__}.utilities.rank_zero"), "info") as info:
        trainer(DDPXStrategy(**arguments)).fit(model, loader(2))
    return [call.args[0] for call in info.call_args_list if call.args[0].startswith("ddpx")], model.state_dict()


def test_the_arguments_of_ddp_are_mapped_and_one_line_says_what_runs(ranks):
    needless = {"find_unused_parameters": False, "static_graph": True, "gradient_as_bucket_view": True}
    arguments = {"process_group_backend": "gloo", "bucket_cap_mb": 1e-4, "timeout": timedelta(seconds=60)} | needless
    ((line,), weights), (nothing, _) = ranks(2).run(fit_and_listen, arguments)
    assert "backend=gloo, grad_sync=overlapped, buckets=2" in line and not nothing
    assert_same(weights, train_alone(Regression(0), in_batches(range(24), 6)))

    hooked = {"ddp_comm_hook": default_hooks.allreduce_hook, "ddp_comm_wrapper": default_hooks.fp16_compress_wrapper}
    (_, compressed), (_, other) = ranks(2).run(fit_and_listen, hooked)
    assert_same(compressed, other, 0)
    assert 1e-8 < (compressed["head.weight"] - weights["head.weight"]).abs().max() < 1e-2


@pytest.mark.parametrize(
    "arguments",
    [
        {"bucket_size": 5},
        {"device_ids": [0]},
        {"backend": "mpi"},
        {"process_group_backend": "ucc"},
        {"backend": "shm", "process_group_backend": "nccl"},
        {"bucket_cap_mb": 5, "bucket_size_mb": 6},
        {"grad_sync": "async"},
        {"timeout": 0},
        {"broadcast_buffers": "no"},
        {"model_averaging_period": 4},
        {"ddp_comm_state": object()},
        {"check_replicas_every_n_steps": -1},
    ],
)
def test_what_is_unknown_or_unsupported_raises(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        DDPXStrategy(**arguments)


def use_collectives():
    job = trainer()
    job.fit(model := Regression(), loader(3))
    strategy, mine = job.strategy, partial(torch.tensor, rank() + 1)
    return [
        [
            strategy.reduce(mine() ** 2, reduce_op=op).item()
            for op in ("mean", "sum", "max", torch.distributed.ReduceOp.MIN)
        ],
        [strategy.reduce_boolean_decision(rank() == 1, all=everyone) for everyone in (True, False)],
        [strategy.broadcast(f"from {rank()}" * times, src=2) for times in (1, 9999)],
        [model.all_gather(one).tolist() for one in (mine(), mine()[None], torch.arange(rank()))],
    ]


def test_the_collectives_of_a_strategy(ranks):
    gathered = [[1, 2, 3], [[1], [2], [3]], [[0, 0, 1]]]
    assert (
        ranks(3).run(use_collectives)
        == [[[14 / 3, 14, 9, 1], [False, True], ["from 2", "from 2" * 9999], gathered]] * 3
    )


class Drifts(L.Callback):
    def on_train_batch_end(self, job, model, *_):
        if job.global_step == 3 and rank() == 2:
            model.head.weight.data[0, 1] += 1e-15


def fit_with_checks(callbacks):
    trainer({"check_replicas_every_n_steps": 2}, callbacks=callbacks).fit(Regression(), loader(3))


def test_the_check_of_replicas_names_the_parameter(ranks):
    ranks(3).run(fit_with_checks, [])
    assert all("head.weight on rank 2 differs" in message for message in ranks(3).errors(fit_with_checks, [Drifts()]))


def fail_then_fit():
    model = Regression()
    model.on_train_batch_end = lambda *_: 1 / (rank() - 1)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        trainer().fit(model, loader(2))
    trainer().fit(model := Regression(), loader(2))
    return model.state_dict()


def test_a_script_may_catch_a_failure_and_go_on(ranks):
    assert_same(ranks(2).run(fail_then_fit), [train_alone(Regression(0), in_batches(range(24), 6))] * 2)
