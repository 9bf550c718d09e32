"""The pool of Ray actors. An actor outlives its worker, and takes the next one of its shape."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray

from rungway.protocol import Shape
from rungway.service.cluster.messages import Command, Exited, Notice, Placed, Start
from rungway.trainers.worker.slot import Slot

_STOP_SECONDS = 5  # then the actor itself must be frozen

_Actor: Any = ray.remote(Slot)


@dataclass(eq=False)
class _Slot:
    actor: Any
    shape: Shape
    is_placed: bool = False
    worker: str | None = None
    expires_at: float | None = None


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
                slot.actor.stop.remote(worker)
                slot.expires_at = time.monotonic() + _STOP_SECONDS

    def balance(self) -> None:
        spare = [slot for slot in self._slots if slot.worker is None]
        spare.sort(key=lambda slot: not slot.is_placed)
        for start in list(self._waiting.values()):
            match = next((slot for slot in spare if slot.shape == start["shape"]), None)
            if match is None:
                self._create(start["shape"])
                continue
            spare.remove(match)
            if match.is_placed:
                self._run(match, self._waiting.pop(start["launch"]["worker"]))
        # A spare actor holds resources that a waiting worker of another shape may need.
        unwanted = spare if self._waiting else []
        now = time.monotonic()
        for slot in list(self._slots):
            if slot in unwanted or (slot.expires_at and slot.expires_at < now):
                self._discard(slot, "was ended with its frozen Ray actor")

    def _create(self, shape: Shape) -> None:
        options = {"num_cpus": shape["cpus"], "num_gpus": shape["gpus"], "max_concurrency": 2}
        slot = _Slot(_Actor.options(**options).remote(), shape)
        self._slots.append(slot)

        def placed(answer: Future[Any]) -> None:
            if error := answer.exception():
                # Some worker must hear of it, or an actor that cannot start is tried for ever.
                starts = (w for w, start in self._waiting.items() if start["shape"] == shape)
                if worker := next(starts, None):
                    slot.worker = self._waiting.pop(worker)["launch"]["worker"]
                self._discard(slot, f"could not be started by Ray\n{error}")
            else:
                slot.is_placed, slot.expires_at = True, time.monotonic() + self._idle_seconds

        self._when_done(slot, slot.actor.ready.remote(), placed)

    def _run(self, slot: _Slot, start: Start) -> None:
        worker = start["launch"]["worker"]
        slot.worker, slot.expires_at = worker, None

        def exited(answer: Future[Any]) -> None:
            if error := answer.exception():
                self._discard(slot, f"died with its Ray actor\n{error}")
            else:
                slot.worker, slot.expires_at = None, time.monotonic() + self._idle_seconds
                self._notify(Exited(kind="exited", worker=worker, cause=answer.result()))

        self._when_done(slot, slot.actor.run.remote(start["launch"]), exited)
        self._notify(Placed(kind="placed", worker=worker))

    def _when_done(self, slot: _Slot, call: Any, then: Callable[[Future[Any]], None]) -> None:
        def unless_discarded(answer: Future[Any]) -> None:
            self._defer(lambda: then(answer) if slot in self._slots else None)

        call.future().add_done_callback(unless_discarded)

    def _discard(self, slot: _Slot, cause: str) -> None:
        self._slots.remove(slot)
        ray.kill(slot.actor)
        if slot.worker:
            self._notify(Exited(kind="exited", worker=slot.worker, cause=cause))
