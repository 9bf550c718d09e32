"""A typed view of an agent recipe's block."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AgentOptions:
    """Exactly one of `env` and `game` is not empty."""

    policy: str
    frames: int
    episodes: int
    env: str = ""
    game: str = ""
    central_inference: bool = False
