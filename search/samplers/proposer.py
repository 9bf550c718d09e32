"""Chooses a new trial's parameters from a sampler's candidates."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from rungway.search.events import Event, Opened, Recalled
from rungway.search.samplers.base import Sampler
from rungway.search.samplers.grid import GridSampler
from rungway.search.seeds import derive_generator
from rungway.wire import Params

_CANDIDATES = 64
_DRAWS = 50_000
_REPEATED_DRAWS = 50  # After this many repeats, few configurations remain; the grid finds them.


class Proposal(NamedTuple):
    """A new trial's parameters, and the name of their source."""

    params: Params
    origin: str


class Proposer:
    """Applies `try_first` and `forbid`, and ensures that no configuration runs twice.

    A sampler that works ahead sees the events up to the opening of the previous trial, and any
    other sees them all. Both depend only on the order of events, so neither timing nor a restart
    changes a proposal.
    """

    def __init__(self, sampler: Sampler, name: str, try_first: Sequence[Params]) -> None:
        self.works_ahead = sampler.works_ahead
        self.is_instant = sampler.is_instant and not sampler.setup.space.rules
        self.opened = 0
        self._sampler = sampler
        self._name = name
        self._space, self._seed = sampler.setup.space, sampler.setup.seed
        self._try_first = try_first
        self._grid = GridSampler(sampler.setup)
        self._pending: list[Event] = []
        self._due = 0  # how many of the pending events the next proposal sees

    def observe(self, event: Event) -> None:
        """Queue an event. The sampler observes it inside a task, which may run in a thread."""
        self._pending.append(event)
        self.opened += isinstance(event, Opened)
        if isinstance(event, Opened | Recalled) or not self.works_ahead:
            self._due = len(self._pending)

    def task(self) -> Callable[[], Proposal | None]:
        """Return a function that computes the next proposal, or None if no configuration is left.

        The function may run in another thread, but only after the previous one has finished.
        """
        events, self._pending, self._due = self._pending[: self._due], self._pending[self._due :], 0
        return partial(self._propose, events, self.opened)

    def _propose(self, events: list[Event], number: int) -> Proposal | None:
        for event in events:
            self._grid.observe(event)
            self._sampler.observe(event)
        for origin, source in (
            ("try_first", self._try_first_candidates),
            (self._name, self._sampler_candidates),
            ("random", self._random_candidates),
            ("grid", self._grid.propose),
        ):
            for params in itertools.islice(source(number), _CANDIDATES):
                if self._space.allows(params) and not self._grid.was_tried(params):
                    return Proposal(params, origin)
        return None

    def _try_first_candidates(self, number: int) -> Iterator[Params]:
        for given in self._try_first[number : number + 1]:
            try:
                yield from self._space.completions(
                    given, derive_generator(self._seed, "wish", number)
                )
            except ValueError:
                return  # The space changed, and no longer has these values.

    def _sampler_candidates(self, number: int) -> Iterator[Params]:
        for params in self._sampler.propose(number):
            try:
                yield self._space.adopt(params)
            except ValueError as error:
                raise ValueError(f"it proposed {params!r:.200}, but {error}") from None

    def _random_candidates(self, number: int) -> Iterable[Params]:
        generator = derive_generator(self._seed, "sample", number)
        draws = (self._space.draw(generator) for _ in range(_DRAWS))
        return itertools.islice(filter(self._space.allows, draws), _REPEATED_DRAWS)
