"""Environments, games and policies whose right answers are known."""

from typing import ClassVar

import gymnasium
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces


class Toy(gymnasium.Env):
    """Pays `pay(action)` at each of `length` steps, and refuses an action outside its space."""

    def __init__(self, seen, actions, pay, length=4, is_cut=False):
        self.observation_space, self.action_space = seen, actions
        self.pay, self.length, self.is_cut = pay, length, is_cut
        seen.seed(0)
        self.view = seen.sample()

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return self.view, {}

    def step(self, action):
        assert self.left > 0 and self.action_space.contains(action), action
        self.left -= 1
        ends = self.left == 0
        return (
            self.view,
            float(self.pay(action)),
            ends and not self.is_cut,
            ends and self.is_cut,
            {},
        )


POINT = spaces.Box(0, 1, (1,))
NESTED = spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([POINT, spaces.MultiBinary(2)]))
KINDS = {
    "discrete": (spaces.Discrete(5), spaces.Discrete(3, start=-1), lambda a: a == -1),
    "box": (POINT, spaces.Box(10, 20, (2,)), lambda a: 1 - abs(a - [12, 19]).mean() / 5),
    "multi": (NESTED, spaces.MultiDiscrete([2, 3]), lambda a: (a == [1, 2]).mean()),
    "binary": (POINT, spaces.MultiBinary(3), lambda a: (a == [1, 0, 1]).mean()),
    "image": (spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Discrete(2), float),
    "nested actions": (POINT, NESTED, float),
    "endless": (POINT, spaces.Discrete(1), lambda a: 1),
    "nan": (POINT, spaces.Discrete(2), lambda a: np.nan),
}


def toy(params):
    return Toy(*KINDS[params["kind"]], is_cut=params.get("is_cut", False))


class OwnPolicy(torch.nn.Module):
    def __init__(self, params, observations, actions):
        super().__init__()
        self.act = torch.nn.Tanh()
        self.norm = torch.nn.BatchNorm1d(observations.shape[0], affine=False)
        self.layer = torch.nn.Linear(observations.shape[0], params.get("outputs", actions.n) + 1)

    def forward(self, observations):
        both = self.layer(self.act(self.norm(observations)))
        return both[:, 1:], both[:, 0]


class Bidding(pettingzoo.ParallelEnv):
    """The higher bid wins, and the highest is masked, in the infos."""

    metadata: ClassVar = {}
    possible_agents = ("a", "b")
    render_mode = None
    INFOS: ClassVar = {player: {"action_mask": np.array([1, 1, 1, 0])} for player in "ab"}

    def __init__(self, params):
        self.possible_agents = list(params.get("players", "ab"))

    def observation_space(self, agent):
        return POINT

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents = list("ab")
        return dict.fromkeys("ab", np.zeros(1, np.float32)), self.INFOS

    def step(self, bids):
        assert max(bids.values()) < 3
        seen, lead = self.reset()[0], np.sign(bids["a"] - bids["b"])
        self.agents, flags = [], [dict.fromkeys("ab", flag) for flag in (True, False)]
        return seen, {"a": lead, "b": -lead}, *flags, self.INFOS
