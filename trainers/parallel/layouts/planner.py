"""Chooses the layout for one job. All ranks take part, and rank 0 decides."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from rungway.common.templates import as_yaml
from rungway.trainers.common import randomness
from rungway.trainers.common.errors import TryAgain
from rungway.trainers.common.memory import room_for_a_rank
from rungway.trainers.common.profiles import Profiles, hardware
from rungway.trainers.parallel.batches import image_of, structure_of, tensors_of
from rungway.trainers.parallel.collectives.profile import Locality, Profile
from rungway.trainers.parallel.distributed import (
    all_reduce,
    destroy_unused_groups,
    gather_to_rank_zero,
    own_rank,
    run_on_rank_zero,
    world_group,
    world_size,
)
from rungway.trainers.parallel.hybrid import uncompiled
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.layouts import timed_runs
from rungway.trainers.parallel.layouts.candidates import ParallelBlock
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost, probe
from rungway.trainers.parallel.layouts.ranking import Ranker, growth_of
from rungway.trainers.parallel.planning import ModelInspector
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.task import Epoch, Task
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.wire import LayoutRanking, RankedLayout

_USABLE = 0.85  # the fraction of the free memory to plan for, as predictions err
_SHRINKAGE = 0.7  # the next layout's memory, relative to one that ran out
_LISTED = 10


class PlannerContext(NamedTuple):
    """What the planner needs to know about the trial, besides its model and data."""

    profiles: Profiles
    collectives: Mapping[Locality, Profile]
    experiment: str
    gpus: float
    updates: int | None = None  # of a full training, if that is known


class Planner:
    """Picks the fastest layout that fits, and a smaller one after running out of memory."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        epoch: Epoch,
        ranks: int,
        context: PlannerContext,
        scores: bool = True,
    ) -> None:
        """Without `scores`, the epoch's batch lacks what the loss needs."""
        self._scores = scores
        self._model, self._task, self._epoch = uncompiled(model), task, epoch
        self._ranks, self._context = ranks, context
        self._profiles = context.profiles
        self._ranks_a_host = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        # Rank 0 computes the key for all, because other ranks may be on other hardware.
        self._shape: str = run_on_rank_zero(self._describe)
        self._current: RankedLayout | None = None
        self._has_fallback = False

    def _describe(self) -> str:
        """Hash all that a ranking depends on. That leaves out rates, such as that of dropout."""
        task = self._task
        optimizer = task.make_optimizer([nn.Parameter(torch.zeros(1, 1))])
        facts = [
            [type(module).__qualname__ for module in self._model.modules()],
            [(w.shape, w.dtype, w.requires_grad) for w in self._model.parameters()],
            (*self._describe_batches(), task.is_mixed),
            (type(optimizer).__name__, bool(optimizer.defaults.get("momentum"))),
            (self._ranks, self._ranks_a_host, torch.get_num_threads(), self._context.gpus),
            torch.cuda.get_device_name() if task.device.type == "cuda" else hardware(),
            json.dumps(self._context.collectives),
        ]
        settings = [
            *(task.scales_loss, task.allows_tf32, task.channels_last),
            *(task.fused_optimizer, task.compile, task.cudnn_benchmark),
        ]
        if any(settings):
            facts.append(settings)  # Without them, a ranking that was stored earlier keeps its key.
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _describe_batches(self) -> tuple[object, ...]:
        epoch = self._epoch
        if epoch.whole is None:
            inputs = tensors_of(epoch.load(epoch.batches[0][:1]))[0]
            return len(epoch.batches[0]), inputs.shape, inputs.dtype
        # A user's batches differ in length, and a resumed trial begins with another one.
        image = image_of(epoch.whole)
        side = 1 if image is None else max(image.shape[2:])
        sizes = ((size - 1).bit_length() for size in (epoch.samples, side))
        return *sizes, structure_of(epoch.whole, with_sizes=False)

    @property
    def _values(self) -> int:
        """The size of a user's batch. It is 0 for a recipe, whose key has the shape."""
        return sum(tensor.numel() for tensor in tensors_of(self._epoch.whole))

    @functools.cached_property
    def _inspector(self) -> ModelInspector:
        return ModelInspector(self._model, self._task, self._epoch, self._scores)

    @property
    def _room(self) -> float:
        return _USABLE * room_for_a_rank(self._task.device, self._context.gpus)

    def _least_room(self) -> float:
        """Return on rank 0 the least room that any rank has."""
        # NCCL allocates a group's buffers at its first operation, and this group always stays.
        all_reduce(torch.zeros(1, device=self._task.device), world_group())
        return min(gather_to_rank_zero(self._room), default=0)

    def preview(self) -> LayoutRanking:
        """Return the stored ranking, or else one from predictions alone. It needs no gang."""
        cores = (os.cpu_count() or 1) / torch.get_num_threads()
        communication = CommunicationCost(
            contention=max(self._ranks / cores, 1) if self._task.device.type == "cpu" else 1,
            profiles=self._context.collectives,
        )
        return self._recall() or _abridged(self._predict(communication, self._room))

    def choose(self, worker_failures: int) -> ParallelBlock | None:
        """Return the `parallel` block to train with, or None for one rank that has not failed.

        Each earlier worker failure may have been for lack of memory, so it lowers the limit.
        """
        with randomness.seeded(0):
            overflow = run_on_rank_zero(
                lambda: self._profiles.read("overflows", self._overflow_subject)
            )
            if self._ranks == 1 and not (overflow or worker_failures):
                self._has_fallback = True
                return None
            ranking = run_on_rank_zero(self._recall) or self._rank(overflow, worker_failures)
            room = self._least_room()
            chosen, ranking = run_on_rank_zero(
                lambda: self._pick_and_rehearse(ranking, room, overflow, worker_failures)
            )
        vars(self).pop("_inspector", None)  # It would keep the whole model's weights alive.
        layouts = _others(ranking["layouts"], overflow)
        self._set_current(chosen, layouts, overflow)
        if own_rank() == 0:
            seconds = chosen["measured"] or chosen["seconds"]
            how = "measured" if chosen["measured"] else "predicted"
            print(
                f"parallel: {as_yaml(chosen['parallel'])} ({how} at {1000 * seconds:.3g} ms an "
                f"update; {ranking['valid']} layouts are valid on {self._ranks} ranks)"
            )
        return chosen["parallel"]

    def _pick_and_rehearse(
        self, ranking: LayoutRanking, room: float, overflow: Any, worker_failures: int
    ) -> tuple[RankedLayout, LayoutRanking]:
        """Pick a layout that passes the trainer's own checks, and drop those that did not.

        While ranking, one rehearsal stood for all cuts, and evaluation was not traced.
        """
        while True:
            layouts = _others(valid_layouts(ranking), overflow)
            chosen = _pick(layouts, _limit(layouts, room, overflow), worker_failures)
            try:
                self._rehearse(chosen)
            except LayoutError as error:
                ranking = _without(ranking, chosen, str(error))
            else:
                return chosen, ranking

    def _rehearse(self, ranked: RankedLayout) -> list[ChunkPlan]:
        layout = Layout.of(ranked["parallel"], self._ranks)
        return self._inspector.once(layout, lambda: self._inspector.plan_all_modes(layout))[0]

    def after_running_out(self) -> TryAgain | None:
        """Record that this layout ran out of memory, and return the error that retries the job.

        Any rank may call it. The experiment's trials of this shape then start with a smaller
        layout. Return None if there is no other layout to try.
        """
        if not self._has_fallback:
            return None
        overflow = self._current or {"memory": None, "parallel": None}
        self._profiles.write("overflows", self._overflow_subject, overflow)
        return TryAgain("a trial ran out of memory, and went on with another layout")

    @property
    def _overflow_subject(self) -> str:
        return f"{self._context.experiment} {self._shape}"

    def _set_current(self, layout: RankedLayout, among: list[RankedLayout], overflow: Any) -> None:
        """Record the layout in use, and whether there is another to fall back on.

        Predictions can be wrong, so even the smallest layout gets one fallback.
        """
        self._current = layout
        has_smaller = any(other["memory"] < layout["memory"] for other in among)
        self._has_fallback = has_smaller or (overflow is None and len(among) > 1)

    def _recall(self) -> LayoutRanking | None:
        stored = self._profiles.read("layouts", self._shape)
        if not stored or self._values > stored.pop("most_values", 0):
            return None
        ranking: LayoutRanking = stored
        return ranking if self._still_holds(ranking) else None

    def _still_holds(self, ranking: LayoutRanking) -> bool:
        """Check a stored ranking against this model, whose code may differ despite its shape."""
        layouts = [Layout.of(each["parallel"], self._ranks) for each in ranking["layouts"]]
        try:
            plans = self._rehearse(ranking["layouts"][0])
        except LayoutError:
            return False
        normalizes = any(plan.normalizes for plan in plans)
        return not (normalizes and any(layout.microbatches > 1 for layout in layouts))

    def _predict(self, communication: CommunicationCost, room: float) -> LayoutRanking:
        return Ranker(
            *(self._model, self._task, self._epoch, self._ranks, communication, room),
            *(self._inspector, self._scores),
        ).rank()

    def _can_time_a_copy(self) -> bool:
        """Whether a copy trains without the model itself, which a closure may hold on to."""
        whole = Layout.of({}, 1)
        if not self._scores or self._inspector.trace(whole).foreign_use:
            return False
        copy = Skeleton(self._model, torch.device("cpu")).model
        try:
            return not ModelInspector(copy, self._task, self._epoch).trace(whole).foreign_use
        except Exception:  # The model itself was traced, so only being a copy can be at fault.
            return False

    def _rank(self, overflow: Any, worker_failures: int) -> LayoutRanking:
        destroy_unused_groups()
        room = self._least_room()
        communication = probe(self._task.device, self._context.collectives, self._ranks_a_host)
        ranking = run_on_rank_zero(lambda: self._predict(communication, room))
        if not (layouts := ranking["layouts"]):
            return ranking
        limit = run_on_rank_zero(lambda: _limit(layouts, room, overflow))
        fitting = [each for each in _others(layouts, overflow) if each["memory"] <= limit]

        def time(tried: list[RankedLayout], updates: int) -> list[float]:
            fit_together = sum(each["memory"] for each in tried) <= limit / 2
            seconds = []
            for group in [tried] if fit_together else [[each] for each in tried]:
                self._set_current(max(group, key=lambda each: each["memory"]), layouts, overflow)
                blocks = [each["parallel"] for each in group]
                seconds += timed_runs.seconds_an_update(
                    self._model, blocks, self._task, self._epoch, updates
                )
            return seconds

        if fitting and world_size() > 1 and run_on_rank_zero(self._can_time_a_copy):
            timed_runs.measure(fitting, self._context.updates, time)
        destroy_unused_groups()

        def remember() -> LayoutRanking:
            kept = ranking
            for refused in (each for each in layouts if each["measured"] == math.inf):
                kept = _without(kept, refused, "the trainer refused it when it was to be timed")
            # Abridging must not leave only layouts that a rehearsal then refuses.
            ordered: LayoutRanking = {**kept, "layouts": sorted(kept["layouts"], key=_speed)}
            kept = _abridged(self._pick_and_rehearse(ordered, room, overflow, worker_failures)[1])
            most = self._values and self._values * growth_of(self._epoch, self._epoch.whole)
            size = {"most_values": most} if most else {}
            self._profiles.write("layouts", self._shape, {**kept, **size})
            return kept

        return run_on_rank_zero(remember)


def valid_layouts(ranking: LayoutRanking) -> list[RankedLayout]:
    """Return the ranked layouts, or raise `LayoutError` with the refusals if there are none."""
    if not ranking["layouts"]:
        reasons = "; ".join(f"{each['what']}: {each['why']}" for each in ranking["refusals"])
        raise LayoutError(f"no layout can train this model on {ranking['ranks']} ranks. {reasons}")
    return ranking["layouts"]


def _without(ranking: LayoutRanking, refused: RankedLayout, why: str) -> LayoutRanking:
    layouts = [each for each in ranking["layouts"] if each["parallel"] != refused["parallel"]]
    refusals = list(ranking["refusals"])
    if all(each["why"] != why for each in refusals):
        refusals.append({"what": as_yaml(refused["parallel"]), "why": why})
    return {**ranking, "valid": ranking["valid"] - 1, "layouts": layouts, "refusals": refusals}


def _speed(layout: RankedLayout) -> tuple[float, float]:
    return layout["measured"] or math.inf, layout["seconds"]


def _abridged(ranking: LayoutRanking) -> LayoutRanking:
    """Keep the best few layouts, timed ones first, and each later one that needs less memory."""
    layouts = sorted(ranking["layouts"], key=_speed)
    kept = layouts[:_LISTED]
    for layout in layouts[_LISTED:]:
        if all(layout["memory"] < other["memory"] for other in kept):
            kept.append(layout)
    return {**ranking, "layouts": kept}


def _others(layouts: list[RankedLayout], overflow: Any) -> list[RankedLayout]:
    """Leave out the layout that ran out of memory, unless it is the only one."""
    failed = overflow and overflow["parallel"]
    return [each for each in layouts if each["parallel"] != failed] or layouts


def _limit(layouts: list[RankedLayout], room: float, overflow: Any) -> float:
    if overflow is None:
        return room
    return min(room, _SHRINKAGE * float(overflow["memory"] or layouts[0]["memory"]))


def _pick(layouts: list[RankedLayout], limit: float, worker_failures: int) -> RankedLayout:
    """Return the fastest layout within the limit, or the smallest if none is predicted to fit."""
    smallest = min(layouts, key=lambda each: each["memory"])
    for _ in range(worker_failures + 1):
        chosen = next((each for each in layouts if each["memory"] <= limit), smallest)
        limit = _SHRINKAGE * chosen["memory"]
    return chosen
