"""Throwaway Optuna studies. Optuna is slow to import, so the first use imports it."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler


def quieten_optuna() -> None:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def unit_box(names: Sequence[str]) -> "dict[str, BaseDistribution]":
    from optuna.distributions import FloatDistribution

    return {name: FloatDistribution(0, 1) for name in names}


def new_study(sampler: "BaseSampler", objectives: int = 1) -> "Study":
    import optuna

    return optuna.create_study(sampler=sampler, directions=["minimize"] * objectives)
