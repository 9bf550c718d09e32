"""Population-based training (Jaderberg et al.): who trains next, and who takes whose weights."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedDict

from rungway.search.events import Opened, Promoted, Result, Stopped, TrialEvent
from rungway.search.ranking.ranks import Entry
from rungway.search.schedulers.base import Scheduler
from rungway.search.schedulers.rungs import Ranking
from rungway.search.seeds import derive_generator
from rungway.search.setup import Setup
from rungway.spec.methods import PopulationSpec
from rungway.wire import Rung

# A seat is given up after so many deaths with no progress, or a hopeless search would never end.
_PATIENCE = 10


class Refill(NamedTuple):
    """Fill an empty seat at `step`, from `parent`'s checkpoint or with a new configuration."""

    parent: int | None
    step: int


@dataclass(eq=False)
class _Seat:
    """A place in the population. It outlasts the trials that hold it."""

    trial: int | None = None
    step: int = 0  # of its last result
    stop_step: int | None = None  # set while it trains
    keys: dict[int, float] = field(default_factory=dict)  # its trial's results, by step
    furthest: int = 0
    deaths: int = 0
    competes: bool = True  # If not, it is neither compared with the others nor copied.
    starts_afresh: bool = False  # Its next trial is no clone, though it joins at this step.

    @property
    def turn(self) -> tuple[int, float, int]:
        """The least advanced goes first; then an empty seat, and then the best member."""
        key = self.keys.get(self.step, -math.inf)
        return self.step, key, -1 if self.trial is None else self.trial


class _Round(Ranking):
    def __init__(self, step: int, setup: Setup) -> None:
        super().__init__(step, setup.ordering)
        self.donors: list[Entry] = []  # the best that have a checkpoint here


class Population(Scheduler):
    """Members are compared only at equal steps, and a clone starts at the step of the comparison.

    A member is judged when its turn comes, once most of the population has got as far. One that
    is ahead of that goes on, unless it was among the worst the last time that most were there.
    """

    pauses = True

    def __init__(self, setup: Setup, options: PopulationSpec, apart: int = 0) -> None:
        """`apart`: how many seats do not compete."""
        super().__init__(setup)
        self._contenders = options.population - apart
        self._options = options
        self._seats = [_Seat(competes=at < self._contenders) for at in range(options.population)]
        self._seat_of: dict[int, _Seat] = {}
        self._rounds: SortedDict[int, _Round] = SortedDict()
        self._opened = 0
        self._forbidden: set[int] = set()  # by a rule that was added after they opened

    def next_stop(self, trial: int, step: int) -> int:
        interval = self._options.interval
        return min((step // interval + 1) * interval, self.setup.max_steps)

    def plan(self, trials: int) -> list[list[Rung]]:
        return [[Rung(trials=self._options.population, steps=self.setup.max_steps)]]

    @property
    def donors(self) -> set[tuple[int, int]]:
        """The checkpoints that a clone may yet start from, as (trial, step)."""
        return {(trial, r.step) for r in self._rounds.values() for _, trial in r.donors}

    @property
    def idle_seats(self) -> int:
        return sum(seat.stop_step is None for seat in self._seats)

    def competes(self, trial: int) -> bool:
        return self._seat_of[trial].competes

    # Events

    def observe(self, event: TrialEvent) -> None:
        if isinstance(event, Opened):
            self._opened += 1
            if not self.setup.space.allows(event.params):
                self._forbidden.add(event.trial)
            seat = self._seat_for(event)
            seat.trial, seat.step, seat.stop_step = event.trial, event.start_step, event.stop_step
            self._seat_of[event.trial] = seat
        elif isinstance(event, Promoted):
            self._seat_of[event.trial].stop_step = event.stop_step
        elif isinstance(event, Stopped):
            self._vacate(event.trial)
        else:
            self._record(event, self._seat_of[event.trial])
        floor = min((seat.step for seat in self._seats), default=math.inf)
        while self._rounds and self._rounds.peekitem(0)[0] < floor:
            self._rounds.popitem(0)

    def _seat_for(self, opened: Opened) -> _Seat:
        empty = sorted((s for s in self._seats if s.trial is None), key=lambda seat: seat.step)
        refill = Refill(opened.parent, opened.start_step)
        fitting = (s for new in (True, False) for s in empty if self._refill(s, new) == refill)
        return next(fitting, empty[0])

    def _vacate(self, trial: int) -> None:
        seat = self._seat_of.pop(trial)
        seat.trial, seat.stop_step, seat.keys = None, None, {}

    def _record(self, result: Result, seat: _Seat) -> None:
        assert seat.stop_step is not None
        round = self._rounds.setdefault(seat.stop_step, _Round(seat.stop_step, self.setup))
        seat.stop_step = None
        if not result.is_valid:
            round.casualties += seat.competes
            for earlier in self._rounds.values():
                earlier.donors = [entry for entry in earlier.donors if entry[1] != result.trial]
            self._vacate(result.trial)
            seat.deaths += 1
            if seat.deaths >= _PATIENCE:
                self._seats.remove(seat)
            return
        entry = (self.setup.ordering.key(result.metrics), result.trial)
        if seat.competes:
            round.ranked.add(entry)
            seat.keys[round.step] = entry[0]
        if result.outcome == "completed":
            self._seats.remove(self._seat_of.pop(result.trial))
            return
        seat.step = round.step
        if seat.step > seat.furthest:
            seat.furthest, seat.deaths = seat.step, 0
        if result.is_saved and seat.competes:
            round.donors.append(entry)
        round.donors.sort(key=round.place)
        del round.donors[self._share(self._contenders) :]

    # Decisions

    def next_move(self, takes_new: bool) -> Promoted | Stopped | Refill | None:
        """`takes_new`: whether the sampler may still be asked for a configuration."""
        idle = [seat for seat in self._seats if seat.stop_step is None]
        is_stalled = len(idle) == len(self._seats)
        for seat in sorted(idle, key=lambda seat: seat.turn):
            if seat.trial is None:
                if refill := self._refill(seat, takes_new):
                    return refill
                continue
            if reason := self.reason_to_retire(seat.trial):
                if self._refill(seat, takes_new=False):
                    return Stopped(seat.trial, reason)
                if not is_stalled:
                    continue  # It is ahead of all that could take its place.
            round = self._last_full_round(seat)
            if (
                round
                and self.can_judge(seat.trial, round.step)
                and self._is_outclassed(seat.trial, round)
            ):
                if round.step == seat.step:
                    return Stopped(seat.trial, self._describe(seat.trial, round))
                if not is_stalled:
                    continue  # Its steps would be wasted. It waits here to be judged again.
            return Promoted(seat.trial, self.next_stop(seat.trial, seat.step))
        return None

    def can_judge(self, trial: int, step: int) -> bool:
        """Whether its result there says anything about it."""
        return True

    def reason_to_retire(self, trial: int) -> str | None:
        """Why a waiting member should make way for a clone, whatever its rank."""
        return None

    def _share(self, members: int) -> int:
        """How many are the best, and as many the worst."""
        return max(1, min(math.ceil(round(members * self._options.truncation, 9)), members // 2))

    def _last_full_round(self, seat: _Seat) -> _Round | None:
        half = max(1, sum(each.competes for each in self._seats) // 2)
        for step in self._rounds.irange(maximum=seat.step, reverse=True):
            if step in seat.keys and len(self._rounds[step]) > half:
                return self._rounds[step]
        return None

    def _entry(self, trial: int, round: _Round) -> Entry:
        return self._seat_of[trial].keys[round.step], trial

    def _is_outclassed(self, trial: int, round: _Round) -> bool:
        place, share = round.place(self._entry(trial, round)), self._share(len(round))
        donors = self._eligible(round)
        return bool(donors) and place > max(round.place(donors[-1]), len(round) - share)

    def _eligible(self, round: _Round) -> list[Entry]:
        allowed = [entry for entry in round.donors if entry[1] not in self._forbidden]
        return allowed[: self._share(len(round))]

    def _describe(self, trial: int, round: _Round) -> str:
        return round.describe(self._entry(trial, round), len(round) - self._share(len(round)))

    def _refill(self, seat: _Seat, takes_new: bool = True) -> Refill | None:
        """A seat at step 0 gets a new configuration, unless those keep dying or have run out."""
        if seat.starts_afresh and takes_new and seat.deaths < 2:
            return Refill(None, seat.step)
        if seat.step or seat.deaths > 1 or not takes_new:
            for step in self._rounds.irange(minimum=seat.step):
                if donors := self._eligible(self._rounds[step]):
                    generator = derive_generator(self.setup.seed, "donor", self._opened)
                    return Refill(generator.choice(donors)[1], step)
        return Refill(None, 0) if takes_new else None

    def standing(self, trial: int) -> str | None:
        round = self._last_full_round(self._seat_of[trial])
        return self._describe(trial, round) if round else None
