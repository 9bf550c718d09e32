"""The scheduler of PBT (Jaderberg et al.), PB2 and leagues: truncation selection.

It decides which member trains next, and which members are replaced by clones of which donors.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedDict

from rungway.search.events import MANUAL, Opened, Promoted, Result, Stopped, TrialEvent
from rungway.search.ranking.ranks import Entry
from rungway.search.schedulers.base import Scheduler
from rungway.search.schedulers.rungs import StepResults
from rungway.search.seeds import derive_generator
from rungway.search.setup import Setup
from rungway.spec.methods import PopulationSpec
from rungway.wire import Rung

# A member is dropped after this many of its trials fail or diverge without getting any further.
# Otherwise a search in which every trial fails would never end.
_MAX_FAILURES = 10


class NextTrial(NamedTuple):
    """A decision to give a vacant member a trial at `step`: a clone of `parent`, or a new one."""

    parent: int | None
    step: int


@dataclass(eq=False)
class _Member:
    """A member of the population. It runs one trial at a time, and outlives those trials."""

    trial: int | None = None  # None while the member is vacant
    step: int = 0  # of its last result
    stop_step: int | None = None  # set while it trains
    keys: dict[int, float] = field(default_factory=dict)  # its trial's results, by step
    furthest: int = 0  # the highest step that any of its trials reached
    failures: int = 0  # failed or diverged trials since then
    competes: bool = True  # If false, it is neither ranked nor cloned.
    starts_afresh: bool = False  # If true, its next trial is a new configuration, not a clone.

    @property
    def priority(self) -> tuple[int, float, int]:
        """The order of training: the lowest step first, then vacant members, then the best."""
        key = self.keys.get(self.step, -math.inf)
        return self.step, key, -1 if self.trial is None else self.trial


class _Generation(StepResults):
    """The members' results at one step, and the donors among them."""

    def __init__(self, step: int, setup: Setup) -> None:
        super().__init__(step, setup.ordering)
        self.donors: list[Entry] = []  # the best trials that have a checkpoint here


class PopulationScheduler(Scheduler):
    """Replaces the worst members with clones of the best, every `interval` steps.

    Members are compared only at equal steps, and a clone starts at the step of the comparison. A
    member is compared when it is next to train, once more than half of the population has reached
    its step. A member that is ahead of that continues, unless it was among the worst at the last
    step that more than half had reached.
    """

    pauses = True

    def __init__(self, setup: Setup, options: PopulationSpec, noncompeting: int = 0) -> None:
        """The last `noncompeting` members are neither ranked nor cloned."""
        super().__init__(setup)
        self._competitors = options.population - noncompeting
        self._options = options
        self._members = [
            _Member(competes=at < self._competitors) for at in range(options.population)
        ]
        self._member_of: dict[int, _Member] = {}
        self._generations: SortedDict[int, _Generation] = SortedDict()
        self._opened = 0
        self._forbidden: set[int] = set()  # trials that break a `forbid` rule added later

    def next_stop(self, trial: int, step: int) -> int:
        interval = self._options.interval
        return min((step // interval + 1) * interval, self.setup.max_steps)

    def plan(self, trials: int) -> list[list[Rung]]:
        return [[Rung(trials=self._options.population, steps=self.setup.max_steps)]]

    @property
    def donors(self) -> set[tuple[int, int]]:
        """The checkpoints that a clone may still start from, as (trial, step)."""
        return {(trial, g.step) for g in self._generations.values() for _, trial in g.donors}

    @property
    def idle_members(self) -> int:
        """How many members have no job."""
        return sum(member.stop_step is None for member in self._members)

    def competes(self, trial: int) -> bool:
        """Return whether the trial is ranked against the others, and may be cloned."""
        return self._member_of[trial].competes

    # Events

    def observe(self, event: TrialEvent) -> None:
        if isinstance(event, Opened):
            self._opened += 1
            if not self.setup.space.allows(event.params):
                self._forbidden.add(event.trial)
            member = self._new_member() if event.origin == MANUAL else self._member_for(event)
            member.trial = event.trial
            member.step, member.stop_step = event.start_step, event.stop_step
            self._member_of[event.trial] = member
        elif isinstance(event, Promoted):
            self._member_of[event.trial].stop_step = event.stop_step
        elif isinstance(event, Stopped):
            self._vacate(event.trial)
        else:
            self._record(event, self._member_of[event.trial])
        # No member will be compared or cloned below the lowest step of any member.
        floor = min((member.step for member in self._members), default=math.inf)
        while self._generations and self._generations.peekitem(0)[0] < floor:
            self._generations.popitem(0)

    def _new_member(self) -> _Member:
        """Let the population grow by one, for a trial that a user brings in."""
        self._competitors += 1
        self._members.append(_Member())
        return self._members[-1]

    def _member_for(self, opened: Opened) -> _Member:
        """Find the vacant member that a trial was opened for, which its event does not name."""
        vacant = sorted((m for m in self._members if m.trial is None), key=lambda m: m.step)
        decision = NextTrial(opened.parent, opened.start_step)
        matching = (
            member
            for can_sample in (True, False)
            for member in vacant
            if self._next_trial(member, can_sample) == decision
        )
        return next(matching, None) or (vacant[0] if vacant else self._new_member())

    def _vacate(self, trial: int) -> None:
        member = self._member_of.pop(trial)
        member.trial, member.stop_step, member.keys = None, None, {}

    def _record(self, result: Result, member: _Member) -> None:
        assert member.stop_step is not None
        generation = self._generations.setdefault(
            member.stop_step, _Generation(member.stop_step, self.setup)
        )
        member.stop_step = None
        if not result.is_valid:
            generation.failures += member.competes
            for earlier in self._generations.values():
                earlier.donors = [entry for entry in earlier.donors if entry[1] != result.trial]
            self._vacate(result.trial)
            member.failures += 1
            if member.failures >= _MAX_FAILURES:
                self._members.remove(member)
            return
        entry = (self.setup.ordering.key(result.metrics), result.trial)
        if member.competes:
            generation.ranked.add(entry)
            member.keys[generation.step] = entry[0]
        if result.outcome == "completed":
            self._members.remove(self._member_of.pop(result.trial))
            return
        member.step = generation.step
        if member.step > member.furthest:
            member.furthest, member.failures = member.step, 0
        if result.is_saved and member.competes:
            generation.donors.append(entry)
        generation.donors.sort(key=generation.place)
        del generation.donors[self._truncation_size(self._competitors) :]

    # Decisions

    def next_move(self, can_sample: bool) -> Promoted | Stopped | NextTrial | None:
        """Return the move for the most urgent idle member, or None if all must wait.

        `can_sample` is whether the sampler may still be asked for a new configuration.
        """
        idle = [member for member in self._members if member.stop_step is None]
        is_stalled = len(idle) == len(self._members)
        for member in sorted(idle, key=lambda member: member.priority):
            if member.trial is None:
                if next_trial := self._next_trial(member, can_sample):
                    return next_trial
                continue
            if reason := self.reason_to_retire(member.trial):
                if self._next_trial(member, can_sample=False):
                    return Stopped(member.trial, reason)
                if not is_stalled:
                    continue  # No donor has reached its step yet.
            generation = self._last_comparable_generation(member)
            if (
                generation
                and self.can_compare(member.trial, generation.step)
                and self._should_replace(member.trial, generation)
            ):
                if generation.step == member.step:
                    return Stopped(member.trial, self._describe(member.trial, generation))
                if not is_stalled:
                    continue  # Training would be wasted, so it waits to be compared at this step.
            return Promoted(member.trial, self.next_stop(member.trial, member.step))
        return None

    def can_compare(self, trial: int, step: int) -> bool:
        """Return whether the trial's result at this step is a fair basis for replacing it."""
        return True

    def reason_to_retire(self, trial: int) -> str | None:
        """Return why a waiting trial should be replaced whatever its rank, or None."""
        return None

    def _truncation_size(self, members: int) -> int:
        """Return how many of this many members count as the best, and as many as the worst."""
        return max(1, min(math.ceil(round(members * self._options.truncation, 9)), members // 2))

    def _kept(self, generation: _Generation) -> int:
        """Return how many of the generation are not among the worst."""
        return len(generation) - self._truncation_size(len(generation))

    def _last_comparable_generation(self, member: _Member) -> _Generation | None:
        """Return the member's latest generation that more than half of the competitors reached."""
        half = max(1, sum(each.competes for each in self._members) // 2)
        for step in self._generations.irange(maximum=member.step, reverse=True):
            if step in member.keys and len(self._generations[step]) > half:
                return self._generations[step]
        return None

    def _entry(self, trial: int, generation: _Generation) -> Entry:
        return self._member_of[trial].keys[generation.step], trial

    def _should_replace(self, trial: int, generation: _Generation) -> bool:
        """Return whether the trial is among the worst, and ranks below every eligible donor."""
        place = generation.place(self._entry(trial, generation))
        donors = self._eligible_donors(generation)
        return bool(donors) and place > max(generation.place(donors[-1]), self._kept(generation))

    def _eligible_donors(self, generation: _Generation) -> list[Entry]:
        allowed = [entry for entry in generation.donors if entry[1] not in self._forbidden]
        return allowed[: self._truncation_size(len(generation))]

    def _describe(self, trial: int, generation: _Generation) -> str:
        return generation.describe(self._entry(trial, generation), self._kept(generation))

    def _next_trial(self, member: _Member, can_sample: bool = True) -> NextTrial | None:
        """Choose how a vacant member continues, or return None if it cannot yet.

        It gets a clone if there is a donor at or past its step. At step 0 it gets a new
        configuration instead, unless those keep failing or have run out.
        """
        if member.starts_afresh and can_sample and member.failures < 2:
            return NextTrial(None, member.step)
        if member.step or member.failures > 1 or not can_sample:
            for step in self._generations.irange(minimum=member.step):
                if donors := self._eligible_donors(self._generations[step]):
                    generator = derive_generator(self.setup.seed, "donor", self._opened)
                    return NextTrial(generator.choice(donors)[1], step)
        return NextTrial(None, 0) if can_sample else None

    def standing(self, trial: int) -> str | None:
        generation = self._last_comparable_generation(self._member_of[trial])
        return self._describe(trial, generation) if generation else None
