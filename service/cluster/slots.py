"""The pool of Ray actors. They outlive their worker, and take the next one of their shape."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rungway.protocol import Launch, Shape
from rungway.service.cluster.gangs import Berth, places
from rungway.service.cluster.messages import Command, Exited, Notice, Placed, Start
from rungway.trainers.worker.slot import Slot

_STOP_SECONDS = 5  # then an actor itself must be frozen

_Actor: Any = ray.remote(Slot)


@dataclass(eq=False)
class _Slot:
    """An actor for each rank of one worker."""

    shape: Shape
    actors: list[Any]
    group: Any = None
    devices: dict[int, str] = field(default_factory=dict)  # of each actor that has been placed
    worker: str | None = None
    causes: list[str] = field(default_factory=list)  # of each rank that has exited, in turn
    expires_at: float | None = None

    @property
    def is_placed(self) -> bool:
        return len(self.devices) == len(self.actors)

    def fits(self, start: Start) -> bool:
        return (self.shape, len(self.actors)) == (start["shape"], start["ranks"])


class Slots:
    """Used from one thread; `defer` brings Ray's answers back to it."""

    def __init__(
        self,
        notify: Callable[[Notice], None],
        defer: Callable[[Callable[[], None]], None],
        idle_seconds: float,
    ) -> None:
        self._notify = notify
        self._defer = defer
        self._idle_seconds = idle_seconds
        self._slots: list[_Slot] = []
        self._waiting: dict[str, Start] = {}

    def obey(self, command: Command) -> None:
        if command["kind"] == "start":
            self._waiting[command["launch"]["worker"]] = command
            return
        worker = command["worker"]
        if self._waiting.pop(worker, None):
            self._notify(Exited(kind="exited", worker=worker, cause="was never started"))
        for slot in self._slots:
            if slot.worker == worker:
                self._stop(slot)

    def _stop(self, slot: _Slot) -> None:
        for actor in slot.actors:
            actor.stop.remote(slot.worker)
        slot.expires_at = slot.expires_at or time.monotonic() + _STOP_SECONDS

    def balance(self) -> None:
        spare = [slot for slot in self._slots if slot.worker is None]
        spare.sort(key=lambda slot: not slot.is_placed)
        for start in list(self._waiting.values()):
            match = next((slot for slot in spare if slot.fits(start)), None)
            if match is None:
                self._create(start["shape"], start["ranks"])
                continue
            spare.remove(match)
            if match.is_placed:
                self._run(match, self._waiting.pop(start["launch"]["worker"])["launch"])
        # A spare actor holds resources that a waiting worker of another shape may need, and a
        # gang that is still to be placed would take them when they come free.
        unwanted = [s for s in spare if self._waiting or (s.group and not s.is_placed)]
        now = time.monotonic()
        for slot in list(self._slots):
            if slot in unwanted or (slot.expires_at and slot.expires_at < now):
                self._discard(slot, "was ended with its frozen Ray actor")

    def _create(self, shape: Shape, ranks: int) -> None:
        options = {"num_cpus": shape["cpus"], "num_gpus": shape["gpus"], "max_concurrency": 2}
        slot = _Slot(shape, [])
        if ranks > 1:  # All or nothing, on as few nodes as will hold them.
            bundle = {"CPU": shape["cpus"]} | ({"GPU": shape["gpus"]} if shape["gpus"] else {})
            slot.group = placement_group([bundle] * ranks, strategy="PACK")
        self._slots.append(slot)
        for at in range(ranks):
            where = slot.group and PlacementGroupSchedulingStrategy(slot.group, at)
            slot.actors.append(_Actor.options(**options, scheduling_strategy=where).remote())
            self._when_done(slot, slot.actors[at].ready.remote(), partial(self._placed, slot, at))

    def _placed(self, slot: _Slot, at: int, answer: Future[Any]) -> None:
        if error := answer.exception():
            # Some worker must hear of it, or an actor that cannot start is tried for ever.
            if worker := next((w for w, start in self._waiting.items() if slot.fits(start)), None):
                slot.worker = self._waiting.pop(worker)["launch"]["worker"]
            self._discard(slot, f"could not be started by Ray\n{error}")
            return
        slot.devices[at] = answer.result()
        if slot.is_placed:
            slot.expires_at = time.monotonic() + self._idle_seconds

    def _run(self, slot: _Slot, launch: Launch) -> None:
        slot.worker, slot.causes, slot.expires_at = launch["worker"], [], None
        launches = [launch]
        if slot.group:
            nodes = placement_group_table(slot.group)["bundles_to_node_id"]
            berths = [Berth(nodes[at], slot.devices[at]) for at in range(len(slot.actors))]
            launches = [launch | {"place": place} for place in places(berths, slot.shape["gpus"])]
        for actor, own in zip(slot.actors, launches, strict=True):
            who = f"lost rank {own['place']['rank']}, which " if slot.group else ""
            self._when_done(slot, actor.run.remote(own), partial(self._exited, slot, who))
        self._notify(Placed(kind="placed", worker=launch["worker"]))

    def _exited(self, slot: _Slot, who: str, answer: Future[Any]) -> None:
        """The first rank to go takes the others with it, and gives the cause."""
        if error := answer.exception():
            self._discard(slot, f"{who}died with its Ray actor\n{error}")
            return
        slot.causes.append(who + answer.result())
        if len(slot.causes) == len(slot.actors) and slot.worker:
            self._notify(Exited(kind="exited", worker=slot.worker, cause=slot.causes[0]))
            slot.worker, slot.expires_at = None, time.monotonic() + self._idle_seconds
        elif len(slot.causes) == 1:
            self._stop(slot)

    def _when_done(self, slot: _Slot, call: Any, then: Callable[[Future[Any]], None]) -> None:
        def unless_discarded(answer: Future[Any]) -> None:
            self._defer(lambda: then(answer) if slot in self._slots else None)

        call.future().add_done_callback(unless_discarded)

    def _discard(self, slot: _Slot, cause: str) -> None:
        self._slots.remove(slot)
        for actor in slot.actors:
            ray.kill(actor)
        if slot.group:
            remove_placement_group(slot.group)
        if slot.worker:
            self._notify(Exited(kind="exited", worker=slot.worker, cause=(*slot.causes, cause)[0]))
