"""The pool of Ray actors. They outlive their worker, and take the next one of their shape."""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from rungway.common.protocol import GangPlacement, Launch, WorkerResources, resources_of_rank
from rungway.service.cluster.actor import CONCURRENCY, SlotActor
from rungway.service.cluster.adoption import find_survivors
from rungway.service.cluster.gangs import RankPlacement, assign_ranks
from rungway.service.cluster.messages import Adopted, Exited, Notice, Placed, Start
from rungway.service.cluster.resources import Device
from rungway.service.cluster.steering import NODE_LABEL, Steering

_STOP_SECONDS = 5  # then an actor itself must be frozen
_IDLE_SECONDS = 120  # On a shared cluster, others may want an idle actor's resources.

_Actor: Any = ray.remote(SlotActor)


ACCELERATOR = "accelerator_type:"
"""Ray gives each node with GPUs a resource of this name, with their kind after it."""


def _kind(shape: WorkerResources) -> dict[str, float]:
    return {ACCELERATOR + shape["accelerator"]: 0.001} if "accelerator" in shape else {}


def bundle(shape: WorkerResources) -> dict[str, float]:
    return {"CPU": shape["cpus"]} | ({"GPU": shape["gpus"]} if shape["gpus"] else {}) | _kind(shape)


def _devices_of(start: Start) -> list[Device]:
    """Return each rank's planned GPU. Ray cannot be steered to several GPUs for one rank."""
    if not 0 < start["shape"]["gpus"] <= 1:
        return []
    pairs = zip(start["nodes"], start.get("devices", ()), strict=False)
    return [(node, own[0]) for node, own in pairs if own]


@dataclass(eq=False)
class _Slot:
    """An actor for each rank of one worker."""

    shape: WorkerResources
    actors: list[Any]
    groups: list[Any] = field(default_factory=list)  # the placement groups of its ranks
    pinned: list[str] | None = None  # the nodes, if no others would do
    made_for: str | None = None  # the worker
    reserved: list[Device] = field(default_factory=list)  # the GPUs that it is to get
    placements: dict[int, RankPlacement] = field(default_factory=dict)  # of the placed actors
    worker: str | None = None
    causes: list[str] = field(default_factory=list)  # of each rank that has exited, in turn
    expires_at: float | None = None
    is_adopted: bool = False

    @property
    def is_placed(self) -> bool:
        return len(self.placements) == len(self.actors)

    @property
    def is_gang(self) -> bool:
        return len(self.actors) > 1

    @property
    def devices(self) -> list[Device]:
        if not self.is_placed:
            return self.reserved
        return [(each.node, at) for each in self.placements.values() for at in each.numbers]

    def fits(self, start: Start) -> bool:
        """Return whether it can run a worker. Once used, it must also be where the plan says."""
        nodes = sorted(placement.node for placement in self.placements.values())
        is_alike = (self.shape, len(self.actors)) == (start["shape"], len(start["nodes"]))
        is_alike &= self.pinned == (start["nodes"] if start.get("is_pinned") else None)
        if (wanted := _devices_of(start)) and self.made_for != start["launch"]["worker"]:
            return is_alike and sorted(self.devices) == sorted(wanted)
        return is_alike and (not self.causes or nodes == sorted(start["nodes"]))


class Slots:
    """One thread uses the pool, and `defer` brings Ray's answers back to that thread."""

    def __init__(
        self, notify: Callable[[Notice], None], defer: Callable[[Callable[[], None]], None]
    ) -> None:
        self._notify = notify
        self._defer = defer
        self._deployment: str | None = None
        self._idle_seconds = math.inf
        self._slots: list[_Slot] = []
        self._waiting: dict[str, Start] = {}
        self._steering = Steering()

    def adopt(self, deployment: str | None) -> None:
        workers = []
        if deployment:
            self._deployment, self._idle_seconds = deployment, _IDLE_SECONDS
            for actors, occupancies, groups in find_survivors(deployment):
                first, placements = occupancies[0], [each.placement for each in occupancies]
                slot = _Slot(first.shape, actors, groups, worker=first.worker, is_adopted=True)
                slot.placements = dict(enumerate(placements))
                self._slots.append(slot)
                for rank, actor in enumerate(actors):
                    self._when_done(slot, actor.watch.remote(), partial(self._exited, slot, rank))
                workers.append(_placed(slot, first.experiment, placements))
        self._notify(Adopted(kind="adopted", workers=workers))

    def start(self, command: Start) -> None:
        self._waiting[command["launch"]["worker"]] = command

    def warm_up(self, node: str, storage_url: str) -> None:
        if node and not self._slots:
            self._create(WorkerResources(cpus=1, gpus=0), [node])
            self._slots[-1].actors[0].warm_up.remote(storage_url)

    def stop(self, worker: str) -> None:
        if self._waiting.pop(worker, None):
            self._notify(
                Exited(kind="exited", worker=worker, cause="was never started", blame=False)
            )
        for slot in self._slots:
            if slot.worker == worker:
                self._stop(slot)

    def close(self) -> None:
        """End the idle actors. Running workers stay, for the next service."""
        for slot in [slot for slot in self._slots if slot.worker is None]:
            self._discard(slot, "")

    def _stop(self, slot: _Slot) -> None:
        for actor in slot.actors:
            actor.stop.remote(slot.worker)
        slot.expires_at = slot.expires_at or time.monotonic() + _STOP_SECONDS

    def balance(self) -> None:
        """Give waiting workers to idle slots, end the unwanted slots, and create the missing."""
        # An adopted slot is not used again: the driver that made it may still think it its own.
        spare = [slot for slot in self._slots if slot.worker is None]
        spare.sort(key=lambda slot: not slot.is_placed)
        unmatched = []
        for start in list(self._waiting.values()):
            match = next((s for s in spare if s.fits(start) and not s.is_adopted), None)
            if match is None:
                unmatched.append(start)
                continue
            spare.remove(match)
            if match.is_placed:
                self._run(match, self._waiting.pop(start["launch"]["worker"])["launch"])
        # A spare actor holds resources that a waiting worker of another shape may need, and a
        # gang that is still to be placed would take them when they come free.
        unwanted = [
            s for s in spare if self._waiting or s.is_adopted or (s.is_gang and not s.is_placed)
        ]
        now = time.monotonic()
        for slot in list(self._slots):
            if slot in unwanted or (slot.expires_at and slot.expires_at < now):
                self._discard(slot, "was ended with its frozen Ray actor")
        for start in unmatched:
            self._create(
                start["shape"], start["nodes"], _devices_of(start), start.get("is_pinned", False)
            )
            self._slots[-1].made_for = start["launch"]["worker"]

    def _create(
        self,
        shape: WorkerResources,
        nodes: list[str],
        devices: Sequence[Device] = (),
        is_pinned: bool = False,
    ) -> None:
        name = f"{self._deployment}-{secrets.token_hex(6)}"
        lifetime = "detached" if self._deployment else None
        slot = _Slot(shape, [], pinned=nodes if is_pinned else None)
        if devices:
            held = [(each, s.shape["gpus"]) for s in self._slots for each in s.devices]
            slot.groups = self._steering.reserve(bundle(shape), devices, held, name, lifetime)
            slot.reserved = list(devices) if slot.groups else []
        bundles = [(group, 0) for group in slot.groups]
        shapes = [resources_of_rank(shape, rank) for rank in range(len(nodes))]
        if len(nodes) > 1 and (rest := nodes[len(bundles) :]):
            # All or nothing, on as few nodes as will hold them.
            labels: Any = [{NODE_LABEL: node} for node in rest] if is_pinned else None
            wanted, own = list(map(bundle, shapes[len(bundles) :])), name + "/rest" * bool(bundles)
            group = placement_group(wanted, "PACK", own, lifetime, bundle_label_selector=labels)
            slot.groups = [*slot.groups, group]
            bundles += [(group, at) for at in range(len(rest))]
        self._slots.append(slot)
        for at, node in enumerate(nodes):
            where: Any = NodeAffinitySchedulingStrategy(
                node, soft=not is_pinned, _spill_on_unavailable=not is_pinned
            )
            actor = _Actor.options(
                name=f"{name}/{at}",
                lifetime=lifetime,
                num_cpus=shape["cpus"],
                num_gpus=shapes[at]["gpus"],
                resources=_kind(shapes[at]),
                max_concurrency=CONCURRENCY,
                scheduling_strategy=PlacementGroupSchedulingStrategy(*bundles[at])
                if bundles
                else where,
            ).remote(shape, len(nodes), lifetime is not None)
            slot.actors.append(actor)
            self._when_done(slot, actor.describe.remote(), partial(self._arrived, slot, at))

    def _arrived(self, slot: _Slot, at: int, answer: Future[Any]) -> None:
        if error := answer.exception():
            # Some worker must hear of it, or an actor that cannot start is tried for ever.
            if worker := next((w for w, start in self._waiting.items() if slot.fits(start)), None):
                slot.worker = self._waiting.pop(worker)["launch"]["worker"]
            self._discard(slot, f"could not be started by Ray\n{error}", error)
            return
        slot.placements[at] = answer.result().placement
        if slot.is_placed:
            slot.expires_at = time.monotonic() + self._idle_seconds

    def _run(self, slot: _Slot, launch: Launch) -> None:
        slot.worker, slot.causes, slot.expires_at = launch["worker"], [], None
        placements = [slot.placements[at] for at in range(len(slot.actors))]
        by_rank = {}
        others = resources_of_rank(slot.shape, 1)["gpus"]
        for at, place in enumerate(assign_ranks(placements, others)):
            own = _for_rank(launch, slot.shape, place) if slot.is_gang else launch
            call = slot.actors[at].run.remote(own)
            self._when_done(slot, call, partial(self._exited, slot, place["rank"]))
            by_rank[place["rank"]] = placements[at]
        self._notify(_placed(slot, launch["experiment"], [by_rank[r] for r in sorted(by_rank)]))

    def _exited(self, slot: _Slot, rank: int, answer: Future[Any]) -> None:
        """Handle a rank's exit. The first to exit stops the others, and gives the cause."""
        who = f"lost rank {rank}, which " if slot.is_gang else ""
        if error := answer.exception():
            self._discard(slot, f"{who}died with its Ray actor\n{error}", error)
            return
        if answer.result() is None:  # Another service has taken over, and the slot is its now.
            self._slots.remove(slot)
            return
        slot.causes.append(who + answer.result())
        if len(slot.causes) == len(slot.actors) and slot.worker:
            self._notify(
                Exited(kind="exited", worker=slot.worker, cause=slot.causes[0], blame=True)
            )
            slot.worker, slot.expires_at = None, time.monotonic() + self._idle_seconds
        elif len(slot.causes) == 1:
            self._stop(slot)

    def _when_done(self, slot: _Slot, call: Any, then: Callable[[Future[Any]], None]) -> None:
        def unless_discarded(answer: Future[Any]) -> None:
            self._defer(lambda: then(answer) if slot in self._slots else None)

        call.future().add_done_callback(unless_discarded)

    def _discard(self, slot: _Slot, cause: str, error: BaseException | None = None) -> None:
        self._slots.remove(slot)
        for actor in slot.actors:
            ray.kill(actor)
        for group in slot.groups:
            remove_placement_group(group)
        if slot.shape["gpus"]:
            self._steering.note_release()
        if slot.worker:
            # A node that leaves, as spot machines do, is no fault of the trial's.
            blame = "node has died" not in str(error)
            cause = (*slot.causes, cause)[0] if blame else f"lost its node\n{error}"
            self._notify(Exited(kind="exited", worker=slot.worker, cause=cause, blame=blame))


def _for_rank(launch: Launch, shape: WorkerResources, place: GangPlacement) -> Launch:
    """Return a rank's own launch, whose spec says what that rank holds."""
    if (own := resources_of_rank(shape, place["rank"])) is not shape:
        resources = launch["spec"]["resources"] | {"gpus": own["gpus"]}
        launch = launch | {"spec": launch["spec"] | {"resources": resources}}
    return launch | {"place": place}


def _placed(slot: _Slot, experiment: str, placements: list[RankPlacement]) -> Placed:
    assert slot.worker
    with_gpus = placements[:1] if slot.shape.get("has_cpu_actors") else placements
    return Placed(
        kind="placed",
        worker=slot.worker,
        experiment=experiment,
        shape=slot.shape,
        placements=[(each.node, each.devices) for each in placements],
        devices=[each.numbers for each in placements] if all(p.numbers for p in with_gpus) else [],
    )
