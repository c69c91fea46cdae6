"""A fault leaves NCCL kernels whose peers will never launch theirs."""

import contextlib
import logging.handlers
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint

from lightning_ddpx.comm.watchdog import monitor
from tests.gpu.test_order import TINY, Halfway
from tests.oracles import assert_same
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


def fail_and_save(folder, has_batch_norm, gpu_is_stuck):
    def run_out_of_memory(gradient):
        if model.global_step == 2 and rank():
            raise torch.OutOfMemoryError("no room")
        return gradient

    model = Regression(norm=has_batch_norm)
    model.body[0].weight.register_hook(run_out_of_memory)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(monitor, "GRACE_SECONDS", 2.0))
        if gpu_is_stuck:  # the simulator finishes every kernel at once
            stack.enter_context(mock.patch("torch.Event", lambda _: mock.Mock(synchronize=lambda: time.sleep(9))))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        job = trainer(
            TINY,
            accelerator="cuda",
            sync_batchnorm=True,
            callbacks=OnExceptionCheckpoint(folder),
            enable_checkpointing=True,
            default_root_dir=folder,
        )
        with pytest.raises(RuntimeError, match="no room"):
            job.fit(model, own(deal((4, 4))))
    trainer(accelerator="cuda").fit(Regression(), own(deal((1, 1))))  # later tests need a group
    return [str(one.message) for one in caught if "NCCL was aborted" in str(one.message)]


def test_a_checkpoint_after_an_abort_holds_the_last_steps_weights(gpus, tmp_path):
    assert gpus(2).run(fail_and_save, tmp_path, False, False) == [[], []]
    want = train_alone(Regression(0), steps_of(deal((2, 2))), epochs=1)
    assert_same(torch.load(tmp_path / "on_exception.ckpt", map_location="cpu")["state_dict"], want)


@pytest.mark.parametrize(("gpu_is_stuck", "words"), [(False, "batch norm statistics"), (True, "No checkpoint")])
def test_what_an_abort_may_have_damaged_is_not_saved_in_silence(gpus, tmp_path, gpu_is_stuck, words):
    (warning,), _ = gpus(2).run(fail_and_save, tmp_path, True, gpu_is_stuck)
    assert words in warning and (tmp_path / "on_exception.ckpt").exists() != gpu_is_stuck


def test_a_rank_whose_host_is_blocked_behind_a_bucket_is_ended_and_says_why(simulated_gpus, tmp_path):
    faults = {0: "block_in_backward", 1: "explode_in_backward"}
    with contextlib.ExitStack() as stack:
        tasks = slurm_tasks(stack, tmp_path, 2, faults=faults, strategy=TINY, accelerator="cuda", simulated=True)
        assert [task.ends_within(60) for task in tasks] == [1, 1]
        assert "Rank 0 is ended: rank 1 raised ValueError: the kettle is empty" in tasks[0].output, tasks[0].output
        assert "In an autograd thread" in tasks[0].output


def dawdle_in_backward(gradient):
    time.sleep(4 * rank())
    return gradient


def fit_dawdling():
    trainer({"timeout": 1.5}, accelerator="cuda").fit(Halfway(dawdle_in_backward), own(deal((1, 1))))


def test_a_stuck_ranks_report_shows_its_autograd_thread(gpus):
    for message in gpus(2).errors(fit_dawdling):
        assert "in dawdle_in_backward" in message.partition("In an autograd thread")[2], message
