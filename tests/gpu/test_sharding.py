"""The sharded optimizer's weights, which arrive over NCCL while the next step runs."""

import pytest
import torch

from tests.comm.test_owners import assert_owners_have_the_means
from tests.gpu.devices import host_waits
from tests.oracles import assert_same
from tests.trainer import test_weights_in_flight as in_flight
from tests.trainer.jobs import override
from tests.trainer.test_sharded_step import SHARDED, Text, fit
from tests.trainer.test_strategy import loader


def fit_on_gpu(size, make):
    (results, weights), counts = in_flight.fit_and_reach(size, make, device="cuda")
    return ([torch.as_tensor(one).cpu() for one in results], weights), counts


@pytest.mark.parametrize(("size", "make"), [(2, in_flight.an_extension_through_the_modules), (3, in_flight.writes)])
def test_code_finds_the_weights_of_one_process(gpus, float64, size, make):
    (results, weights), _ = in_flight.fit_and_reach(1, make)
    for got, counts in gpus(size).run(fit_on_gpu, size, make):
        assert_same(got, (list(map(torch.as_tensor, results)), weights))
        assert all(counts)


def test_forward_waits_only_for_the_weights_that_it_has_come_to(gpus):
    in_flight.assert_each_layer_waits_for_its_own(gpus(2).run(in_flight.count_during_forward, "cuda"))


def count_host_waits(hook):
    override(model := in_flight.Layers(), **{hook: lambda *_: None})
    with in_flight.slow_weights(), host_waits() as places:
        in_flight.job_on(2, "cuda").fit(model, loader(2))
    return len(places)


def test_the_host_waits_for_weights_that_were_left_in_flight(simulated_gpus):
    """The simulator has no streams on which to show the race that this prevents."""
    hooks = "on_train_batch_start", "on_train_batch_end"
    (in_forward, _), (in_the_step, _) = (simulated_gpus(2).run(count_host_waits, hook) for hook in hooks)
    assert in_forward > in_the_step


def test_a_sharded_step_sends_no_more_and_takes_no_more_rounds(gpus, float64):
    want, *_ = fit(1, None, Text, "dense", gradient_clip_val=0.1)
    plain, sharded = (
        gpus(2).run(fit, 2, {"bucket_size_mb": 25} | strategy, Text, "dense", accelerator="cuda", gradient_clip_val=0.1)
        for strategy in ({}, SHARDED)
    )
    for (weights, sent, rounds), (_, plain_sent, plain_rounds) in zip(sharded, plain, strict=True):
        assert_same(weights, want, 1e-9)
        assert sent <= 1.001 * plain_sent and rounds == plain_rounds


@pytest.mark.parametrize("reads_in", ["lr_scheduler_step", "on_train_batch_start"])
def test_a_fault_while_weights_are_in_flight_is_named(gpus, reads_in):
    in_flight.assert_the_fault_is_named(gpus(2).run(in_flight.fail_before_sending, reads_in, "cuda"))


@pytest.mark.parametrize("size", [2, 3])
def test_each_owner_gets_the_mean_of_its_spans(gpus, size):
    assert_owners_have_the_means(gpus(size), "cuda")
