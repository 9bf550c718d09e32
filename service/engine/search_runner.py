"""Runs an experiment's search: asks it for decisions, and logs the events that it observes."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal, Self

from rungway.common.protocol import Suggestions
from rungway.search.events import Declared, Opened, Retried, StoredEvent, Suggested
from rungway.search.factory import make_search
from rungway.search.revision import revised
from rungway.search.search import Decision, OpenTrial
from rungway.service.engine.diagnosis import Diagnosis
from rungway.service.engine.proposals import Proposals
from rungway.service.engine.retention import Retention
from rungway.service.store.rows import ExperimentRow, TrialRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec
from rungway.spec.space import Parameter
from rungway.spec.widening import changes_to, parse_space
from rungway.wire import Params


class SamplerFailed(Exception):
    """The sampler raised an error, which fails the experiment."""


class SearchRunner:
    """Keeps a search in step with its event log, from which it is rebuilt after a restart."""

    def __init__(
        self,
        spec: Spec,
        stored: list[StoredEvent],
        paced: Callable[[Iterable[StoredEvent]], Iterable[StoredEvent]] = iter,
    ) -> None:
        """Replay the `stored` events, and use that list up. It needs no lock until `attach`."""
        self.spec = spec
        self.search = make_search(spec)
        self.diagnosis = Diagnosis(spec)
        self._proposals = Proposals(self.search.proposer)
        self._first_ancestors: dict[int, int] = {}
        self._unsaved: list[StoredEvent] = []
        self.proposed: dict[int, Params] = {}
        """What each trial of an objective was opened with. It may use less, or more."""
        self.declared: dict[str, Parameter] = {}
        """The changes to the space since this runner was built. Only a new one searches them."""
        self.saved_count = self.seen_count = len(stored)
        self.retried = {event.trial for event in paced(stored) if isinstance(event, Retried)}
        """The trials that a user has had run again."""
        history = deque(revised(paced(stored), spec.repeats, spec.is_population))
        stored.clear()  # Freeing many events at once would hold up the other threads.
        for event in paced(history.popleft() for _ in range(len(history))):
            self._observe(event)

    def attach(
        self,
        writer: StoreWriter,
        row: ExperimentRow,
        retention: Retention,
        on_proposal: Callable[[], None],
    ) -> None:
        """Connect it to its experiment, so that it can record events."""
        self._writer, self._experiment, self._retention = writer, row.id, retention
        self.diagnosis.row, self._proposals.on_ready = row, on_proposal
        retention.is_shared |= self.has_clones

    def rewound(self, committed: int) -> Self:
        """Forget the revisions of a transaction that was rolled back."""
        self.saved_count, self._unsaved = committed, []
        return self

    def _observe(self, event: StoredEvent) -> None:
        self.search.observe_stored(event)
        self.diagnosis.observe(event)
        if isinstance(event, Opened) and self.spec.trial.objective:
            self.proposed[event.trial] = event.params
        if isinstance(event, Opened) and event.parent is not None:
            self._first_ancestors[event.trial] = self.first_ancestor(event.parent)

    def first_ancestor(self, trial: int) -> int:
        """Return the trial that a clone descends from. Any other trial is its own ancestor."""
        return self._first_ancestors.get(trial, trial)

    @property
    def has_clones(self) -> bool:
        return bool(self._first_ancestors)

    def store_revision(self, *events: StoredEvent) -> None:
        """Store events that change the past. Only a new runner can go on from there."""
        self._unsaved += events
        self.flush()

    def record(self, event: StoredEvent) -> None:
        """Show a new event to the search. `flush` stores it."""
        self._unsaved.append(event)
        self.seen_count += 1
        self._observe(event)
        self.diagnosis.review()
        self.keep_donors()

    def record_suggestions(self, trial: TrialRow, suggested: Suggestions) -> None:
        """Give a trial the parameters that it has used, and declare what is new about them."""
        known = self.spec.parameters | self.declared
        changes = changes_to(known, parse_space(suggested["space"]))
        for name, parameter in changes.items() if self.spec.sampler.name != "grid" else ():
            self.declared[name] = parameter
            entry = parameter.model_dump(mode="json", exclude_none=True)
            self.record(Declared(trial.number, name, entry))
        trial.params, trial.space = suggested["params"], suggested["space"]
        self._writer.save_params(trial)
        self.record(Suggested(trial.number, trial.params))

    def keep_donors(self) -> None:
        """Tell the retention which checkpoints other trials need."""
        self._retention.is_shared |= self.has_clones
        self._retention.keep_donors(self.search.donors)

    def flush(self) -> None:
        """Write the events of this transaction."""
        if self._unsaved:
            self._writer.add_events(self._experiment, self.saved_count, self._unsaved)
            self.saved_count += len(self._unsaved)
            self._unsaved = []

    def prefetch_proposal(self) -> None:
        """Start the sampler on the next trial, if it can work ahead."""
        if self.search.closed_by() is None:
            self._proposals.prefetch()

    def next_decision(
        self, seconds_left: float, starts_sampler: bool = False
    ) -> Decision | Literal["sampling"] | None:
        """Return the search's next decision, or "sampling" while that waits for the sampler.

        A sampler that does not work ahead runs only with `starts_sampler`, so that it sees every
        result that arrives before a worker asks.
        """
        decision = self.search.decide(seconds_left)
        if not (isinstance(decision, OpenTrial) and decision.needs_proposal):
            return decision
        proposal = self._proposals.request() if starts_sampler else self._proposals.prefetch()
        if proposal is None:
            return decision
        if not proposal.done():
            return "sampling"
        if error := proposal.exception():
            raise SamplerFailed(f"the sampler failed: {error!r}")
        if proposal.result() is not None:
            return decision
        self.search.exhaust_space()
        return self.next_decision(seconds_left, starts_sampler)

    def opening_event(self, decision: OpenTrial) -> Opened:
        """Make the event that opens a trial. The caller records it."""
        proposal = self._proposals.request().result() if decision.needs_proposal else None
        return self.search.open(decision, proposal)
