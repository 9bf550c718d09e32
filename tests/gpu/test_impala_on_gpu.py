"""The impala recipe with its policy on the device."""

import copy
import math

import pytest
import torch
import toys
from local import Local

from rungway.rl import Agent
from rungway.trainers.recipes.agents.acting import Actor, blank_unroll
from rungway.trainers.recipes.agents.environments import GymEnvironments
from rungway.trainers.recipes.impala.learning import VTraceLearner as Learner

pytestmark = pytest.mark.slow

SMALL = {"lr": 0.02, "width": 8, "depth": 1, "envs": 8, "unroll": 5, "entropy_weight": 0}


class OnGpu(Local):
    def __init__(self, folder, params, recipe, **changes):
        changes = {"metric": "return", "mode": "max", "limits": {}} | changes
        super().__init__(folder, params=SMALL | params, trial={"recipe": recipe}, **changes)

    def job(self, stop_step):
        return super().job(stop_step) | {"resources": {"cpus": 1, "gpus": 1}}


@pytest.fixture
def no_waits(gpu, monkeypatch):
    learn = Learner.learn

    def guarded(learner, unroll):
        assert all(weight.is_cuda for weight in learner.optimizer.param_groups[0]["params"])
        with gpu.no_waits():
            learn(learner, unroll)

    monkeypatch.setattr(Learner, "learn", guarded)


@pytest.mark.parametrize(
    ("kind", "policy"),
    [("box", "mlp"), ("multi", "mlp"), ("image", "cnn"), ("discrete", "toys:OwnPolicy")],
)
def test_an_update_is_the_cpus_and_waits_for_nothing(gpu, kind, policy):
    params = SMALL | {"kind": kind, "optimizer": "sgd", "reward_scale": 2}
    env = toys.toy(params)
    here, there = (
        Agent(env.observation_space, env.action_space, params, policy, device=device)
        for device in ("cpu", "cuda")
    )
    there.model.load_state_dict(copy.deepcopy(here.model.state_dict()))
    plain, learner, unroll = Learner(here, params), Learner(there, params), blank_unroll(here, 7, 8)
    Actor(here, GymEnvironments("toys:toy", params, 8), 0).fill(unroll, 0)
    for _ in range(2):
        plain.learn(unroll)
        with gpu.no_waits():
            learner.learn(unroll)
    tolerance = 5e-3 if policy == "cnn" else 1e-4  # Convolutions may use TF32.
    states = there.model.state_dict(), here.model.state_dict()
    torch.testing.assert_close(*states, check_device=False, rtol=0, atol=tolerance)
    assert learner.take_means() == pytest.approx(plain.take_means(), rel=10 * tolerance)


def test_a_divergence_is_noticed_and_leaves_the_weights_finite(gpu):
    params = SMALL | {"kind": "nan"}
    env = toys.toy(params)
    agent = Agent(env.observation_space, env.action_space, params, device="cuda")
    learner, unroll = Learner(agent, params), blank_unroll(agent, 5, 8)
    Actor(agent, GymEnvironments("toys:toy", params, 8), 0).fill(unroll, 0)
    with gpu.no_waits():
        learner.learn(unroll)
    assert learner.has_diverged and math.isnan(learner.take_means()["value_loss"])
    assert all(weight.isfinite().all() for weight in agent.model.parameters())


def test_it_learns_through_a_pause_and_a_clone(no_waits, tmp_path):
    scheduler = {"name": "pbt", "population": 2, "interval": 1, "mutate": "x"}
    recipe = {"env": "toys:toy", "frames": 800, "episodes": 32}
    params = {"kind": "discrete", "discount": 0, "envs": 64, "unroll": 3, "lr": 0.05}
    local = OnGpu(tmp_path, params, recipe, scheduler=scheduler)
    local.train(1, 2)
    local.clone(lr=0.1)
    metrics = local.train(3)
    assert local.outcomes == ["reached"] * 3, local.endings
    assert metrics[3]["return"] > 3.3


def test_it_beats_a_frozen_opponent_of_a_league(no_waits, tmp_path):
    league = {"name": "league", "population": 3, "interval": 2, "mutate": "x"}
    changes, game = {"scheduler": league, "metric": "rating"}, {"game": "toys:Bidding"}
    weak = OnGpu(tmp_path, {"lr": 0.0, "width": 3}, game | {"frames": 1, "episodes": 2}, **changes)
    weak.attempts = 9
    weak.train(2)
    assert weak.outcomes == ["reached"], weak.endings
    name = weak.saved["checkpoint"]["name"]
    opponent = {"trial": 7, "step": 2, "params": weak.params, "checkpoint": name, "share": 1.0}
    params = {"envs": 64, "unroll": 2, "lr": 0.1}
    local = OnGpu(tmp_path, params, game | {"frames": 300, "episodes": 60}, **changes)
    local.runner.run(local.job(6) | {"opponents": [opponent], "start_step": 4})
    assert local.outcomes == ["reached"], local.endings
    (match,) = local.reports[-1]["matches"]
    assert match["wins"] > 30 and match["losses"] < 4
