"""A fault leaves NCCL kernels whose peers will never launch theirs."""

import contextlib
import gc
import logging.handlers
import re
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_ddpx.comm.watchdog import monitor
from tests.gpu.test_order import TINY, Halfway
from tests.oracles import assert_same
from tests.package import LambdaCallback, OnExceptionCheckpoint
from tests.ranks import rank
from tests.trainer.jobs import Regression, deal, own, steps_of, train_alone, trainer
from tests.trainer.launch import slurm_tasks


def fail_and_fit_again(failing, callback_waits=False):
    calls, records = [], logging.handlers.BufferingHandler(100)

    def run_out_of_memory(gradient):
        calls.append(1)
        if len(calls) == 3 and rank() in failing:
            raise torch.OutOfMemoryError("no room for 3 GiB")
        return gradient

    logging.getLogger("lightning_ddpx").addHandler(records)
    group, waiting = dist.group.WORLD, LambdaCallback(on_exception=lambda *_: torch.cuda.synchronize())
    dist.new_group()
    with pytest.raises(RuntimeError) as caught, mock.patch.object(monitor, "GRACE_SECONDS", 2.0):
        job = trainer(TINY, accelerator="cuda", callbacks=[waiting] if callback_waits else [])
        job.fit(Halfway(run_out_of_memory), own(deal((4, 4))))
    torch.cuda.synchronize()
    logging.getLogger("lightning_ddpx").removeHandler(records)

    trainer(TINY, accelerator="cuda").fit(model := Halfway(), own(deal((4, 4))))
    logged = "\n".join(record.getMessage() for record in records.buffer)
    return str(caught.value), logged, dist.group.WORLD is group, model.state_dict()


@pytest.mark.parametrize(("failing", "callback_waits"), [([1], False), ([0], True)])
def test_out_of_memory_on_one_rank_is_named_on_all_and_the_script_can_go_on(gpus, failing, callback_waits):
    results = gpus(2).run(fail_and_fit_again, failing, callback_waits)
    for error, logged, kept_group, weights in results:
        assert "no room for 3 GiB" in error and not kept_group
        assert "aborts NCCL" in logged and f"rank {failing[0]} raised OutOfMemoryError" in logged
        assert_same(weights, train_alone(Regression(0), steps_of(deal((4, 4)))))


def test_ranks_that_fail_at_one_point_keep_their_group(gpus):
    for _, logged, kept_group, weights in gpus(2).run(fail_and_fit_again, [0, 1]):
        assert kept_group and "aborts" not in logged
        assert_same(weights, train_alone(Regression(0), steps_of(deal((4, 4)))))


def fail_and_save(folder, has_batch_norm=False, fails_in="backward", gpu_is_stuck=False):
    def run_out_of_memory(*_):
        if model.global_step == 2 and rank():
            raise torch.OutOfMemoryError("no room")

    model = Regression(norm=has_batch_norm)
    if fails_in == "forward":
        model.body[0].register_forward_hook(run_out_of_memory)
    else:
        model.body[0].weight.register_hook(run_out_of_memory)
    gc.collect()  # a table that an earlier test has left would keep batch norm's rounds
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(monitor, "GRACE_SECONDS", 3.0))
        if gpu_is_stuck:  # the simulator finishes every kernel at once
            stack.enter_context(mock.patch("torch.Event", lambda _: mock.Mock(synchronize=lambda: time.sleep(9))))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        saving = {"callbacks": OnExceptionCheckpoint(folder), "enable_checkpointing": True, "default_root_dir": folder}
        with pytest.raises(RuntimeError, match="no room"):
            trainer(TINY, accelerator="cuda", sync_batchnorm=True, **saving).fit(model, own(deal((4, 4))))
    trainer(accelerator="cuda").fit(Regression(), own(deal((1, 1))))  # later tests need a group
    return [str(one.message) for one in caught if "NCCL was aborted" in str(one.message)]


def saved_weights(folder):
    return torch.load(folder / "on_exception.ckpt", map_location="cpu")["state_dict"]


def test_a_checkpoint_after_an_abort_holds_the_last_steps_weights(gpus, tmp_path):
    assert gpus(2).run(fail_and_save, tmp_path) == [[], []]
    assert_same(saved_weights(tmp_path), train_alone(Regression(0), steps_of(deal((2, 2))), epochs=1))


def test_a_host_that_is_blocked_in_batch_norm_is_freed_and_saves_with_a_warning(gpus, tmp_path):
    (warning,), _ = gpus(2).run(fail_and_save, tmp_path, has_batch_norm=True, fails_in="forward")
    model, steps = Regression(0, norm=True), [torch.cat(list(step.values())) for step in steps_of(deal((2, 2)))]
    train_alone(model, steps, lambda model, index, rows: model.losses(rows).mean(), epochs=1)
    want = dict(model.named_parameters())
    assert_same({name: saved_weights(tmp_path)[name] for name in want}, want)
    assert "batch norm statistics" in warning


def test_no_checkpoint_is_written_if_the_last_gradients_may_be_garbage(gpus, tmp_path):
    (warning,), _ = gpus(2).run(fail_and_save, tmp_path, gpu_is_stuck=True)
    assert "No checkpoint" in warning and not (tmp_path / "on_exception.ckpt").exists()


def test_a_job_whose_host_is_blocked_behind_a_bucket_ends_and_says_why(simulated_gpus, tmp_path):
    faults = {0: "block_in_backward", 1: "explode_in_backward"}
    with contextlib.ExitStack() as stack:
        tasks = slurm_tasks(stack, tmp_path, 2, faults=faults, strategy=TINY, accelerator="cuda", simulated=True)
        assert [task.ends_within(60) for task in tasks] == [1, 1]
        assert re.search("RankError: Rank 0 stops in .*: the kettle is empty", tasks[0].output), tasks[0].output


def dawdle_in_backward(gradient):
    time.sleep(4 * rank())
    return gradient


def fit_dawdling():
    trainer({"timeout": 1.5}, accelerator="cuda").fit(Halfway(dawdle_in_backward), own(deal((1, 1))))


def test_a_stuck_ranks_report_shows_its_autograd_thread(gpus):
    for message in gpus(2).errors(fit_dawdling):
        assert "in dawdle_in_backward" in message.partition("In an autograd thread")[2], message
