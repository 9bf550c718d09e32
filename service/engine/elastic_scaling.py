"""Watches how an experiment's trials fare on more ranks, and so how wide they may go."""

from collections.abc import Callable, Iterable

from rungway.service.engine.attempt import Attempt
from rungway.spec.experiment import Spec

_NOISE = 1.1
_STEPS_TO_JUDGE = 3


class ElasticScaling:
    """It only steers, so a restart may forget all that it knows."""

    def __init__(self, spec: Spec, warn: Callable[[str], None]) -> None:
        self.least, self.ceiling = spec.resources.widths[0], spec.resources.widths[-1]
        self._has_range = self.ceiling > self.least  # Under `apply`, ranks differ without one.
        self._warn = warn
        self._sound = {self.least}  # the widths on which a step has ended
        # Steps with their times: an attempt's start, its first report and its latest.
        self._marks: dict[Attempt, list[tuple[int, float]]] = {}
        self._paces: dict[int, dict[int, float]] = {}  # seconds a step, by trial and width

    def watch(self, attempts: Iterable[tuple[Attempt, int]]) -> None:
        """Each open attempt, with its ranks."""
        if self.ceiling == self.least:
            return
        earlier, self._marks = self._marks, {}
        for attempt, ranks in attempts:
            marks = self._marks[attempt] = earlier.get(attempt) or [(attempt.row.start_step, 0)]
            if attempt.row.end_step > marks[-1][0]:
                marks[2:] = [(attempt.row.end_step, attempt.age)]
                self._sound.add(ranks)
                # The first step pays for the set-up, so it counts only while there is no other.
                (low, early), (high, late) = marks[-2:]
                paces = self._paces.setdefault(attempt.row.trial, {})
                paces[ranks] = (late - early) / (high - low)
                if len(marks) == 3 and high - low >= _STEPS_TO_JUDGE:
                    self._judge(paces, ranks)

    def _judge(self, paces: dict[int, float], ranks: int) -> None:
        narrower = max((width for width in paces if width < ranks), default=None)
        if narrower is None or ranks > self.ceiling:
            return
        if paces[ranks] > _NOISE * paces[narrower]:
            self.fall_back(ranks, f"a step took longer than on {narrower}")
        elif _NOISE * paces[ranks] > paces[narrower]:
            self.ceiling = ranks  # Going back would cost a new gang, and gain nothing.

    def fall_back(self, ranks: int, cause: str) -> bool:
        """Says whether there are fewer ranks to go back to. If so, the trial is not to blame."""
        if self.least < ranks <= self.ceiling:
            self.ceiling = max(width for width in self._sound if width < ranks)
            last_line = cause.strip().rpartition("\n")[2]
            self._warn(f"trials went back from {ranks} ranks to {self.ceiling}: {last_line:.400}")
        return self._has_range and ranks > self.least

    def is_too_wide(self, ranks: int) -> bool:
        return self._has_range and ranks > self.ceiling

    def seconds_left(self, attempt: Attempt, ranks: int, last_step: int, usual: float) -> float:
        """`usual` is the time of a step, for a trial that has not been timed on these ranks."""
        pace = self._paces.get(attempt.row.trial, {}).get(ranks, usual)
        return (last_step - attempt.row.end_step) * pace
