"""Watches how an experiment's trials do on more ranks, and limits their world size accordingly."""

from collections.abc import Callable, Iterable

from rungway.service.engine.attempt import OpenAttempt
from rungway.spec.experiment import Spec

_NOISE = 1.1  # Step times that differ by less than this factor count as equal.
_STEPS_TO_JUDGE = 3


class ElasticScaling:
    """Keeps `ceiling`, the largest world size that is worth using. A restart resets it."""

    def __init__(self, spec: Spec, warn: Callable[[str], None]) -> None:
        self.floor, self.ceiling = spec.resources.world_sizes[0], spec.resources.world_sizes[-1]
        self._is_elastic = self.ceiling > self.floor  # Per-trial ranks differ without a range.
        self._warn = warn
        self._proven_sizes = {self.floor}  # the world sizes on which a step has ended
        # Steps with their times: an attempt's start, its first report and its latest.
        self._marks: dict[OpenAttempt, list[tuple[int, float]]] = {}
        self._step_seconds: dict[int, dict[int, float]] = {}  # by trial and world size

    def watch(self, attempts: Iterable[OpenAttempt]) -> None:
        """Time the steps of the running attempts, and lower the ceiling if ranks do not help."""
        if self.ceiling == self.floor:
            return
        earlier, self._marks = self._marks, {}
        for attempt in attempts:
            marks = self._marks[attempt] = earlier.get(attempt) or [(attempt.row.start_step, 0)]
            if attempt.row.end_step > marks[-1][0]:
                marks[2:] = [(attempt.row.end_step, attempt.age)]
                self._proven_sizes.add(attempt.ranks)
                # The first step pays for the set-up, so it counts only while there is no other.
                (low, early), (high, late) = marks[-2:]
                step_seconds = self._step_seconds.setdefault(attempt.row.trial, {})
                step_seconds[attempt.ranks] = (late - early) / (high - low)
                if len(marks) == 3 and high - low >= _STEPS_TO_JUDGE:
                    self._judge(step_seconds, attempt.ranks)

    def _judge(self, step_seconds: dict[int, float], ranks: int) -> None:
        fewer = max((size for size in step_seconds if size < ranks), default=None)
        if fewer is None or ranks > self.ceiling:
            return
        if step_seconds[ranks] > _NOISE * step_seconds[fewer]:
            self.fall_back(ranks, f"a step took longer than on {fewer}")
        elif _NOISE * step_seconds[ranks] > step_seconds[fewer]:
            self.ceiling = ranks  # Going back would cost a new gang, and gain nothing.

    def fall_back(self, ranks: int, cause: str) -> bool:
        """Lower the ceiling after trouble on `ranks` ranks.

        Return whether there are fewer ranks to go back to. If so, the trial is not to blame.
        """
        if self.floor < ranks <= self.ceiling:
            self.ceiling = max(size for size in self._proven_sizes if size < ranks)
            last_line = cause.strip().rpartition("\n")[2]
            self._warn(f"trials went back from {ranks} ranks to {self.ceiling}: {last_line:.400}")
        return self._is_elastic and ranks > self.floor

    def exceeds_ceiling(self, ranks: int) -> bool:
        return self._is_elastic and ranks > self.ceiling

    def seconds_left(self, attempt: OpenAttempt, last_step: int, default: float) -> float:
        """Estimate the time to `last_step`. An untimed trial takes `default` seconds a step."""
        step_seconds = self._step_seconds.get(attempt.row.trial, {}).get(attempt.ranks, default)
        return (last_step - attempt.row.end_step) * step_seconds
