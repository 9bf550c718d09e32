from typing import Any

import gymnasium


def cartpole(params: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """One at a time, where the id would get Gymnasium's CartPole in NumPy."""
    return gymnasium.make("CartPole-v1")


def breakout(params: dict) -> gymnasium.Env:
    from minatar.gym import BaseEnv

    return gymnasium.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 5000)
