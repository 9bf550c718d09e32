"""Central inference on real ranks, in environments that show what was done in them."""

import itertools

import gymnasium
import numpy as np
import torch
import torch.distributed as dist
from gymnasium import spaces

from rungway.rl import Agent
from rungway.trainers.recipes.agents.acting import Actor, blank_unroll
from rungway.trainers.recipes.agents.central import CentralInference, EnvironmentServer
from rungway.trainers.recipes.agents.environments import GymEnvironments
from rungway.trainers.recipes.impala.learning import VTraceLearner

ENVS, MOVES = 2, 4


class Echo(gymnasium.Env):
    """Shows its rank, the time and the last action. The action of the time's number is masked."""

    observation_space = spaces.Dict(view=spaces.Box(0, 99, (3,)), action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def __init__(self, params):
        pass

    def _seen(self, action):
        view = np.array([dist.get_rank(), self.time, action], np.float32)
        return {"view": view, "action_mask": np.int8(np.arange(3) != self.time % 3)}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._seen(0), {}

    def step(self, action):
        assert action != self.time % 3
        self.time += 1
        return self._seen(action), 10.0 * dist.get_rank() + action, self.time == 5, False, {}


def played(steps):
    """Return the unrolls that rank 0 learnt from, and how often this rank ran the policy."""
    envs = GymEnvironments(f"{__name__}:Echo", {}, ENVS)
    torch.manual_seed(0)
    agent, calls, unrolls = Agent(envs.observation_space, envs.action_space), [], []
    agent.model.actor.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    if dist.get_rank():
        server = EnvironmentServer(agent, envs, 0)
        for _ in range(steps):
            server.serve()
        return unrolls, calls, {}
    learner, counter = VTraceLearner(agent, {}), itertools.count()

    def wants_more(unroll):
        unrolls.append({name: unroll[name].copy() for name in unroll.names})
        return next(counter) % 6 < 4

    def blank(size):
        return blank_unroll(agent, MOVES, size)

    central = CentralInference(agent, learner, blank, ENVS, lambda remote: Actor(agent, remote, 0))
    for _ in range(steps):
        central.train(wants_more)
    return unrolls, calls, learner.take_means() | {"updates": learner.version}
