"""Loads samplers and schedulers from the entry points of installed packages."""

from importlib.metadata import entry_points
from typing import TypeVar

from rungway.search.samplers.base import Sampler
from rungway.search.schedulers.base import Scheduler
from rungway.search.setup import Setup
from rungway.spec.methods import SAMPLER_PLUGINS, SCHEDULER_PLUGINS
from rungway.wire import Params

_Plugin = TypeVar("_Plugin", Sampler, Scheduler)


def _load(group: str, name: str, kind: type[_Plugin], setup: Setup) -> _Plugin:
    for entry in entry_points(group=group, name=name):
        plugin = entry.load()(setup)
        if not isinstance(plugin, kind):
            raise TypeError(f"{entry.value} must be a subclass of rungway.plugins.{kind.__name__}")
        return plugin
    raise LookupError(f"no installed package has an entry point {name!r} in {group}")


class _BrokenSampler(Sampler):
    """Stands in for a sampler that could not be loaded, and raises that error when it is asked."""

    def __init__(self, setup: Setup, error: Exception) -> None:
        super().__init__(setup)
        self._error = error

    def propose(self, number: int) -> list[Params]:
        raise self._error


def load_sampler(name: str, setup: Setup) -> Sampler:
    """Construct a sampler plugin. An error is deferred, so that it fails only the experiment."""
    try:
        return _load(SAMPLER_PLUGINS, name, Sampler, setup)  # type: ignore[type-abstract]
    except Exception as error:
        return _BrokenSampler(setup, error)


def load_scheduler(name: str, setup: Setup) -> Scheduler:
    """Construct a scheduler plugin. `GuardedScheduler` handles whatever this raises."""
    return _load(SCHEDULER_PLUGINS, name, Scheduler, setup)  # type: ignore[type-abstract]
