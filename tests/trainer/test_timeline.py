"""The rounds of a step, as docs/design.md counts them."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_ddpx.comm.groups import find_team
from tests.ranks import rank
from tests.trainer.jobs import Validated, deal, own, trainer


class Logs(Validated):
    skips = False

    def training_step(self, rows, index):
        self.log("rows", float(len(rows)), sync_dist=True)
        return None if self.skips and rank() else super().training_step(rows, index)


def count_rounds(strategy=None, counts=(4, 4), skips=False, has_buffer=False, hook="on_train_batch_end"):
    model, rounds = Logs(), []
    model.skips = skips
    if has_buffer:
        model.register_buffer("scale", torch.ones(1))
    note = LambdaCallback(**{hook: lambda *_: rounds.append(find_team().control.rounds)})
    trainer(strategy, callbacks=note, max_epochs=1).fit(model, own(deal(counts)), own(deal(counts)))
    return rounds[-1] - rounds[-2]


@pytest.mark.parametrize(
    ("settings", "rounds"),
    [
        ({}, 3),
        ({"has_buffer": True}, 4),
        ({"strategy": {"shard_optimizer": True}}, 5),
        ({"strategy": {"shard_optimizer": True, "backend": "gloo"}}, 4),
        ({"counts": (4, 1)}, 4),
        ({"skips": True}, 5),
        ({"hook": "on_validation_batch_end"}, 2),
    ],
)
def test_a_step_has_this_many_rounds(ranks, settings, rounds):
    assert ranks(2).run(count_rounds, **settings) == [rounds] * 2
