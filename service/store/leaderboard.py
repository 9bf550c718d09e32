"""The leaderboard: results in order, the Pareto front, and the answers to questions."""

import dataclasses
import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from rungway import wire
from rungway.common.goals import Goals, Tolerance
from rungway.common.usage import INFERENCE_METRICS, derived, sum_usage
from rungway.search.budget.repeats import mean_metrics
from rungway.search.ranking.finalists import Finalist, holdout_estimate
from rungway.search.ranking.leaderboard import leaderboard_order
from rungway.service.store.finalists import is_repeated, read_finalists
from rungway.service.store.lineage import Execute, inherited_usage
from rungway.service.store.ranking import (
    Query,
    is_sound,
    ranked_configurations,
    ranked_trials,
    repeat_results,
)
from rungway.service.store.tables import trial_id, trials
from rungway.service.store.uncertainty import finals_warnings, noise_warnings
from rungway.spec.errors import Fault, SpecError, suggest

_Row = sa.Row[*tuple[Any, ...]]
_TESTS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_CONFIGURATIONS_AT_ONCE = 500
_FIRST_ROWS = 500
_LEADERS_FOR_NOISE = 5


@dataclass(frozen=True)
class Question:
    by_best: bool = False
    step: int | None = None
    where: Sequence[str] = ()
    within: str | None = None
    prefer: str | None = None
    reference: Sequence[float] = ()


@dataclass(frozen=True)
class _Entry:
    reached: int  # Only results that got equally far are compared.
    standing: wire.Standing
    values: Mapping[str, wire.Value]


def is_in_index_order(spec: Mapping[str, Any]) -> bool:
    """Return whether the leaderboard ranks single trials, by their step and then one value."""
    has_groups = spec.get("repeats", 1) > 1 or "finals" in spec
    return not (has_groups or "tolerance" in spec or len(spec.get("objectives", ())) > 1)


def _condition(text: str) -> tuple[str, Callable[[float], bool]]:
    try:
        name, sign, given = re.split(r"(<=|>=|<|>)(?!.*[<>])", text)
        if name.strip() and math.isfinite(bound := float(given)):
            return name.strip(), lambda value: _TESTS[sign](value, bound)
    except ValueError:
        pass
    fix = "write a metric, <, <=, > or >=, and a number, as in latency_ms<5"
    raise SpecError(Fault("where", f"{text[:60]!r} is not understood; {fix}"))


class LeaderboardQuery:
    def __init__(self, execute: Execute, id: str, spec: Mapping[str, Any], asked: Question) -> None:
        self._execute, self._id, self._asked = execute, id, asked
        self._repeats: int = spec.get("repeats", 1)
        self._goals = Goals.of(spec)
        self._spec = spec
        self._conditions = list(map(_condition, asked.where))
        try:
            if asked.within is not None:
                self._goals = dataclasses.replace(
                    self._goals, tolerance=Tolerance.read(asked.within)
                )
        except ValueError as error:
            raise SpecError(Fault("within", str(error))) from None
        if asked.reference and len(asked.reference) != len(self._goals.objectives):
            raise SpecError(Fault("reference", "needs one number for each objective, in order"))
        self._is_plain = len(self._goals.objectives) == 1 and not (
            asked.where or asked.prefer or self._goals.tolerance
        )
        self.furthest_count = 0
        """Under several objectives, how many entries of the last `page` got as far as the first."""
        self._inherited = {} if self._is_plain else inherited_usage(execute, id)

    def page(self, skipped: int, limit: int) -> wire.Leaderboard:
        furthest: list[_Entry] = []
        if self._is_plain:
            chosen = [each.standing for each in self._results(skipped, limit + 1)]
        else:
            ordered = self._arranged(skipped + limit + 1)
            chosen = [each.standing for each in self._answers(ordered)[skipped:][: limit + 1]]
            furthest = [each for each in ordered if each.reached == ordered[0].reached]
        self.furthest_count = len(furthest)
        for rank, standing in enumerate(chosen, start=skipped + 1):
            standing["rank"] = rank
        following = str(skipped + limit) if len(chosen) > limit else None
        page = wire.Leaderboard(items=chosen[:limit], next=following)
        if furthest and len(self._goals.objectives) > 1:
            page["pareto"] = self._pareto(furthest)
        if not (chosen or skipped) and (note := self.why_empty()):
            page["note"] = note
        return page

    def leaders(self) -> list[wire.Standing]:
        """Return the first entry, the finalists, and all of the Pareto front."""
        page = self.page(0, max(len(self._finalists), 1))
        return page["items"] + (page["pareto"]["front"] if "pareto" in page else [])

    def add_uncertainty(self, page: wire.Leaderboard) -> None:
        """Add the winner's estimate to a first page, and a warning if it may not be the best."""
        if not (self._is_plain and page["items"]) or derived(self._spec):
            return
        sign, warnings = self._goals.sign(self._spec["metric"]), list[str]()
        if self._finalists:
            finalists = [finalist for finalist, _ in self._finalists]
            warnings += finals_warnings(finalists, [e.standing for _, e in self._finalists])
            if estimate := holdout_estimate(finalists):
                ids = [trial_id(self._id, number) for number in finalists[0].holdout]
                value, error = estimate
                page["estimate"] = wire.Estimate(value=sign * value, error=error, trial_ids=ids)
        else:
            leaders = [e.standing for e in _at_the_top(self._results(0, _LEADERS_FOR_NOISE))]
            warnings += noise_warnings(self._execute, self._id, self._spec, leaders)
        if warnings:
            page["warning"] = "; ".join(warnings)

    def _answers(self, ordered: list[_Entry]) -> list[_Entry]:
        """Leave out what is outside `within`. The spec's own tolerance only ranks that last."""
        if not (ordered and self._asked.within is not None and self._goals.tolerance):
            return ordered
        scores = [self._goals.point(each.values)[0] for each in ordered]
        furthest = sum(each.reached == ordered[0].reached for each in ordered)
        edge = self._goals.tolerance.edge(min(scores[:furthest]))
        return [each for each, score in zip(ordered, scores, strict=True) if score <= edge]

    def _arranged(self, wanted: int) -> list[_Entry]:
        """Order the results a whole step at a time, until there are at least `wanted`."""
        kept: list[_Entry] = []
        most, tolerance = math.inf, self._goals.tolerance
        if self._asked.within is not None and tolerance and len(self._goals.objectives) == 1:
            for first in itertools.islice(self._fitting(), 1):  # Most results need not be read.
                most = tolerance.edge(self._goals.point(first.values)[0])
        for _, group in itertools.groupby(self._fitting(most), key=lambda each: each.reached):
            kept += group
            if len(kept) >= wanted and self._asked.within is None:
                break
        order = leaderboard_order(
            self._goals, ((e.reached, e.values) for e in kept), self._asked.prefer
        )
        ordered = []
        for rank, (at, front) in enumerate(order, start=1):
            kept[at].standing["rank"] = rank
            if front:
                kept[at].standing["front"] = front
            ordered.append(kept[at])
        return ordered

    def _fitting(self, most_score: float = math.inf) -> Iterator[_Entry]:
        known: set[str] = set()
        asked = {name: "where" for name, _ in self._conditions}
        asked |= {self._asked.prefer: "prefer"} if self._asked.prefer else {}
        for each in self._results(most_score=most_score):
            known.update(each.values)
            values = each.values
            if all(name in values for name in asked) and all(
                holds(float(values[name])) for name, holds in self._conditions
            ):
                yield each
        for name in sorted(asked.keys() - known) if known else ():
            fix = suggest(name, sorted(known))
            if name in INFERENCE_METRICS:
                fix = f"a recipe measures it if its spec has `measure: [{name}]`"
            raise SpecError(Fault(asked[name], f"no trial has {name[:128]!r}; {fix}"))

    def _pareto(self, furthest: list[_Entry]) -> wire.Pareto:
        from rungway.search.ranking import pareto

        goals, signs = self._goals, [self._goals.sign(name) for name in self._goals.objectives]
        front = [each for each in furthest if each.standing["front"] == 1]
        front.sort(key=lambda each: goals.point(each.values))
        points = [goals.point(each.values) for each in front]
        given = list(map(operator.mul, signs, self._asked.reference))
        reference = given or pareto.reference_point([goals.point(e.values) for e in furthest])
        return wire.Pareto(
            front=[each.standing for each in front],
            knee=front[pareto.knee(points)].standing["trial_id"],
            hypervolume=pareto.hypervolume(points, reference),
            reference=dict(zip(goals.objectives, map(operator.mul, signs, reference), strict=True)),
        )

    def why_empty(self) -> str | None:
        """Explain an empty leaderboard, or return None if there are no results at all."""
        if self._conditions and any(self._results(0, 1)):
            return f"no trial has {' and '.join(self._asked.where)}"
        if self._is_plain and not self._goals.constraints:
            return None
        if (step := self._asked.step) is not None:
            names = ", ".join(self._goals.names)
            return f"no trial has a feasible result at step {step}, with all of {names}"
        query = sa.select(trials.c.number, trials.c.metrics).where(*is_sound(self._id))
        query = query.order_by(trials.c.rank_step.desc(), trials.c.number)
        rows = [row for row in self._execute(query) if row.metrics]
        missed = [row for row in rows if self._goals.violation(row.metrics)]
        if closest := min(missed, key=lambda r: self._goals.violation(r.metrics), default=None):
            breach = self._goals.breach(closest.metrics)
            return f"no trial is feasible; the closest is trial {closest.number}, where {breach}"
        unknown = [n for n in self._goals.names if rows and all(n not in r.metrics for r in rows)]
        return f"no trial has reported {unknown[0]}" if unknown else None

    def _results(
        self, skipped: int = 0, limit: int | None = None, most_score: float = math.inf
    ) -> Iterator[_Entry]:
        """Read the results in order of step, and then of the first objective.

        Those with more than `most_score` may be left out.
        """
        asked = self._asked
        if self._repeats == 1:
            first = [entry for _, entry in self._finalists]
            query = ranked_trials(self._id, asked.by_best, asked.step)
            if self._spec.get("finals"):
                grouped = [n for finalist, _ in self._finalists for n in finalist.scores]
                query = query.where(~is_repeated, trials.c.number.not_in(grouped))
            if most_score < math.inf:
                query = query.where(query.selected_columns.score <= most_score)
            rest = self._rows(query, max(skipped - len(first), 0), limit)
            return itertools.islice(itertools.chain(first[skipped:], map(self._entry, rest)), limit)
        members = repeat_results(self._id, self._repeats, asked.by_best, asked.step)
        query = ranked_configurations(members, self._repeats).offset(skipped).limit(limit)
        return map(_averaged, self._repeats_of(members, self._execute(query).scalars().all()))

    def _rows(self, query: Query, skipped: int, limit: int | None) -> Iterator[_Row]:
        """Read a query's rows. Without a limit, the first come before the rest are asked for."""
        first = self._execute(query.offset(skipped).limit(limit or _FIRST_ROWS)).all()
        yield from first
        if limit is None and len(first) == _FIRST_ROWS:
            yield from self._execute(query.offset(skipped + _FIRST_ROWS)).all()

    @cached_property
    def _finalists(self) -> list[tuple[Finalist, _Entry]]:
        """The finalists in order, each with the mean of its trials. They lead the leaderboard."""
        if not self._spec.get("finals"):
            return []
        query = ranked_trials(self._id, self._asked.by_best, self._asked.step)
        finalists, rows = read_finalists(self._execute, self._id, query)
        found = []
        for finalist in finalists:
            own = [rows[number] for number in finalist.scores if number in rows]
            own.sort(key=lambda row: (row.checkpoint_step is None, row.score))
            entry = _averaged(map(self._entry, own))
            found.append((finalist, dataclasses.replace(entry, reached=entry.reached + 1)))
        return found

    def _repeats_of(self, members: sa.Subquery, numbers: Sequence[int]) -> Iterator[list[_Entry]]:
        """Read the repeats of each configuration, best first."""
        for start in range(0, len(numbers), _CONFIGURATIONS_AT_ONCE):
            some = numbers[start : start + _CONFIGURATIONS_AT_ONCE]
            query = members.select().where(members.c.configuration.in_(some))
            groups: dict[int, list[_Entry]] = defaultdict(list)
            for row in self._execute(query.order_by(members.c.score, members.c.number)):
                groups[row.configuration].append(self._entry(row))
            yield from (groups[number] for number in some)

    def _entry(self, row: _Row) -> _Entry:
        first = next(iter(self._goals.objectives))
        standing = wire.Standing(
            rank=0,
            trial_id=trial_id(self._id, row.number),
            number=row.number,
            state=row.state,
            params=row.params,
            step=row.step,
            value=self._goals.sign(first) * row.score + 0.0,
            metrics=row.metrics,
            checkpoint_step=row.checkpoint_step,
        )
        if self._is_plain:  # Without timings, it is the same for two runs of one search.
            return _Entry(row.reached, standing, row.metrics)
        standing["usage"] = sum_usage(self._inherited.get(row.number), row.usage)
        # A goal that was reported at another step counts with its latest value.
        latest = row._mapping.get("latest", {})
        carried = {name: latest[name] for name in self._goals.names if name in latest}
        standing["metrics"] = row.metrics | {
            n: v for n, v in carried.items() if n not in row.metrics
        }
        return _Entry(row.reached, standing, standing["usage"] | standing["metrics"])


def _at_the_top(entries: Iterable[_Entry]) -> Iterable[_Entry]:
    """Keep the entries that got as far as the first."""
    return next(itertools.groupby(entries, key=lambda each: each.reached))[1]


def _averaged(repeats: Iterable[_Entry]) -> _Entry:
    """Average the repeats, under the id of the best, whose checkpoint is the one to take."""
    first, *_ = group = list(repeats)
    standings = [each.standing for each in group]
    standing = first.standing | {
        "value": sum(each["value"] / len(group) for each in standings),
        "metrics": mean_metrics([each["metrics"] for each in standings]),
        "repeats": [{"trial_id": each["trial_id"], "value": each["value"]} for each in standings],
    }
    return _Entry(first.reached, standing, mean_metrics([dict(each.values) for each in group]))
