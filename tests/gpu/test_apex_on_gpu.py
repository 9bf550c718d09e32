"""The apex recipe with its networks on the device."""

import pytest
import torch
import toys

from rungway.rl import QAgent
from rungway.trainers.recipes.agents.acting import Actor, blank_unroll
from rungway.trainers.recipes.agents.environments import GymEnvironments
from rungway.trainers.recipes.apex.learning import QLearner

PARAMS = {"lr": 0.02, "width": 8, "depth": 1, "optimizer": "sgd", "batch_size": 16}
PARAMS |= {"min_replay_size": 1, "samples_per_insert": 3, "target_period": 2, "replay_size": 500}


@pytest.mark.parametrize(("kind", "policy"), [("discrete", "mlp"), ("image", "cnn")])
def test_updates_are_the_cpus_and_wait_for_nothing(gpu, kind, policy):
    params = PARAMS | {"kind": kind}
    env = toys.toy(params)
    here, there = (
        QAgent(env.observation_space, env.action_space, params, policy, device=device)
        for device in ("cpu", "cuda")
    )
    there.model.load_state_dict(here.model.state_dict())
    plain, learner = (QLearner(agent, params, (0,)) for agent in (here, there))
    unroll = blank_unroll(here, 7, 4, has_last_outputs=True)
    Actor(there, GymEnvironments("toys:toy", params, 4), 0).fill(unroll, 0)
    plain.learn(unroll)
    learner.accept(unroll)
    with gpu.no_waits():
        learner.catch_up()
    assert learner.version == 4
    tolerance = 5e-3 if policy == "cnn" else 1e-4  # Convolutions may use TF32.
    own, theirs = (each.state() for each in (learner, plain))
    pairs = [(own["target"], theirs["target"]), (there.model.state_dict(), here.model.state_dict())]
    for pair in [*pairs, (own["replay"]["priorities"], theirs["replay"]["priorities"])]:
        torch.testing.assert_close(*pair, check_device=False, rtol=0, atol=tolerance)
