"""Helpers for temporary Optuna studies. Optuna is slow to import, so each imports it on use."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler


def silence_optuna() -> None:
    """Turn off Optuna's log messages below errors, and its warnings about experimental features."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def unit_box(names: Sequence[str]) -> "dict[str, BaseDistribution]":
    """Return a uniform distribution from 0 to 1 for each name."""
    from optuna.distributions import FloatDistribution

    return {name: FloatDistribution(0, 1) for name in names}


def new_study(sampler: "BaseSampler", objectives: int = 1) -> "Study":
    """Create an in-memory study that minimises every objective."""
    import optuna

    return optuna.create_study(sampler=sampler, directions=["minimize"] * objectives)
