"""Refuses what no correct worker sends, before any of it is stored."""

import json
import re
from collections.abc import Collection, Container, Mapping
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import Match, Suggestions, Update
from rungway.common.storage import checkpoint_prefix
from rungway.service.engine.attempt import OpenAttempt, notes_in, suggestions_in
from rungway.service.errors import Invalid
from rungway.spec.experiment import Spec
from rungway.spec.widening import parse_space
from rungway.wire import Usage

_READINGS = {"seconds", "cpu_seconds", "peak_memory", "peak_gpu_memory", "energy"}


def check_reading(reading: Usage) -> None:
    if not all(name in _READINGS and 0 <= amount < 2**63 for name, amount in reading.items()):
        raise Invalid(f"a usage has amounts of 0 or more, of {', '.join(sorted(_READINGS))}")


def check_update(
    spec: Spec, attempt: OpenAttempt, update: Update, opponents: Container[tuple[int, int]]
) -> None:
    """Raise `Invalid` if an update breaks the protocol or a size limit."""
    prefix = checkpoint_prefix(attempt.trial.number, attempt.row.number)
    names = attempt.trial.metrics.keys() - {*spec.accounted, *spec.derived}
    check_reading(update.get("usage", {}))
    for report in update["reports"]:
        check_reading(report.get("usage", {}))
        names.update(report["metrics"])
        if not 1 <= report["step"] <= spec.max_steps:
            raise Invalid(f"step {report['step']} is outside 1 to {spec.max_steps}")
        for match in report.get("matches", ()):
            _check_match(match, opponents)
        saved = report.get("checkpoint")
        if saved and not (_is_named(saved["name"], prefix) and 0 <= saved["size"] < 2**53):
            raise Invalid(f"the checkpoint {saved['name']!r} is not this attempt's")
    if not 0 <= update.get("ending", {}).get("out_of_memory", {}).get("share_bytes", 0) < 2**63:
        raise Invalid("a share of a GPU's memory is 0 bytes or more")
    if notes := notes_in(update):
        check_notes(notes)
    if suggested := suggestions_in(update):
        if not spec.trial.objective:
            raise Invalid("only an objective chooses its parameters as it runs")
        check_suggestions(suggested)
    check_metric_names(names)


def check_metric_names(names: Collection[str]) -> None:
    if len(names) > size_limits.METRICS_PER_TRIAL:
        raise Invalid(f"a trial may report up to {size_limits.METRICS_PER_TRIAL} metrics")
    if any(len(name) > size_limits.METRIC_NAME_LENGTH or not name.isprintable() for name in names):
        raise Invalid(
            f"a metric's name is up to {size_limits.METRIC_NAME_LENGTH} printable characters"
        )


def _check_match(match: Match, opponents: Container[tuple[int, int]]) -> None:
    if (match["opponent"], match["opponent_step"]) not in opponents:
        raise Invalid(f"trial {match['opponent']} is not among this job's opponents")
    if not all(0 <= match[key] <= size_limits.GAMES for key in ("wins", "draws", "losses")):
        raise Invalid(f"a match has 0 to {size_limits.GAMES:,} wins, draws and losses")


def _is_named(checkpoint: str, prefix: str) -> bool:
    return checkpoint.startswith(prefix) and bool(
        re.fullmatch("step[0-9]+", checkpoint[len(prefix) :])
    )


def check_suggestions(suggested: Suggestions) -> None:
    try:
        parse_space(suggested["space"])
        size = len(json.dumps(suggested, allow_nan=False))
    except ValueError as error:
        raise Invalid(f"a trial's parameters are not valid: {error}"[:500]) from None
    if suggested["params"].keys() != suggested["space"].keys() or size > size_limits.SPEC_BYTES:
        raise Invalid("a trial has one range for each parameter, within the size of a spec")


def check_notes(notes: Mapping[str, Any]) -> None:
    try:
        size = len(json.dumps(notes, allow_nan=False))
    except ValueError:
        raise Invalid("a note holds a number that is not finite") from None
    if size > size_limits.NOTES_BYTES:
        raise Invalid(
            f"a trial's notes may take up to {size_limits.NOTES_BYTES // size_limits.KIB} KiB"
        )
