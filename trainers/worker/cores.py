"""Pinning the workers of a node to cores. Ray only counts cores, and assigns none."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from rungway.trainers.process.node_registry import node_registry

_NUMA = Path("/sys/devices/system/node")
CAN_PIN = hasattr(os, "sched_setaffinity")


class NoSuchCores(Exception):
    pass


def _parse_cpu_list(text: str) -> set[int]:
    spans = (part.split("-") for part in text.strip().split(",") if part)
    return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}


def pool_for(affinity: str, needed: int) -> set[int]:
    """Return the cores that a worker with this affinity may use."""
    if not CAN_PIN:
        if affinity != "any":
            raise NoSuchCores("resources.affinity needs Linux")
        return set()
    pool = allowed = os.sched_getaffinity(0)
    if affinity.startswith("numa:"):
        file = _NUMA / f"node{int(affinity.removeprefix('numa:'))}/cpulist"
        pool = allowed & _parse_cpu_list(file.read_text() if file.exists() else "")
    elif affinity != "any":
        pool = allowed & _parse_cpu_list(affinity)
    if len(pool) < needed:
        raise NoSuchCores(
            f"affinity {affinity} has {len(pool)} of this node's cores "
            f"({min(allowed)} to {max(allowed)}), and it needs {needed}"
        )
    return pool


class Cores:
    """One worker's claim on the node's cores.

    A core that one worker holds exclusively is taken away from all the others.
    """

    def __init__(self, folder: Path, pid: int, pool: set[int], exclusive: int) -> None:
        self._folder, self._pid, self._pool, self._exclusive = folder, str(pid), pool, exclusive

    def take(self) -> bool:
        """Claim the cores and pin the workers.

        Returns False while other workers hold the cores that this one needs exclusively.
        """
        # Only a worker that needs cores of its own is held up by a file that cannot be written.
        with contextlib.suppress(*[] if self._exclusive else [OSError]), self._entries() as entries:
            free = sorted(self._pool - _owned(entries))
            if len(free) < self._exclusive:
                return False
            with contextlib.suppress(psutil.Error):
                entries[self._pid] = {
                    "born": psutil.Process(int(self._pid)).create_time(),
                    "pool": sorted(self._pool),
                    "own": _idlest(free, self._exclusive),
                    "on": sorted(os.sched_getaffinity(0)),
                }
        return True

    def leave(self) -> None:
        with contextlib.suppress(OSError), self._entries() as entries:
            entries.pop(self._pid, None)

    @contextlib.contextmanager
    def _entries(self) -> Iterator[dict[str, Any]]:
        with node_registry(self._folder, "cores") as entries:
            for gone in [
                pid for pid, entry in entries.items() if not _is_alive(pid, entry["born"])
            ]:
                del entries[gone]
            yield entries
            owned = _owned(entries)
            for pid, entry in entries.items():
                cores = entry["own"] or sorted(set(entry["pool"]) - owned) or entry["pool"]
                if cores != entry["on"]:
                    entry["on"] = cores
                    _pin(int(pid), cores)


def _idlest(cores: list[int], count: int) -> list[int]:
    """Pick the least loaded cores.

    Workers in other containers are not in the registry, but their load shows.
    """
    if 0 < count < len(cores):
        load = dict(enumerate(psutil.cpu_percent(0.05, percpu=True)))
        cores = sorted(cores, key=lambda core: (load.get(core, 0), -core))
    return sorted(cores[:count])


def _owned(entries: Mapping[str, Any]) -> set[int]:
    return {core for entry in entries.values() for core in entry["own"]}


def _is_alive(pid: str, created_at: float) -> bool:
    """Whether the process still exists.

    Its creation time is compared, since a pid can be reused.
    """
    with contextlib.suppress(psutil.Error):
        return abs(psutil.Process(int(pid)).create_time() - created_at) < 2
    return False


def _pin(pid: int, cores: list[int]) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                for thread in process.threads():
                    with contextlib.suppress(OSError):
                        os.sched_setaffinity(thread.id, cores)
