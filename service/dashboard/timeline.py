"""Reads an experiment's history: the best score over time, and the jobs of each worker."""

import time
from collections.abc import Sequence

import sqlalchemy as sa
from typing_extensions import TypedDict

from rungway.service.store.tables import attempts, experiments, results

MAX_JOBS = 3000
_MAX_STEPS_WITH_ALL_REPORTS = 5000
_MAX_IDLE_SECONDS = 60
_MAX_DOTS = 600


class BestSoFar(TypedDict):
    """Scores over time. A point is (seconds, score, trial, step).

    `records` holds each new best score, and `dots` a sample of the scores at the ends of jobs.
    """

    records: list[tuple[float, float, int, int]]
    dots: list[tuple[float, float, int, int]]
    end: float


class TimelineJob(TypedDict):
    experiment: str
    name: str
    trial: int
    worker: str
    start: float
    seconds: float
    start_step: int
    end_step: int
    outcome: str | None


class _BusyClock:
    """Counts time without the long gaps in which no job ran. Add the jobs as they started."""

    def __init__(self) -> None:
        self._skipped = self._busy_until = 0.0

    def add(self, start: float, end: float) -> float:
        """Add a job, and return when it started by this clock."""
        if start - self._busy_until > _MAX_IDLE_SECONDS:
            self._skipped += start - self._busy_until
        self._busy_until = max(self._busy_until, end)
        return start - self._skipped

    @property
    def end(self) -> float:
        return self._busy_until - self._skipped


def best_so_far(connection: sa.Connection, id: str, steps: int) -> BestSoFar:
    """Read the scores over time, leaving out long idle periods.

    Reports have no timestamps, so they are spread evenly over their job. In a large experiment,
    only the last report of each job counts.
    """
    job, report = attempts.c, results.c
    in_job = report.step == job.end_step
    if steps <= _MAX_STEPS_WITH_ALL_REPORTS:
        in_job = report.step <= job.end_step
    joined = attempts.join(
        results,
        sa.and_(report.experiment == job.experiment, report.trial == job.trial, in_job),
    )
    held = sa.func.coalesce(job.held_seconds, job.seconds)
    columns = (job.started_at, held, job.start_step, job.end_step)
    query = sa.select(*columns, report.score, report.trial, report.step).select_from(joined)
    query = query.where(
        job.experiment == id, report.step > job.known_step, report.score.is_not(None)
    )
    points, ends, clock = [], [], _BusyClock()
    for start, seconds, first, last, score, trial, step in connection.execute(
        query.order_by(job.started_at)
    ):
        start = clock.add(start, start + seconds)
        point = (
            start + seconds * (step - first) / max(last - first, 1),
            score,
            trial,
            step,
        )
        points.append(point)
        if step == last:
            ends.append(point)
    records: list[tuple[float, float, int, int]] = []
    for point in sorted(points):
        if not records or point[1] < records[-1][1]:
            records.append(point)
    return BestSoFar(records=records, dots=ends[:: len(ends) // _MAX_DOTS + 1], end=clock.end)


def best_by_spending(connection: sa.Connection, id: str) -> list[tuple[float, float, float]]:
    """Return (seconds, cost, score) at the end of each job with a new best score, and the last."""
    job, report = attempts.c, results.c
    at_end = sa.and_(
        report.experiment == job.experiment, report.trial == job.trial, report.step == job.end_step
    )
    ended_at = job.started_at + sa.func.coalesce(job.held_seconds, job.seconds)
    query = sa.select(
        job.started_at, ended_at, job.usage, report.score, job.end_step > job.known_step
    )
    query = query.select_from(attempts.outerjoin(results, at_end)).where(job.experiment == id)
    points: list[tuple[float, float, float]] = []
    jobs, clock, cost = [], _BusyClock(), 0.0
    for start, end, usage, score, is_new in connection.execute(query.order_by(job.started_at)):
        own_end = clock.add(start, end) + (end - start)
        jobs.append((own_end, (usage or {}).get("cost", 0), score if is_new else None))
    for seconds, spent, score in sorted(jobs, key=lambda each: each[0]):
        cost += spent
        if score is not None and (not points or score < points[-1][2]):
            points.append((seconds, cost, score))
    return [*points, (clock.end, cost, points[-1][2])] if points else []


def latest_jobs(connection: sa.Connection, ids: Sequence[str]) -> list[TimelineJob]:
    """Read the latest jobs of these experiments, oldest first."""
    named = sa.select(experiments.c.id, experiments.c.spec).where(experiments.c.id.in_(ids))
    names = {id: spec["name"] for id, spec in connection.execute(named)}
    query = attempts.select().where(attempts.c.experiment.in_(ids))
    newest = query.order_by(attempts.c.started_at.desc(), attempts.c.trial.desc()).limit(MAX_JOBS)
    found, now = [], time.time()
    free_at: dict[str, float] = {}
    for row in reversed(connection.execute(newest).all()):
        # The jobs of a batch or a pack overlap, so each is drawn as its share of the time.
        start = max(row.started_at, free_at.get(row.worker, 0))
        seconds = row.seconds if row.outcome else max(now - start, 0)
        free_at[row.worker] = start + seconds
        found.append(
            TimelineJob(
                experiment=row.experiment,
                name=names[row.experiment],
                trial=row.trial,
                worker=row.worker,
                start=start,
                seconds=seconds,
                start_step=row.start_step,
                end_step=row.end_step,
                outcome=row.outcome,
            )
        )
    return found
