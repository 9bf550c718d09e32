"""A job's opponents as its function sees them, and the games that it reports."""

import bisect
import contextlib
import functools
import itertools
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import SupportsFloat

from rungway.common import frozen_tensors, size_limits
from rungway.common.checksums import DamagedCheckpoint
from rungway.common.protocol import Job, Match, OpponentSnapshot
from rungway.trainers.checkpoints.saved_state import SavedState
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.checkpoints.tracking import restore
from rungway.trial import Opponent


class _SnapshotOpponent(Opponent):
    """An opponent whose checkpoint is fetched when it is first needed."""

    def __init__(self, snapshot: OpponentSnapshot, sampler: "OpponentSampler") -> None:
        self.number, self.step = snapshot["trial"], snapshot["step"]
        self.params, self.share = snapshot["params"], snapshot["share"]
        self._open = functools.cache(functools.partial(sampler.open, snapshot["checkpoint"]))
        self._opponent_sampler = sampler

    def __repr__(self) -> str:
        return f"<Opponent: trial {self.number} at step {self.step}>"

    @property
    def checkpoint_dir(self) -> Path:
        with self._naming_damage():
            return self._opponent_sampler.whole(self.stored())

    def stored(self) -> Path:
        self._opponent_sampler.require(self)
        return self._open()

    def load(self, /, **objects: object) -> None:
        with self._naming_damage():
            saved = SavedState(self.stored(), source=self._opponent_sampler.checkpoints)
            if missing := sorted(objects.keys() - saved.objects.keys()):
                tracked = ", ".join(saved.objects) or "nothing"
                raise LookupError(f"the opponent tracked {tracked}, and not {missing[0]}")
            restore(objects, saved)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        """Keep an opponent's damage from being taken for that of the trial's own checkpoint."""
        try:
            yield
        except DamagedCheckpoint as damage:
            raise OSError(f"the checkpoint of {self!r} is damaged: {damage}") from None


class OpponentSampler:
    """Draws a job's opponents, opens their checkpoints, and counts the matches against them."""

    def __init__(
        self, checkpoints: Checkpoints, job: Job, rank: int, warn: Callable[[str], None]
    ) -> None:
        self.checkpoints, self._rank, self._warn = checkpoints, rank, warn
        self._opened = contextlib.ExitStack()
        self._matches: dict[Opponent, Match] = {}
        self._rng: tuple[int, random.Random] | None = None
        self.change_to(job)

    def change_to(self, job: Job) -> None:
        self.close()
        self._seed = f"{job['seed']}/{job['trial']}/{self._rank}"
        self.opponents = tuple(
            _SnapshotOpponent(snapshot, self) for snapshot in job.get("opponents", ())
        )

    def close(self) -> None:
        self._opened.close()
        self._copies: dict[Path, Path] = {}

    def open(self, checkpoint: str) -> Path:
        return self._opened.enter_context(self.checkpoints.open(checkpoint))

    def whole(self, folder: Path) -> Path:
        """Return a checkpoint's folder, or a copy with the frozen weights that it lacks."""
        if not frozen_tensors.is_whole(folder) and folder not in self._copies:
            copy = Path(self._opened.enter_context(tempfile.TemporaryDirectory()))
            self.checkpoints.copy_whole(folder, copy)
            self._copies[folder] = copy
        return self._copies.get(folder, folder)

    def draw(self, step: int) -> Opponent | None:
        """Draw an opponent by its share.

        Each step has its own generator, so a resumed trial meets the same opponents.
        """
        if self._rng is None or self._rng[0] != step:
            self._rng = step, random.Random(f"{self._seed}/{step}")
        while self.opponents:
            *edges, total = itertools.accumulate(each.share for each in self.opponents)
            drawn = self.opponents[bisect.bisect(edges, total * self._rng[1].random())]
            try:
                drawn.stored()
            except DamagedCheckpoint as damage:
                self._warn(f"a damaged snapshot is not played: {drawn!r}: {damage}")
                self.opponents = tuple(each for each in self.opponents if each is not drawn)
            else:
                return drawn
        return None

    def require(self, opponent: Opponent) -> None:
        if opponent not in self.opponents:
            raise ValueError(
                f"{opponent!r:.60} is not among this interval's opponents; call trial.opponent() "
                "in each step, and report no match while it gives None"
            )

    def count(self, opponent: Opponent, *counts: int) -> None:
        self.require(opponent)
        if not all(
            isinstance(n, SupportsFloat) and n >= 0 and float(n).is_integer() for n in counts
        ):
            raise ValueError(f"wins, draws and losses are counts of games; got {counts!r:.80}")
        if not any(counts):
            return
        blank = Match(
            opponent=opponent.number, opponent_step=opponent.step, wins=0, draws=0, losses=0
        )
        match = self._matches.setdefault(opponent, blank)
        for key, count in zip(("wins", "draws", "losses"), counts, strict=True):
            match[key] = min(match[key] + int(count), size_limits.GAMES)  # type: ignore[literal-required]

    def take_matches(self) -> list[Match]:
        matches, self._matches = list(self._matches.values()), {}
        return matches
