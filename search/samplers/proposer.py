"""From a sampler's candidates to the parameters of a new trial."""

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
_REPEATED_DRAWS = 50  # After so many, the space is nearly used up, and listing it is quicker.


class Proposal(NamedTuple):
    params: Params
    origin: str


class Proposer:
    """Sees to `try_first`, to `forbid`, and to it that no configuration runs twice.

    A sampler that works ahead sees the events up to the opening of the trial before, and any
    other sees them all. Either is a count, so neither timing nor a restart changes a proposal.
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
        self._held: list[Event] = []
        self._due = 0

    def observe(self, event: Event) -> None:
        self._held.append(event)
        self.opened += isinstance(event, Opened)
        if isinstance(event, Opened | Recalled) or not self.works_ahead:
            self._due = len(self._held)

    def task(self) -> Callable[[], Proposal | None]:
        """Works out the next proposal, or None if no configuration is left.

        It may run in another thread, but only after the task before it has run.
        """
        news, self._held, self._due = self._held[: self._due], self._held[self._due :], 0
        return partial(self._propose, news, self.opened)

    def _propose(self, news: list[Event], number: int) -> Proposal | None:
        for event in news:
            self._grid.observe(event)
            self._sampler.observe(event)
        for origin, source in (
            ("try_first", self._wished),
            (self._name, self._sampled),
            ("random", self._drawn),
            ("grid", self._grid.propose),
        ):
            for params in itertools.islice(source(number), _CANDIDATES):
                if self._space.allows(params) and not self._grid.was_tried(params):
                    return Proposal(params, origin)
        return None

    def _wished(self, number: int) -> Iterator[Params]:
        for wish in self._try_first[number : number + 1]:
            try:
                yield from self._space.completions(
                    wish, derive_generator(self._seed, "wish", number)
                )
            except ValueError:
                return  # The space was changed, and no longer has it.

    def _sampled(self, number: int) -> Iterator[Params]:
        for params in self._sampler.propose(number):
            try:
                yield self._space.adopt(params)
            except ValueError as error:
                raise ValueError(f"it proposed {params!r:.200}, but {error}") from None

    def _drawn(self, number: int) -> Iterable[Params]:
        generator = derive_generator(self._seed, "sample", number)
        draws = (self._space.draw(generator) for _ in range(_DRAWS))
        return itertools.islice(filter(self._space.allows, draws), _REPEATED_DRAWS)
