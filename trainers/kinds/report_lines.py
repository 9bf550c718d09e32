"""The lines by which a command reports: `rungway: step=3 val_loss=4.1e-1`."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from rungway.trainers.common.metrics import MetricError
from rungway.trainers.common.terminal import without_colours

_MARK = re.compile(r"rungway:")
NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_PAIR = re.compile(rf"([^\s=,;]+)\s*=\s*({NUMBER})(?:[,;]?\s+|[,;]?$|[,;](?=[^\W\d]))", re.I)


class ReportLine(NamedTuple):
    step: int | None
    """None stands for the next step, and 0 for the untrained model."""
    values: dict[str, float]


class MarkedReader:
    """Reads a command's metrics from its `rungway:` lines."""

    warning: str | None = None
    ranks_untrained = False

    def read(self, line: str) -> Iterator[ReportLine]:
        if "rungway:" in line and (parsed := parse_line(line)):
            yield parsed

    def close(self) -> Iterator[ReportLine]:
        return iter(())


def parse_line(line: str) -> ReportLine | None:
    """Parse a report, or return None for ordinary output.

    A line that starts like a report but is malformed is an error.
    """
    line = without_colours(line).strip()
    mark = _MARK.search(line)
    if mark is None:
        return None
    rest = line[mark.end() :].strip()
    if rest.startswith('{"') and mark.start() == 0:  # In JSON, a name may hold any character.
        with contextlib.suppress(ValueError):
            return ReportLine(None, json.loads(rest))
    values = {}
    while pair := _PAIR.match(rest):
        values[pair[1]] = float(pair[2])
        rest = rest[pair.end() :]
    if rest or not values:
        if mark.start() > 0:  # After a log prefix or a progress bar, only a whole report counts.
            return None
        raise MetricError(
            f"cannot read {rest[:80]!r} in the line {line[:200]!r}; "
            "print name=number pairs, as in `rungway: step=3 val_loss=0.41`"
        )
    step = values.pop("step", None)
    if step is not None and not (step.is_integer() and step >= 0):
        raise MetricError(f"steps are whole numbers that count from 1; got the line {line[:200]!r}")
    return ReportLine(None if step is None else int(step), values)
