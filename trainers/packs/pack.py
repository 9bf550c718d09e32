"""A pack's life: members come, train a step in each round, and leave."""

import gc
import time
from collections.abc import Hashable, Iterator

import torch

from rungway.common.protocol import Ending
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.function import spoils_the_process
from rungway.trainers.packs import rounds
from rungway.trainers.packs.graphs import runs_side_by_side
from rungway.trainers.packs.member import Member
from rungway.trainers.packs.parking import Parking
from rungway.trainers.packs.rounds import Unit
from rungway.trainers.packs.sizing import Review
from rungway.trainers.packs.stacks import Kind, Stacks
from rungway.trainers.recipes.supervised.training import RecipeTrainer, epoch_metrics
from rungway.trainers.worker.member_job import MemberJob
from rungway.trainers.worker.pack_channel import PackChannel

_PARKED_SHARE = 0.15
_MOST_PARKED_ON_HOST = 2**28
_LEAST_PATIENCE_SECONDS = 0.25


class Pack:
    def __init__(
        self,
        context: Context,
        trainer: RecipeTrainer,
        link: PackChannel,
        stacks: Stacks,
        review: Review | None,
    ) -> None:
        """With a `review`, measurements decide what is fused and how many trials it holds."""
        self._context = context
        self._trainer = trainer
        self._link = link
        self._stacks = stacks
        self._review = review
        self._is_on_gpu = runs_side_by_side(stacks.device)
        parked = _PARKED_SHARE * stacks.memory
        self._parking = Parking(parked if self._is_on_gpu else min(parked, _MOST_PARKED_ON_HOST))
        self._memory = stacks.memory - 2 * parked
        self._ceiling = float("inf")
        self._members: list[Member] = []
        self._settings = trainer.project.marks()

    def run(self) -> None:
        """Until the worker is no longer needed, or should go on unpacked."""
        self._link.exchange(_LEAST_PATIENCE_SECONDS)
        while self._members or self._wait_for_jobs():
            arrivals = self._link.arrivals()
            before, began = len(self._members) + len(arrivals), time.perf_counter()
            for seat in arrivals:
                self._admit(seat)
            self._round()
            self._members = [member for member in self._members if not member.is_over]
            if len(self._members) < before:
                # A round with a few empty rows costs less than waiting for them to be filled.
                patience = max(time.perf_counter() - began, _LEAST_PATIENCE_SECONDS)
                self._link.exchange(patience if len(self._members) < 0.75 * before else 0)

    def _wait_for_jobs(self) -> bool:
        self._link.caller.meter.rest()
        has_jobs = self._link.wait_for_jobs()
        self._link.caller.meter.begin()
        return has_jobs

    def _admit(self, seat: MemberJob) -> None:
        if seat.order or len(self._members) >= self._link.size:
            seat.end(None, Ending(outcome="interrupted"))
            return
        began = time.perf_counter()
        member = Member(self._context, seat, self._parking, self._trainer)
        try:
            member.prepare()
        except (Exception, SystemExit) as error:
            self._mishap([member], None, error)
            self._check_settings()
        else:
            self._check_settings()
            self._members.append(member)
            if member.fit.refusal:
                self._say_unfused(member.fit.refusal)
            if sum(each.fit.bytes for each in self._members) + member.fit.bytes > self._memory:
                self._limit(len(self._members), "as memory holds no more")
        seat.add_output(self._link.caller.output.take(final=True))
        self._charge([seat], time.perf_counter() - began)

    def _charge(self, seats: list[MemberJob], seconds: float) -> None:
        """These share what was used since the last call. The pack's memory is shared by all."""
        lap, held = self._link.caller.meter.lap() | {"seconds": seconds}, len(self._members) or 1
        share = {n: lap[n] / (held if n.startswith("peak_") else len(seats)) for n in lap}
        for seat in seats:
            seat.charge(share)

    def _check_settings(self) -> None:
        """If building a model sets a global variable, the other members may not train under it."""
        project = self._trainer.project
        if not self._members:
            self._settings = project.marks()
        elif changes := project.changes_since(self._settings):
            self._limit(0, f"as building a trial changes {changes[0]}, which all would share")

    # A round

    def _round(self) -> None:
        kinds: dict[Hashable, list[Member]] = {}
        for member in self._members:
            kinds.setdefault(member.fit.kind, []).append(member)
        self._stacks.free_all_but(kinds)
        plan = [part for alike in kinds.values() for part in self._parts(alike)]
        plan.sort(key=lambda part: part[1] is None)
        seconds, done = 0.0, 0
        for turn in [plan] if self._is_on_gpu else [[part] for part in plan]:
            self._heed_orders()
            if units := [unit for part in turn if (unit := self._unit(*part))]:
                seconds += self._train(units)
                done += sum(len(unit.members) for unit in units)
            if self._review and self._link.size and done:
                self._resize(self._review, len(kinds), seconds, done == len(self._members))

    def _parts(self, alike: list[Member]) -> Iterator[tuple[list[Member], Kind | None]]:
        if kind := self._kind_to_fuse(alike):
            yield alike, kind
            return
        for member in alike:
            member.leave_stack()
            yield [member], None
        if (idle := self._stacks.known(alike[0].fit)) and idle.stack:
            idle.stack.seat([])

    def _kind_to_fuse(self, alike: list[Member]) -> Kind | None:
        first = alike[0]
        # On a GPU a stack of one is worth having, for its graph.
        if first.fit.refusal or (len(alike) == 1 and not self._is_on_gpu):
            return None
        kind = self._stacks.known(first.fit)
        if kind is None and (not self._review or self._review.may_gain(len(alike))):
            kind = self._stacks.study_if_affordable(first.materials, first.fit)
            if kind and kind.refusal:
                self._say_unfused(kind.refusal)
        if kind is None or kind.refusal or not kind.stack:
            return None
        return (
            kind if not kind.speed or kind.speed.gain(len(alike)) > 1 or self._is_on_gpu else None
        )

    def _unit(self, members: list[Member], kind: Kind | None) -> Unit | None:
        if not (members := [member for member in members if not member.is_over]):
            return None
        if not (kind and kind.stack):
            return Unit(members, None, members[0].lane)
        try:
            kind.stack.seat([member.solo for member in members])
        except Exception as error:
            self._mishap(members, kind, error)
            return None
        by_solo = {member.solo: member for member in members}
        for member in members:
            member.stack = kind.stack
        return Unit([by_solo[solo] for solo in kind.stack.seated], kind.stack, kind.lane)

    def _train(self, units: list[Unit]) -> float:
        seconds = rounds.train(units)
        output = self._link.caller.output.take(final=True)
        seats = [member.seat for unit in units for member in unit.members]
        self._charge(seats, seconds)
        share = seconds / len(seats)
        for unit in units:
            kind = self._stacks.known(unit.members[0].fit) if unit.stack else None
            for member in unit.members:
                member.seat.add_output(output)
            if unit.error:
                self._mishap(unit.members, kind, unit.error)
            for member, outcome in zip(unit.members, unit.outcomes, strict=False):
                member.wait_for_data(outcome.data_seconds)
                try:
                    member.finish_step(epoch_metrics(outcome.trained, outcome.tested))
                except Exception as error:
                    self._mishap([member], None, error)
            self._link.keep_up(unit.members[0].seat)
            if self._review:
                gain = kind.speed.gain(len(unit.members)) if kind and kind.speed else 1
                self._review.note(share * len(unit.members), gain, len(self._members))
        return seconds

    def _heed_orders(self) -> None:
        """Between two units, so that a pause need not wait for a whole round."""
        staying = [member for member in self._members if not member.is_over]
        for place, member in enumerate(staying):
            if member.seat.order or place >= self._link.size:
                member.hand_back(is_whole=True)

    # Changes of plan

    def _say(self, packing: str) -> None:
        self._link.caller.packing = packing

    def _say_unfused(self, refusal: str) -> None:
        self._say(f"some trials cannot be fused, as {refusal}")

    def _limit(self, size: int, why: str) -> None:
        self._ceiling = min(self._ceiling, size)
        if size < self._link.size:
            self._link.size = size if size > 1 else 0
            self._say(f"up to {size} trials on a worker, {why}" if size > 1 else f"off, {why}")

    def _resize(self, review: Review, kinds: int, seconds: float, is_round_over: bool) -> None:
        size = review.next_size(self._link.size, len(self._members), kinds, seconds, is_round_over)
        if size == 0:
            self._limit(0, "as too few of the trials have the same shape for fusing to gain")
        elif size < self._link.size:
            self._limit(size, "as a step of more would take too long")
        elif size > self._link.size and self._link.size < self._ceiling:
            self._link.size = int(min(size, self._ceiling))
            self._say(f"up to {self._link.size} trials on a worker, fused by their shapes")

    def _mishap(self, members: list[Member], kind: Kind | None, error: BaseException) -> None:
        """Only a trial that failed alone is to blame. Others go on from their last checkpoints."""
        if is_out_of_memory(error):
            self._limit(len(self._members) // 2, "as more ran out of memory")
        elif spoils_the_process(error):
            raise error  # The service takes the pack apart, to find the culprit.
        elif kind:
            kind.refusal = f"it failed in a stack ({error!r:.200})"
            self._say_unfused(kind.refusal)
        else:
            members[0].fail(error, more=True)
            return
        for member in members:
            member.hand_back(is_whole=False)
        if kind and kind.stack:
            kind.stack.release()
        error.__traceback__ = None  # Its frames hold the memory.
        self._parking.clear()
        gc.collect()
        torch.cuda.empty_cache()
