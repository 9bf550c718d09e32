"""Chooses a new trial's parameters from a sampler's candidates."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from rungway.search.events import Event, Opened, Recalled, Result, Suggested
from rungway.search.samplers.base import Sampler
from rungway.search.samplers.grid import GridSampler
from rungway.search.samplers.model_based import ModelBasedSampler
from rungway.search.seeds import derive_generator, derive_seed
from rungway.spec.experiment import Spec
from rungway.wire import Params

_CANDIDATES = 64
_DRAWS = 50_000
_REPEATED_DRAWS = 50  # After this many repeats, few configurations remain; the grid finds them.


class Proposal(NamedTuple):
    """A new trial's parameters, and the name of their source."""

    params: Params
    origin: str


class Stage(NamedTuple):
    """A sampler with its name, and the first trial that it proposes."""

    sampler: Sampler
    name: str
    first_trial: int = 0
    ends_at_a_rung: bool = False
    """Whether the next stage takes over as soon as a trial is judged before its end."""


class Proposer:
    """Applies `try_first`, `default` and `forbid`, and ensures that no configuration runs twice.

    It also keeps a model-based sampler away from what is too large for the GPU.

    A sampler that works ahead sees the events up to the opening of the previous trial, and any
    other sees them all. Both depend only on the order of events, so neither timing nor a restart
    changes a proposal.
    """

    def __init__(self, stages: Sequence[Stage], spec: Spec, guided_trials: int) -> None:
        """Of the `guided_trials` after `try_first`, every other one is near the defaults."""
        sampler = stages[0].sampler
        space = sampler.setup.space
        self.is_instant = sampler.is_instant and not (space.rules or space.defaults)
        self.opened = 0
        self._stages = stages
        self._guided_trials = guided_trials if space.defaults else 0
        self._space, self._seed = sampler.setup.space, sampler.setup.seed
        self._try_first, self._allows_duplicates = spec.try_first, spec.allows_duplicates
        self._random_trials = spec.sampler.startup_trials or 0
        self._is_defined_by_run = bool(spec.trial.objective)
        self._has_met_a_rung = False
        self._grid = GridSampler(sampler.setup)
        self._pending: list[Event] = []
        self._due = 0  # how many of the pending events the next proposal sees
        self._params: dict[int, Params] = {}
        self._fitting: dict[int, Params] = {}
        self._too_large: dict[int, Params] = {}

    @property
    def _stage(self) -> Stage:
        """The stage that proposes the next trial."""
        if self._has_met_a_rung and self._stages[0].ends_at_a_rung:
            return self._stages[1]
        return next(each for each in reversed(self._stages) if each.first_trial <= self.opened)

    @property
    def works_ahead(self) -> bool:
        """Whether the next trial's proposal may be computed before a worker asks for it."""
        return self._stage.sampler.works_ahead

    def observe(self, event: Event) -> None:
        """Queue an event. The sampler observes it inside a task, which may run in a thread."""
        self._pending.append(event)
        self.opened += isinstance(event, Opened)
        self._has_met_a_rung |= isinstance(event, Result) and event.outcome == "reached"
        if isinstance(event, Opened | Recalled) or not self.works_ahead:
            self._due = len(self._pending)

    def task(self) -> Callable[[], Proposal | None]:
        """Return a function that computes the next proposal, or None if no configuration is left.

        The function may run in another thread, but only after the previous one has finished.
        """
        events, self._pending, self._due = self._pending[: self._due], self._pending[self._due :], 0
        return partial(self._propose, events, self.opened, self._stage)

    def _propose(self, events: list[Event], number: int, current: Stage) -> Proposal | None:
        for event in events:
            self._grid.observe(event)
            for stage in self._stages:
                stage.sampler.observe(event)
            if isinstance(self._stages[0].sampler, ModelBasedSampler):
                self._note_size(event)
        if self._is_defined_by_run and any(self._try_first[number : number + 1]):
            return Proposal(self._try_first[number], "try_first")
        for origin, source in (
            ("try_first", self._try_first_candidates),
            *(self._sources(number, current) if number >= self._random_trials else ()),
            ("random", self._random_candidates),
            ("grid", self._grid.propose),
        ):
            may_repeat = origin == "try_first" and self._allows_duplicates
            for params in itertools.islice(source(number), _CANDIDATES):
                if self._space.allows(params) and (may_repeat or not self._grid.was_tried(params)):
                    return Proposal(params, origin)
        repeated = self._random_candidates(number) if self._allows_duplicates else ()
        return next((Proposal(params, "random") for params in repeated), None)

    def _note_size(self, event: Event) -> None:
        if isinstance(event, Opened | Suggested):
            self._params[event.trial] = event.params
        elif isinstance(event, Result) and event.is_too_large:
            self._fitting.pop(event.trial, None)
            self._too_large[event.trial] = self._params[event.trial]
        elif isinstance(event, Result) and event.outcome != "failed":
            self._fitting[event.trial] = self._params[event.trial]

    def _sources(
        self, number: int, stage: Stage
    ) -> Iterator[tuple[str, Callable[[int], Iterable[Params]]]]:
        """Yield the sampler and, once a trial was too large, the random draws that may fit."""
        name, proposed = stage.name, partial(self._sampler_candidates, stage.sampler)
        if not self._too_large:
            yield "default", self._guided_candidates
            yield name, proposed
            return
        from rungway.search.samplers.memory_boundary import MemoryBoundary  # It loads scikit-learn.

        seed = derive_seed(self._seed, "memory", number)
        sift = MemoryBoundary(self._space, self._fitting, self._too_large, seed).sift
        yield "default", lambda n: sift(self._guided_candidates(n))
        yield name, lambda n: sift(itertools.islice(proposed(n), _CANDIDATES))
        yield "random", lambda n: sift(self._random_candidates(n))

    def _try_first_candidates(self, number: int) -> Iterator[Params]:
        for given in self._try_first[number : number + 1]:
            try:
                yield from self._space.completions(
                    given, derive_generator(self._seed, "wish", number)
                )
            except ValueError:
                return  # The space changed, and no longer has these values.

    def _guided_candidates(self, number: int) -> Iterator[Params]:
        position = number - len(self._try_first)
        if position % 2 or not 0 <= position < self._guided_trials:
            return
        generator = derive_generator(self._seed, "default", number)
        if position == 0:
            yield from (self._space.draw(generator, self._space.defaults) for _ in range(16))
        from rungway.search.samplers.beliefs import near_defaults  # It loads NumPy.

        yield from near_defaults(self._space, generator)

    def _sampler_candidates(self, sampler: Sampler, number: int) -> Iterator[Params]:
        for params in sampler.propose(number):
            try:
                yield self._space.adopt(params)
            except ValueError as error:
                raise ValueError(f"it proposed {params!r:.200}, but {error}") from None

    def _random_candidates(self, number: int) -> Iterable[Params]:
        generator = derive_generator(self._seed, "sample", number)
        draws = (self._space.draw(generator) for _ in range(_DRAWS))
        return itertools.islice(filter(self._space.allows, draws), _REPEATED_DRAWS)
