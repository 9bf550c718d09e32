"""Rungway: hyperparameter search as a service. docs/reference/api.md names the public surface."""

import importlib
from typing import TYPE_CHECKING

from rungway.common.version import VERSION
from rungway.trial import Opponent, Trainer, Trial

__all__ = [
    "Client",
    "ExperimentFailed",
    "Opponent",
    "Refused",
    "Result",
    "SpecError",
    "Trainer",
    "Trial",
    "Unreachable",
    "parallelize",
    "run",
    "simulate",
]
__version__ = VERSION

# These load on first use, because every worker imports this package and needs none of them.
_LAZY_MODULES = {
    "Client": "rungway.client",
    "ExperimentFailed": "rungway.result",
    "Refused": "rungway.common.http",
    "Result": "rungway.result",
    "SpecError": "rungway.spec.errors",
    "Unreachable": "rungway.common.http",
    "parallelize": "rungway.parallel",
    "run": "rungway.launch.run",
    "simulate": "rungway.search.simulation.simulator",
}

if TYPE_CHECKING:
    from rungway.client import Client
    from rungway.common.http import Refused, Unreachable
    from rungway.launch.run import run
    from rungway.parallel import parallelize
    from rungway.result import ExperimentFailed, Result
    from rungway.search.simulation.simulator import simulate
    from rungway.spec.errors import SpecError
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'rungway' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
