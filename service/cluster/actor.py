"""The Ray actor around a slot. A later driver can ask it what it runs, and wait for the end."""

import os
import threading
import time
from typing import NamedTuple

import ray
from ray._private.worker import global_worker
from ray.util.placement_group import (
    PlacementGroup,
    get_current_placement_group,
    remove_placement_group,
)

from rungway.common.protocol import Launch, WorkerResources
from rungway.service.cluster.gangs import RankPlacement
from rungway.trainers.worker.slot import Slot

CONCURRENCY = 4  # `run`, an old `watch`, a new one, and `stop`
_FORGOTTEN_SECONDS = 600  # A live driver ends an idle actor much sooner.


class Occupancy(NamedTuple):
    placement: RankPlacement
    shape: WorkerResources
    ranks: int
    worker: str | None
    experiment: str
    rank: int


def _gpu_numbers() -> tuple[int, ...]:
    """Return the places of this actor's GPUs in its node's list, which may hold UUIDs or gaps."""
    own = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
    visible = getattr(global_worker, "original_visible_accelerator_ids", {}).get("GPU")
    try:
        return tuple(sorted(map(visible.index if visible else int, own)))
    except ValueError:
        return ()


class SlotActor(Slot):
    def __init__(self, shape: WorkerResources, ranks: int, is_detached: bool) -> None:
        super().__init__()
        node = ray.get_runtime_context().get_node_id()
        placement = RankPlacement(node, os.environ.get("CUDA_VISIBLE_DEVICES", ""), _gpu_numbers())
        self._idle_occupancy = self._occupancy = Occupancy(placement, shape, ranks, None, "", 0)
        self._changed = threading.Condition()
        self._cause = ""
        self._watches = 0
        self._idle_since = time.monotonic()
        if is_detached:
            group = get_current_placement_group()
            threading.Thread(target=self._leave_when_forgotten, args=[group], daemon=True).start()

    def describe(self) -> Occupancy:
        """Say where the actor is and what it runs. The call returns once Ray has placed it."""
        return self._occupancy

    def run(self, launch: Launch) -> str:
        rank = launch["place"]["rank"] if "place" in launch else 0
        self._occupancy = self._idle_occupancy._replace(
            worker=launch["worker"], experiment=launch["experiment"], rank=rank
        )
        self._cause = "could not be started"
        try:
            self._cause = super().run(launch)
            return self._cause
        finally:
            with self._changed:
                self._idle_since, self._occupancy = time.monotonic(), self._idle_occupancy
                self._changed.notify_all()

    def watch(self) -> str | None:
        """Wait for the worker's end and return its cause, or None once a later driver watches."""
        with self._changed:
            own = self._watches = self._watches + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._occupancy.worker is None or own != self._watches)
            return self._cause if own == self._watches else None

    def _leave_when_forgotten(self, group: PlacementGroup | None) -> None:
        while self._occupancy.worker or time.monotonic() - self._idle_since < _FORGOTTEN_SECONDS:
            time.sleep(5)
        if group:
            remove_placement_group(group)
        os._exit(0)
