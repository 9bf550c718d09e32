"""Every snapshot that a league has made, and every game between them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rungway.search.events import Played
from rungway.search.search import Point
from rungway.wire import Role


class Score(NamedTuple):
    wins: int = 0
    draws: int = 0
    losses: int = 0

    @property
    def games(self) -> int:
        return sum(self)

    @property
    def points(self) -> float:
        return self.wins + self.draws / 2

    def plus(self, other: "Score") -> "Score":
        return Score(*map(sum, zip(self, other, strict=True)))


@dataclass
class Snapshot:
    role: Role
    forebear: Point | None
    """The snapshot that it was trained from."""
    scores: dict[Point, Score] = field(default_factory=dict)
    """Of the games that it reported, all against older snapshots."""


class MatchHistory:
    def __init__(self) -> None:
        self.snapshots: dict[Point, Snapshot] = {}  # oldest first
        self.heads: dict[int, Point] = {}
        """Each trial's latest snapshot, or its parent's while it has none."""
        self._pending: defaultdict[int, dict[Point, Score]] = defaultdict(dict)

    def note(self, played: Played) -> None:
        scores = self._pending[played.trial]
        for match in played.matches:
            point = match["opponent"], match["opponent_step"]
            score = Score(match["wins"], match["draws"], match["losses"])
            scores[point] = score.plus(scores.get(point, Score()))

    def upcoming(self, point: Point, role: Role) -> Snapshot:
        """What `add` would add. A trial that ends with no further step is the one that it was."""
        new = Snapshot(role, self.heads.get(point[0]), self._pending.get(point[0], {}))
        return self.snapshots.get(point, new)

    def add(self, point: Point, role: Role) -> Snapshot:
        self.snapshots[point] = self.upcoming(point, role)
        self.heads[point[0]] = point
        self.discard_pending(point[0])
        return self.snapshots[point]

    def discard_pending(self, trial: int) -> None:
        self._pending.pop(trial, None)

    def ancestry(self, trial: int) -> Iterator[Point]:
        """Newest first, through its parents."""
        point = self.heads.get(trial)
        while point:
            yield point
            point = self.snapshots[point].forebear

    def score(self, own: Point, other: Point) -> Score:
        """Whichever of the two reported the games."""
        wins, draws, losses = self.snapshots[other].scores.get(own, Score())
        return self.snapshots[own].scores.get(other, Score(losses, draws, wins))
