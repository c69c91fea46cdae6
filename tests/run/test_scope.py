"""A run without Lightning."""

import copy
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torchmetrics import SumMetric

from lightning_ddpx import all_gather_with_grad
from lightning_ddpx.comm.groups import connect, find_team
from lightning_ddpx.data.shares import Shares
from lightning_ddpx.run import metric_search
from lightning_ddpx.run.feeds.training import TrainingFeed
from lightning_ddpx.run.metric_search import MetricSearch
from lightning_ddpx.run.patches import extended, wrapped
from lightning_ddpx.run.scope import Scope
from tests.ranks import rank


def seen_by_others():
    team = find_team()
    gathered = all_gather_with_grad(torch.tensor([rank()])).tolist() if team.size > 1 else None
    return team.size, team.backend, team.timeout, gathered


def nest():
    team = connect()
    before, seen = {name: copy.copy(value) for name, value in vars(team).items() if type(value) is list}, []
    with Scope(team) as outer:
        outer.open("gloo", 41)
        item = None if rank() else ("a batch", 0, 0)
        source = SimpleNamespace(fetch=lambda: (item, True), shares=Shares([], "sequential", False, None))
        feed = TrainingFeed(team, outer.signals, outer.evenness, source, 0, bool)
        with outer.lockstep.training_step():
            outer.lockstep.vote_on_training_batch(feed)
            seen.append(seen_by_others())
            for inner in (Scope(team), Scope()):
                inner.open("auto", 42)
                seen.append(seen_by_others())
                inner.await_others()
                inner.finish()
            seen.append(seen_by_others())
    assert seen_by_others() == (2, "gloo", 41, [0, 1])  # calls after a run keep its backend and timeout
    assert before and all(vars(team)[name] == value for name, value in before.items())
    return seen


def test_scopes_nest_and_leave_nothing_behind(ranks):
    with_filler = 2, "gloo", 41, [0]
    assert ranks(2).run(nest) == [[with_filler, (2, "auto", 42, [0, 1]), (1, "auto", 42, None), with_filler]] * 2


def test_no_layer_can_assign_a_steps_state():
    team = find_team()
    for owner, name in [(team, "step"), (team, "backend"), (team, "overlapping"), (team.step, "is_filler")]:
        with pytest.raises(AttributeError):
            setattr(owner, name, None)


class Plain:
    def say(self):
        return "plain"


class Loud:
    def say(self):
        return super().say() + self.mark


def test_patches_nest_and_touch_one_object():
    one, other = Plain(), Plain()
    with extended(one, Loud, mark="!"):
        with extended(one, Loud, mark="?"), wrapped(one, "say", lambda say: say().upper()):
            assert (one.say(), other.say()) == ("PLAIN?", "plain")
        assert one.say() == "plain!"
    assert type(one) is Plain and not vars(one)


def test_a_method_that_was_set_on_the_object_runs_below_the_mixins():
    one = Plain()
    one.say = own = lambda: "own"
    with extended(one, Loud, mark="!"):
        assert one.say() == "own!"
    assert type(one) is Plain and vars(one) == {"say": own}


def test_the_search_for_metrics_is_repeated_only_when_they_may_have_changed():
    module, callback = nn.Sequential(nn.ModuleDict({"deep": SumMetric()})), Plain()
    callback.by_name, callback.outputs = {}, []
    search = MetricSearch(lambda: [module, callback])
    assert list(search.find()) == ["Sequential[0].0.deep"]

    callback.outputs.append(torch.ones(1))
    with mock.patch.object(metric_search, "own_children", side_effect=AssertionError("searched again")):
        assert len(search.find()) == 1
    callback.by_name["late"] = [SumMetric()]
    assert list(search.find()) == ["Sequential[0].0.deep", "Plain[0].by_name.late.0"]
    module[0]["deep"] = new = SumMetric()
    assert search.find()["Sequential[0].0.deep"] is new

    callback.outputs.append({"loss": torch.ones(1)})
    output = weakref.ref(callback.outputs[-1]["loss"])
    search.find()
    search.forget()
    callback.outputs.clear()
    assert output() is None and len(search.find()) == 2
