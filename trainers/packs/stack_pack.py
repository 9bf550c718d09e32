"""A pack of the supervised recipe, which fuses the members that are alike into stacks."""

from collections.abc import Hashable, Iterator

from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.function import corrupts_process
from rungway.trainers.packs import rounds
from rungway.trainers.packs.channel import PackChannel
from rungway.trainers.packs.graphs import runs_side_by_side
from rungway.trainers.packs.member_job import MemberJob
from rungway.trainers.packs.pack import Pack
from rungway.trainers.packs.rounds import WorkUnit
from rungway.trainers.packs.sizing import PackSizer
from rungway.trainers.packs.stack_member import StackMember
from rungway.trainers.packs.stacks import StackEntry, StackPool
from rungway.trainers.recipes.supervised.training import SupervisedTrainer, epoch_metrics

_BY_SHAPES = ", fused by their shapes"


class StackPack(Pack[StackMember]):
    def __init__(
        self,
        context: Context,
        trainer: SupervisedTrainer,
        channel: PackChannel,
        stacks: StackPool,
        sizer: PackSizer | None,
    ) -> None:
        """With a `sizer`, measurements decide what is fused and how many trials the pack holds."""
        self._is_on_gpu = runs_side_by_side(stacks.device)
        super().__init__(context, channel, stacks.memory, self._is_on_gpu)
        self._trainer = trainer
        self._stacks = stacks
        self._sizer = sizer
        self._size_status = f"up to {channel.size} trials on a worker"
        self._refusal: str | None = None
        self._settings = trainer.project.fingerprints()

    def _new_member(self, member_job: MemberJob) -> StackMember:
        cache = self._checkpoint_cache
        return StackMember(self._context, member_job, cache, self._times, self._trainer)

    def _after_building(self, member: StackMember | None) -> None:
        """Stop packing if building a model has changed a global variable that all members share."""
        project = self._trainer.project
        if not self._members:
            self._settings = project.fingerprints()
        elif changes := project.changes_since(self._settings):
            self._limit(0, f"as building a trial changes {changes[0]}, which all would share")
        if member and member.fusability.refusal:
            self._set_unfused_status(member.fusability.refusal)

    # A round

    def _round(self) -> None:
        groups: dict[Hashable, list[StackMember]] = {}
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
        self, alike: list[StackMember]
    ) -> Iterator[tuple[list[StackMember], StackEntry | None]]:
        try:
            entry = self._stack_entry_for(alike)
            for member in () if entry else alike:
                member.leave_stack()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._handle_error(alike, error)
            return
        if entry:
            yield alike, entry
            return
        yield from (([member], None) for member in alike)
        if (idle := self._stacks.known(alike[0].fusability)) and idle.stack:
            idle.stack.set_members([])

    def _stack_entry_for(self, alike: list[StackMember]) -> StackEntry | None:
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

    def _unit(self, members: list[StackMember], entry: StackEntry | None) -> WorkUnit | None:
        if not (members := [member for member in members if not member.is_over]):
            return None
        if not (entry and entry.stack):
            return WorkUnit(members, None, members[0].stream)
        try:
            entry.stack.set_members([member.learner for member in members])
        except Exception as error:
            self._handle_stack_error(members, entry, error)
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
                self._handle_stack_error(unit.members, entry, unit.error)
            for member, result in zip(unit.members, unit.results, strict=False):
                member.wait_for_data(result.data_seconds)
                try:
                    metrics = epoch_metrics(result.trained, result.tested, member.setup.training)
                    member.finish_step(metrics)
                except Exception as error:
                    self._handle_error([member], error)
            self._channel.wait_for_backlog(unit.members[0].member_job)
            if self._sizer:
                gain = entry.speed.gain(len(unit.members)) if entry and entry.speed else 1
                self._sizer.note(share * len(unit.members), gain, len(self._members))
        return seconds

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

    def _handle_stack_error(
        self, members: list[StackMember], entry: StackEntry | None, error: BaseException
    ) -> None:
        """Give back the members of a stack that raised an error, to meet it alone or not at all."""
        if entry and not (is_out_of_memory(error) or corrupts_process(error)):
            entry.refusal = f"it failed in a stack ({error!r:.200})"
            self._set_unfused_status(entry.refusal)
            self._give_back(members, error)
        else:
            self._handle_error(members, error)

    def _free_unused(self) -> None:
        staying = {each.fusability.stack_key for each in self._members if not each.is_over}
        self._stacks.free_all_but(staying, spared=0)
