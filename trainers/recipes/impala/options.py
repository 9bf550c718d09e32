"""A typed view of the impala recipe's block."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImpalaOptions:
    """Exactly one of `env` and `game` is not empty."""

    policy: str
    frames: int
    episodes: int
    env: str = ""
    game: str = ""
