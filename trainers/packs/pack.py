"""A pack's main loop: members join, train one step in each round, and leave."""

import gc
import time
from collections.abc import Hashable, Iterator

import torch

from rungway.common.protocol import Ending
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.function import corrupts_process
from rungway.trainers.packs import rounds
from rungway.trainers.packs.channel import PackChannel
from rungway.trainers.packs.checkpoint_cache import CheckpointCache
from rungway.trainers.packs.graphs import runs_side_by_side
from rungway.trainers.packs.member import PackMember
from rungway.trainers.packs.member_job import MemberJob
from rungway.trainers.packs.rounds import WorkUnit
from rungway.trainers.packs.sizing import PackSizer
from rungway.trainers.packs.stacks import StackEntry, StackPool
from rungway.trainers.recipes.supervised.training import SupervisedTrainer, epoch_metrics

_CACHE_SHARE = 0.15
_MOST_CACHED, _MOST_CACHED_FOR_A_GPU = 2**28, 2**30
_LEAST_WAIT_SECONDS = 0.25
_BY_SHAPES = ", fused by their shapes"


class Pack:
    def __init__(
        self,
        context: Context,
        trainer: SupervisedTrainer,
        channel: PackChannel,
        stacks: StackPool,
        sizer: PackSizer | None,
    ) -> None:
        """With a `sizer`, measurements decide what is fused and how many trials the pack holds."""
        self._context = context
        self._trainer = trainer
        self._channel = channel
        self._stacks = stacks
        self._sizer = sizer
        self._is_on_gpu = runs_side_by_side(stacks.device)
        cached = _CACHE_SHARE * stacks.memory
        most = _MOST_CACHED_FOR_A_GPU if self._is_on_gpu else _MOST_CACHED
        self._checkpoint_cache = CheckpointCache(min(cached, most))
        self._memory = stacks.memory - (0 if self._is_on_gpu else 2 * cached)
        self._size_status = f"up to {channel.size} trials on a worker"
        self._refusal: str | None = None
        self._ceiling = float("inf")
        self._members: list[PackMember] = []
        self._settings = trainer.project.fingerprints()

    def run(self) -> None:
        """Train jobs until the worker is no longer needed, or should continue unpacked."""
        self._channel.exchange(_LEAST_WAIT_SECONDS)
        while self._members or self._wait_for_jobs():
            arrivals = self._channel.arrivals()
            before, began = len(self._members) + len(arrivals), time.perf_counter()
            for member_job in arrivals:
                self._admit(member_job)
            self._round()
            self._let_go()
            if len(self._members) < before:
                # A round with a few empty rows costs less than waiting for them to be filled.
                timeout = max(time.perf_counter() - began, _LEAST_WAIT_SECONDS)
                self._channel.exchange(timeout if len(self._members) < 0.75 * before else 0)

    def _let_go(self) -> None:
        for member in self._members:
            if member.is_over:
                member.close()
        self._members = [member for member in self._members if not member.is_over]

    def _wait_for_jobs(self) -> bool:
        self._channel.client.meter.idle()
        has_jobs = self._channel.wait_for_jobs()
        self._channel.client.meter.begin()
        return has_jobs

    def _admit(self, member_job: MemberJob) -> None:
        if member_job.order or len(self._members) >= self._channel.size:
            member_job.end(None, Ending(outcome="interrupted"))
            return
        began = time.perf_counter()
        member = PackMember(self._context, member_job, self._checkpoint_cache, self._trainer)
        try:
            member.prepare()
        except (Exception, SystemExit) as error:
            self._handle_error([member], None, error)
            self._check_settings()
        else:
            self._check_settings()
            self._members.append(member)
            if member.fusability.refusal:
                self._set_unfused_status(member.fusability.refusal)
            held = sum(each.fusability.bytes for each in self._members)
            if held + member.fusability.bytes > self._memory:
                self._limit(len(self._members), "as memory holds no more")
        member_job.add_output(self._channel.client.output.take(final=True))
        self._charge([member_job], time.perf_counter() - began)

    def _charge(self, member_jobs: list[MemberJob], seconds: float) -> None:
        """Divide the usage since the last call among these jobs, and peaks among all members."""
        used = self._channel.client.meter.take_usage() | {"seconds": seconds}
        held = len(self._members) or 1
        share = {n: used[n] / (held if n.startswith("peak_") else len(member_jobs)) for n in used}
        for member_job in member_jobs:
            member_job.charge(share)

    def _check_settings(self) -> None:
        """Stop packing if building a model has changed a global variable that all members share."""
        project = self._trainer.project
        if not self._members:
            self._settings = project.fingerprints()
        elif changes := project.changes_since(self._settings):
            self._limit(0, f"as building a trial changes {changes[0]}, which all would share")

    # A round

    def _round(self) -> None:
        groups: dict[Hashable, list[PackMember]] = {}
        for member in self._members:
            groups.setdefault(member.fusability.stack_key, []).append(member)
        self._stacks.free_all_but(groups)
        plan = [part for alike in groups.values() for part in self._parts(alike)]
        plan.sort(key=lambda part: part[1] is None)
        seconds, done = 0.0, 0
        for turn in [plan] if self._is_on_gpu else [[part] for part in plan]:
            self._obey_orders()
            if units := [unit for part in turn if (unit := self._unit(*part))]:
                seconds += self._train(units)
                done += sum(len(unit.members) for unit in units)
            if self._sizer and self._channel.size and done:
                self._resize(self._sizer, len(groups), seconds, done == len(self._members))

    def _parts(
        self, alike: list[PackMember]
    ) -> Iterator[tuple[list[PackMember], StackEntry | None]]:
        try:
            entry = self._stack_entry_for(alike)
            for member in () if entry else alike:
                member.leave_stack()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._handle_error(alike, None, error)
            return
        if entry:
            yield alike, entry
            return
        yield from (([member], None) for member in alike)
        if (idle := self._stacks.known(alike[0].fusability)) and idle.stack:
            idle.stack.set_members([])

    def _stack_entry_for(self, alike: list[PackMember]) -> StackEntry | None:
        first = alike[0]
        # On a GPU a stack of one is worth having, for its graph.
        if first.fusability.refusal or (len(alike) == 1 and not self._is_on_gpu):
            return None
        entry = self._stacks.known(first.fusability)
        if entry is None and (not self._sizer or self._sizer.may_gain(len(alike))):
            entry = self._stacks.examine_if_affordable(first.setup, first.fusability)
        if entry and entry.refusal:
            self._set_unfused_status(entry.refusal)
        if entry is None or entry.refusal or not entry.stack:
            return None
        pays = not entry.speed or entry.speed.gain(len(alike)) > 1 or self._is_on_gpu
        return entry if pays else None

    def _unit(self, members: list[PackMember], entry: StackEntry | None) -> WorkUnit | None:
        if not (members := [member for member in members if not member.is_over]):
            return None
        if not (entry and entry.stack):
            return WorkUnit(members, None, members[0].stream)
        try:
            entry.stack.set_members([member.learner for member in members])
        except Exception as error:
            self._handle_error(members, entry, error)
            return None
        by_learner = {member.learner: member for member in members}
        for member in members:
            member.stack = entry.stack
        return WorkUnit(
            [by_learner[learner] for learner in entry.stack.members], entry.stack, entry.stream
        )

    def _train(self, units: list[WorkUnit]) -> float:
        seconds = rounds.train(units)
        output = self._channel.client.output.take(final=True)
        member_jobs = [member.member_job for unit in units for member in unit.members]
        self._charge(member_jobs, seconds)
        share = seconds / len(member_jobs)
        for unit in units:
            entry = self._stacks.known(unit.members[0].fusability) if unit.stack else None
            for member in unit.members:
                member.member_job.add_output(output)
            if unit.error:
                self._handle_error(unit.members, entry, unit.error)
            for member, result in zip(unit.members, unit.results, strict=False):
                member.wait_for_data(result.data_seconds)
                try:
                    member.finish_step(epoch_metrics(result.trained, result.tested))
                except Exception as error:
                    self._handle_error([member], None, error)
            self._channel.wait_for_backlog(unit.members[0].member_job)
            if self._sizer:
                gain = entry.speed.gain(len(unit.members)) if entry and entry.speed else 1
                self._sizer.note(share * len(unit.members), gain, len(self._members))
        return seconds

    def _obey_orders(self) -> None:
        """Give back the members that must leave.

        This runs between work units, so that a pause need not wait for a whole round.
        """
        staying = [member for member in self._members if not member.is_over]
        for place, member in enumerate(staying):
            if member.member_job.order or place >= self._channel.size:
                member.hand_back(is_whole=True)

    # Changes of plan

    def _set_status(self, size: str) -> None:
        """Say how large the pack is, without dropping the news that some trials are not fused."""
        self._size_status = size
        if self._refusal and self._channel.size:
            size = f"{size}; some trials cannot be fused, as {self._refusal}"
        self._channel.client.packing = size

    def _set_unfused_status(self, refusal: str) -> None:
        self._refusal = refusal
        if refusal not in (self._channel.client.packing or ""):
            self._set_status(self._size_status.removesuffix(_BY_SHAPES))

    def _limit(self, size: int, why: str) -> None:
        self._ceiling = min(self._ceiling, size)
        if size < self._channel.size:
            self._channel.size = size if size > 1 else 0
            self._set_status(
                f"up to {size} trials on a worker, {why}" if size > 1 else f"off, {why}"
            )

    def _resize(self, sizer: PackSizer, groups: int, seconds: float, is_round_over: bool) -> None:
        size = sizer.next_size(
            self._channel.size, len(self._members), groups, seconds, is_round_over
        )
        if size == 0:
            self._limit(0, "as too few of the trials have the same shape for fusing to gain")
        elif size < self._channel.size:
            self._limit(size, "as a step of more would take too long")
        elif size > self._channel.size and self._channel.size < self._ceiling:
            self._channel.size = int(min(size, self._ceiling))
            how = "" if self._refusal else _BY_SHAPES
            self._set_status(f"up to {self._channel.size} trials on a worker{how}")

    def _handle_error(
        self, members: list[PackMember], entry: StackEntry | None, error: BaseException
    ) -> None:
        """Fail a trial that raised an error alone, or give back the members of a stack that did.

        Members that are given back continue from their last checkpoints.
        """
        if is_out_of_memory(error):
            self._limit(len(self._members) // 2, "as more ran out of memory")
        elif corrupts_process(error):
            raise error  # The service then runs these trials apart, to find the faulty one.
        elif entry:
            entry.refusal = f"it failed in a stack ({error!r:.200})"
            self._set_unfused_status(entry.refusal)
        else:
            members[0].fail(error, more=True)
            return
        for member in members:
            member.hand_back(is_whole=False)
        if entry and entry.stack:
            entry.stack.release()
        staying = {each.fusability.stack_key for each in self._members if not each.is_over}
        self._stacks.free_all_but(staying, spared=0)
        error.__traceback__ = None  # Its frames hold the memory.
        self._checkpoint_cache.clear()
        gc.collect()
        torch.cuda.empty_cache()
