"""`rungway simulate`: loading the curve, running the simulation and printing its outcome."""

import dataclasses
import math
import pkgutil
import sys
import traceback
from collections import Counter
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from rungway.cli.errors import BAD_INPUT, CommandError
from rungway.cli.specs import read_spec_document
from rungway.common.terminal import (
    duration,
    print_err,
    print_json_page,
    print_out,
    print_warning,
    table,
)
from rungway.search.events import Result
from rungway.search.simulation.simulator import (
    Conditions,
    Curve,
    Simulation,
    SimulationError,
    simulated_spec,
)
from rungway.search.simulation.summary import leaders
from rungway.spec.fields import Seconds
from rungway.wire import to_value

_SHOWN = 10


def _load_curve(reference: str, folder: Path) -> Curve:
    if ":" not in reference or ".py:" in reference:
        raise CommandError(
            f"--curve is module:function, like curves:loss, not {reference!r}", BAD_INPUT
        )
    sys.path[:0] = [str(folder), str(Path.cwd())]
    try:
        curve: Curve = pkgutil.resolve_name(reference)
    except Exception as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        where = "its module must be beside the spec, in this folder, or installed"
        raise CommandError(f"cannot load {reference} ({where}): {cause}", BAD_INPUT) from None
    if not callable(curve):
        raise CommandError(f"{reference} is not a function", BAD_INPUT)
    return curve


def _time_limit(text: str | None) -> float:
    try:
        return math.inf if text is None else TypeAdapter(Seconds).validate_python(text)
    except ValidationError:
        raise ValueError(f"seconds is a time such as 3600, 30m or 2h, not {text!r}") from None


def simulate(path: Path, curve: str, as_json: bool, seconds: str | None, **given: float) -> None:
    try:
        conditions = Conditions(seconds=_time_limit(seconds), **given)  # type: ignore[arg-type]
    except ValueError as error:
        raise CommandError(f"--{error}", BAD_INPUT) from None
    spec = simulated_spec(read_spec_document(path), conditions)
    for warning in spec.warnings():
        print_warning(warning)
    try:
        run = Simulation(spec, _load_curve(curve, path.parent.resolve()), conditions).run()
    except SimulationError as error:
        raise CommandError(str(error)) from None
    outcomes = Counter(event.outcome for event in run.events if isinstance(event, Result))
    if outcomes["failed"] or outcomes["diverged"]:
        raised = f"; the curve last raised {run.last_error!r}" if run.last_error else ""
        print_err(f"{outcomes['failed']} failed and {outcomes['diverged']} diverged{raised}")
    if as_json:
        items = [
            dataclasses.asdict(report)
            | {"value": to_value(report.value)}
            | {"metrics": {name: to_value(value) for name, value in report.metrics.items()}}
            for report in run.reports
        ]
        print_json_page(items)
        return
    searched = [name for name, parameter in spec.parameters.items() if parameter.size != 1]
    rows = [
        [rank, best.number, best.step, *best.metrics.values()]
        + [best.params.get(name, "-") for name in searched]
        for rank, best in enumerate(leaders(run)[:_SHOWN], start=1)
    ]
    print_out(table(["rank", "trial", "step", *spec.goals.names, *searched], rows))
    print_out(_totals(run, conditions))


def _totals(run: Simulation, conditions: Conditions) -> str:
    full = Counter(report.step for report in run.reports)[run.spec.max_steps]
    busy = run.busy_seconds / (conditions.workers * run.now or math.inf)
    return (
        f"{run.search.opened:,} trials, {full:,} of them to max_steps; {len(run.reports):,} steps "
        f"in {duration(run.now)} of simulated time; {conditions.workers} workers {busy:.0%} busy"
    )
