"""Which cores the workers of a node run on. Ray only counts them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from rungway.trainers.worker.register import register

_NUMA = Path("/sys/devices/system/node")
CAN_PIN = hasattr(os, "sched_setaffinity")


class NoSuchCores(Exception):
    pass


def _listed(text: str) -> set[int]:
    spans = (part.split("-") for part in text.strip().split(",") if part)
    return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}


def pool_for(affinity: str, needed: int) -> set[int]:
    """The cores that a worker may have."""
    if not CAN_PIN:
        if affinity != "any":
            raise NoSuchCores("resources.affinity needs Linux")
        return set()
    pool = allowed = os.sched_getaffinity(0)
    if affinity.startswith("numa:"):
        file = _NUMA / f"node{int(affinity.removeprefix('numa:'))}/cpulist"
        pool = allowed & _listed(file.read_text() if file.exists() else "")
    elif affinity != "any":
        pool = allowed & _listed(affinity)
    if len(pool) < needed:
        raise NoSuchCores(
            f"affinity {affinity} has {len(pool)} of this node's cores "
            f"({min(allowed)} to {max(allowed)}), and it needs {needed}"
        )
    return pool


class Cores:
    """One worker's entry. A core that one has to itself is taken away from all the others."""

    def __init__(self, folder: Path, pid: int, pool: set[int], exclusive: int) -> None:
        self._folder, self._pid, self._pool, self._exclusive = folder, str(pid), pool, exclusive

    def take(self) -> bool:
        """False while others have the cores that it wants to itself."""
        # Only a worker that needs cores of its own is held up by a file that cannot be written.
        with contextlib.suppress(*[] if self._exclusive else [OSError]), self._seats() as seats:
            free = sorted(self._pool - _owned(seats))
            if len(free) < self._exclusive:
                return False
            with contextlib.suppress(psutil.Error):
                seats[self._pid] = {
                    "born": psutil.Process(int(self._pid)).create_time(),
                    "pool": sorted(self._pool),
                    "own": _idlest(free, self._exclusive),
                    "on": sorted(os.sched_getaffinity(0)),
                }
        return True

    def leave(self) -> None:
        with contextlib.suppress(OSError), self._seats() as seats:
            seats.pop(self._pid, None)

    @contextlib.contextmanager
    def _seats(self) -> Iterator[dict[str, Any]]:
        with register(self._folder, "cores") as seats:
            for gone in [pid for pid, seat in seats.items() if not _lives(pid, seat["born"])]:
                del seats[gone]
            yield seats
            owned = _owned(seats)
            for pid, seat in seats.items():
                cores = seat["own"] or sorted(set(seat["pool"]) - owned) or seat["pool"]
                if cores != seat["on"]:
                    seat["on"] = cores
                    _pin(int(pid), cores)


def _idlest(cores: list[int], count: int) -> list[int]:
    """Workers in other containers are not in the register, but their load shows."""
    if 0 < count < len(cores):
        load = dict(enumerate(psutil.cpu_percent(0.05, percpu=True)))
        cores = sorted(cores, key=lambda core: (load.get(core, 0), -core))
    return sorted(cores[:count])


def _owned(seats: Mapping[str, Any]) -> set[int]:
    return {core for seat in seats.values() for core in seat["own"]}


def _lives(pid: str, born: float) -> bool:
    """A pid alone may be another process's by now."""
    with contextlib.suppress(psutil.Error):
        return abs(psutil.Process(int(pid)).create_time() - born) < 2
    return False


def _pin(pid: int, cores: list[int]) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                for thread in process.threads():
                    with contextlib.suppress(OSError):
                        os.sched_setaffinity(thread.id, cores)
