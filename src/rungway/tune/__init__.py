"""Ray Tune's `Tuner`, with trials that run on Rungway: `from rungway import tune`."""

from collections.abc import Mapping
from typing import Any

from rungway.trainers.adapters.trainable import Checkpoint, Session, Trainable, current
from rungway.tune import schedulers, search
from rungway.tune.configs import (
    CheckpointConfig,
    FailureConfig,
    RunConfig,
    TuneConfig,
    with_parameters,
    with_resources,
)
from rungway.tune.domains import (
    choice,
    grid_search,
    lograndint,
    loguniform,
    qlograndint,
    qloguniform,
    qrandint,
    qrandn,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from rungway.tune.results import Result, ResultGrid
from rungway.tune.tuner import Tuner

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "Result",
    "ResultGrid",
    "RunConfig",
    "Trainable",
    "TuneConfig",
    "Tuner",
    "choice",
    "get_checkpoint",
    "get_context",
    "grid_search",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "report",
    "sample_from",
    "schedulers",
    "search",
    "uniform",
    "with_parameters",
    "with_resources",
]


def report(metrics: Mapping[str, Any], *, checkpoint: Checkpoint | None = None) -> None:
    """End an iteration with these metrics, and keep the checkpoint if there is one."""
    current().report(metrics, checkpoint)


def get_checkpoint() -> Checkpoint | None:
    """Return the checkpoint that the trial goes on from, or None for a new trial."""
    return current().checkpoint()


def get_context() -> Session:
    """Return what knows the trial's id, its name and its folder."""
    return current()


def __getattr__(name: str) -> object:
    raise AttributeError(f"Rungway does not support tune.{name}; it has {', '.join(__all__)}")
