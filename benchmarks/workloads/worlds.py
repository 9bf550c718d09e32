from typing import Any

import gymnasium


def cartpole(params: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """One at a time, where the id would get Gymnasium's CartPole in NumPy."""
    return gymnasium.make("CartPole-v1")
