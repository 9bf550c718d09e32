"""Metrics that a command prints in its own way, found by the patterns of `trial.metrics`."""

import re
from collections.abc import Iterator, Mapping

from rungway.trainers.kinds.report_lines import NUMBER, ReportLine, without_colours

# Digits that go on after a comma may be decimals or thousands, so they are not guessed at.
_VALUE = re.compile(
    rf"""[\s=:"'(\[]*(?:tensor\(|np\.float\d+\()?((?>{NUMBER}))(?!,\d|(?<=[nfy])\w)""", re.I
)


class PatternReader:
    """Counts the steps itself, as programs number theirs from 0, from 1, or by batch.

    Each value of the objective is a step. With a `step` pattern, a step lasts until that number
    changes, which suits a progress bar that prints its metrics many times.
    """

    def __init__(self, patterns: Mapping[str, str], objective: str, start_step: int) -> None:
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._objective = objective
        self._step = start_step
        self._has_reported = False
        self._mark: float | None = None
        self._waiting: dict[str, float] = {}
        self._leading: set[str] = set()  # printed before the objective, so of the step to come

    def read(self, line: str) -> Iterator[ReportLine]:
        found = self._values(without_colours(line))
        if "step" in self._patterns:
            if (mark := found.pop("step", self._mark)) != self._mark:
                yield from self.close()
                self._mark = mark
            self._waiting |= found
        elif self._objective in found:
            self._waiting |= found
            yield from self.close()
        else:
            if not self._has_reported:
                self._leading |= found.keys()
            self._waiting |= {name: found.pop(name) for name in found.keys() & self._leading}
            if found:
                yield ReportLine(self._step, found)

    def close(self) -> Iterator[ReportLine]:
        """Ends the step that is open, if it has the objective."""
        if self._objective in self._waiting:
            self._step += 1
            values, self._waiting, self._has_reported = self._waiting, {}, True
            yield ReportLine(self._step, values)

    def _values(self, line: str) -> dict[str, float]:
        found = {}
        for name, pattern in self._patterns.items():
            for match in pattern.finditer(line):
                # The number is read whole, so that `([\d.]+)` does not take 1e-05 for 1.
                start = match.start(1) if pattern.groups else match.end()
                if start >= 0 and (value := _VALUE.match(line, start)):
                    found[name] = float(value[1])
                    break
        return found
