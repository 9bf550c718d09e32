"""Metrics that a command prints in its own way, found by the patterns of `trial.metrics`."""

import contextlib
import re
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import NoReturn

from rungway.common import size_limits
from rungway.trainers.common.metrics import MetricError
from rungway.trainers.common.terminal import without_colours
from rungway.trainers.kinds.report_lines import NUMBER, ReportLine

# Digits that go on after a comma may be decimals or thousands, so they are not guessed at.
_VALUE = re.compile(
    rf"""[\s=:"'(\[]*(?:tensor\(|np\.float\d+\()?((?>{NUMBER}))(?!,\d|(?<=[nfy])\w)""", re.I
)
_COUNTER = re.compile(r"\b(iter(?:ation)?|step|update|epoch)s?\W{0,3}(\d+)\b(?!\.\d)", re.I)

DECLARE_STEPS = (
    "add a `step` pattern for its step number to trial.metrics, set `step_numbers: printed`, and "
    "give max_steps in the same unit"
)


class PatternReader:
    """Reads a command's metrics by patterns, and counts the steps itself.

    Programs number their steps from 0, from 1, or by batch. So each value of the objective is a
    step. With a `step` pattern, a step lasts until that number changes, which suits a progress bar
    that prints its metrics many times. That number is itself the step only if the spec declares it
    as `printed`.
    """

    def __init__(
        self, patterns: Mapping[str, str], objective: str, start_step: int, is_printed: bool = False
    ) -> None:
        self.warning: str | None = None
        """Why the steps that it counts may not be those that the user means."""
        self.ranks_untrained = False
        """Whether the first value that it counted is almost certainly from before training."""
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._objective = objective
        self._step = self._start_step = start_step
        self._is_printed = is_printed
        self._has_reported = False
        self._mark: float | None = None
        self._counters: list[float] = []  # the program's own numbers for its first two values
        self._waiting: dict[str, float] = {}
        self._leading: set[str] = set()  # printed before the objective, so of the step to come

    def read(self, line: str) -> Iterator[ReportLine]:
        found = self._values(line := without_colours(line)) if line else {}
        if "step" in self._patterns:
            if (mark := found.pop("step", self._mark)) != self._mark:
                yield from self.close()
                self._mark = mark
            self._waiting |= found
        elif self._objective in found:
            self._waiting |= found
            if counter := _COUNTER.search(line[:1000]):
                self._compare_numbers(float(counter[2]), is_declared=False)
            yield from self.close()
        else:
            if not self._has_reported:
                self._leading |= found.keys()
            self._waiting |= {name: found.pop(name) for name in found.keys() & self._leading}
            if found:
                yield ReportLine(self._step, found)

    def close(self) -> Iterator[ReportLine]:
        """End the open step, if it has the objective or a printed number."""
        if self._is_printed:
            values, self._waiting, mark = self._waiting, {}, float(self._mark or 0)
            if not mark.is_integer():
                raise MetricError(f"steps are whole numbers, but the `step` pattern found {mark:g}")
            if values and mark > self._start_step:
                yield ReportLine(int(mark), values)
        elif self._objective in self._waiting:
            self._step += 1
            if self._mark is not None:
                self._compare_numbers(self._mark, is_declared=True)
            values, self._waiting, self._has_reported = self._waiting, {}, True
            yield ReportLine(self._step, values)

    def _compare_numbers(self, number: float, is_declared: bool) -> None:
        """Warn if the program's numbers rise by more than one, as they may be meant as steps."""
        if len(self._counters) >= 2 or self._start_step:
            return
        self._counters.append(number)
        if len(self._counters) < 2 or self._counters[1] - self._counters[0] <= 1:
            return
        first, second = self._counters
        self.ranks_untrained = first == 0
        numbered = f"the command numbers its first values {first:g} and {second:g}"
        if first == 0:
            self.warning = (
                f"{numbered}, so the first seems to be from before training. It counts as step 1, "
                f"and the first rung ranks untrained models. To fix that, {DECLARE_STEPS}"
            )
        elif is_declared:
            self.warning = (
                f"{numbered}, but they count as steps 1 and 2, for max_steps and min_steps too. "
                "To use its own numbers, set `step_numbers: printed`"
            )

    def _values(self, line: str) -> dict[str, float]:
        found, name = {}, ""
        try:
            with _time_limit():
                for name, pattern in self._patterns.items():
                    if (value := _first_value(pattern, line)) is not None:
                        found[name] = value
        except TimeoutError:
            raise MetricError(
                f"the pattern trial.metrics.{name} took over {size_limits.PATTERN_SECONDS} "
                f"s on the line "
                f"{line[:100]!r}; avoid a repeat within a repeat, such as (\\w+\\s?)+"
            ) from None
        return found


def _first_value(pattern: re.Pattern[str], line: str) -> float | None:
    for match in pattern.finditer(line):
        # The number is read whole, so that `([\d.]+)` does not take 1e-05 for 1.
        start = match.start(1) if pattern.groups else match.end()
        if start >= 0 and (value := _VALUE.match(line, start)):
            return float(value[1])
    return None


def _time_out(*_: object) -> NoReturn:
    raise TimeoutError


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Raise `TimeoutError` if the block takes too long.

    Matching holds the GIL, so only a signal can interrupt it.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGVTALRM, _time_out)
    signal.setitimer(signal.ITIMER_VIRTUAL, size_limits.PATTERN_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
