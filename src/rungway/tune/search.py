"""Ray Tune's searchers, as choices of Rungway's sampler."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rungway.tune.options import refuse


class Searcher:
    """Rungway's default sampler, which learns from the results."""

    sampler = "auto"

    def __init__(
        self,
        *,
        metric: Any = None,
        mode: Any = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        seed: int | None = None,
        random_state: int | None = None,
        max_concurrent: int | None = None,
        **others: object,
    ) -> None:
        refuse(type(self).__name__, others, constant_grid_search=False)
        self.metric, self.mode, self.first = metric, mode, list(points_to_evaluate or ())
        self.seed, self.max_concurrent = random_state if seed is None else seed, max_concurrent


class BasicVariantGenerator(Searcher):
    sampler = "random"


class OptunaSearch(Searcher):
    sampler = "tpe"


class HyperOptSearch(Searcher):
    sampler = "tpe"


class TuneBOHB(Searcher):
    sampler = "kde"


def ConcurrencyLimiter(searcher: Searcher, max_concurrent: int, batch: bool = False) -> Searcher:
    refuse("ConcurrencyLimiter", {"batch": batch}, batch=False)
    searcher.max_concurrent = max_concurrent
    return searcher


# Ray has each of these in a module of its own.
for _name in ("basic_variant", "optuna", "hyperopt", "bohb"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
