"""The argument that every sampler and scheduler is constructed with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rungway.search.ranking.ordering import Ordering
from rungway.spec.configurations import Space


@dataclass(frozen=True)
class Setup:
    """The parts of a spec that a sampler or a scheduler may use."""

    space: Space
    ordering: Ordering
    max_steps: int
    seed: int
    options: Mapping[str, Any]
    """The `options` that the spec gives to a plugin."""
