"""Under `apply`, a worker is made for one setting. This pairs waiting trials with such workers."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rungway.spec.resources import Setting


class Pairing(NamedTuple):
    workers: list[str]
    """The free ones that a trial waits for."""
    lacking: Setting | None
    """Of the first trial that needs a new worker."""


def pair(waiting: Iterable[Setting], free: Mapping[str, Setting]) -> Pairing:
    left, paired, lacking = dict(free), [], []
    for setting in waiting:
        if worker := next((id for id, own in left.items() if own == setting), None):
            paired.append(worker)
            del left[worker]
        else:
            lacking.append(setting)
    return Pairing(paired, next(iter(lacking), None))
