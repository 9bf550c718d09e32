"""Rungway: hyperparameter search as a service. docs/api.md names the public surface."""

from typing import TYPE_CHECKING

from rungway.trial import Trial

__all__ = ["Trial", "simulate"]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from rungway.search.simulator import simulate
else:

    def __getattr__(name: str) -> object:
        # Every worker imports this package, and none should pay for the schedulers.
        if name != "simulate":
            raise AttributeError(f"module 'rungway' has no attribute {name!r}")
        from rungway.search.simulator import simulate

        return simulate
