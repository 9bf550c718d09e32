"""The match history of a league: every snapshot, and every game between snapshots."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rungway.search.events import Played
from rungway.search.search import TrialStep
from rungway.wire import Role


class MatchScore(NamedTuple):
    """The games of one snapshot against another. A draw is worth half a point."""

    wins: int = 0
    draws: int = 0
    losses: int = 0

    @property
    def games(self) -> int:
        return sum(self)

    @property
    def points(self) -> float:
        return self.wins + self.draws / 2

    def plus(self, other: "MatchScore") -> "MatchScore":
        return MatchScore(*map(sum, zip(self, other, strict=True)))


@dataclass
class SnapshotRecord:
    """A member's frozen weights at one step, as the league knows them."""

    role: Role
    parent: TrialStep | None
    """The snapshot that it was trained from."""
    scores: dict[TrialStep, MatchScore] = field(default_factory=dict)
    """Its score against each opponent that it reported. All of them are older snapshots."""


class MatchHistory:
    """Collects a trial's matches during a job, and credits them to the snapshot that ends it."""

    def __init__(self) -> None:
        self.snapshots: dict[TrialStep, SnapshotRecord] = {}  # oldest first
        self.latest: dict[int, TrialStep] = {}
        """Each trial's latest snapshot, or its parent's while it has none."""
        self._pending: defaultdict[int, dict[TrialStep, MatchScore]] = defaultdict(dict)

    def observe(self, played: Played) -> None:
        """Hold the reported matches until the trial's next snapshot is added."""
        _count(self._pending[played.trial], played)

    def preview(
        self, snapshot_id: TrialStep, role: Role, more: Iterable[Played] = ()
    ) -> SnapshotRecord:
        """Return the record that `add` would store after `more` matches, without storing it.

        A trial that ends without training another step keeps its existing record.
        """
        scores = dict(self._pending.get(snapshot_id[0], {}))
        for played in more:
            _count(scores, played)
        new = SnapshotRecord(role, self.latest.get(snapshot_id[0]), scores)
        return self.snapshots.get(snapshot_id, new)

    def add(self, snapshot_id: TrialStep, role: Role) -> SnapshotRecord:
        """Store a trial's new snapshot, with the matches that it has reported since its last."""
        self.snapshots[snapshot_id] = self.preview(snapshot_id, role)
        self.latest[snapshot_id[0]] = snapshot_id
        self.discard_pending(snapshot_id[0])
        return self.snapshots[snapshot_id]

    def discard_pending(self, trial: int) -> None:
        self._pending.pop(trial, None)

    def ancestry(self, trial: int) -> Iterator[TrialStep]:
        """Yield the trial's snapshots and then those of its ancestors, newest first."""
        snapshot_id = self.latest.get(trial)
        while snapshot_id:
            yield snapshot_id
            snapshot_id = self.snapshots[snapshot_id].parent

    def score(self, own: TrialStep, other: TrialStep) -> MatchScore:
        """Return the score of `own` against `other`, whichever of them reported the games."""
        wins, draws, losses = self.snapshots[other].scores.get(own, MatchScore())
        return self.snapshots[own].scores.get(other, MatchScore(losses, draws, wins))


def _count(scores: dict[TrialStep, MatchScore], played: Played) -> None:
    for match in played.matches:
        snapshot_id = match["opponent"], match["opponent_step"]
        score = MatchScore(match["wins"], match["draws"], match["losses"])
        scores[snapshot_id] = score.plus(scores.get(snapshot_id, MatchScore()))
