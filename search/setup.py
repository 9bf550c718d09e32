from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rungway.search.ranking.ordering import Ordering
from rungway.spec.configurations import Space


@dataclass(frozen=True)
class Setup:
    """What a sampler or a scheduler is made from."""

    space: Space
    ordering: Ordering
    max_steps: int
    seed: int
    options: Mapping[str, Any]
    """A plugin's `options` in the spec."""
