"""Describes to the allocator what an experiment needs from the cluster."""

from dataclasses import dataclass

from rungway.service.engine.assigners.base import WorkerNeeds
from rungway.service.engine.experiment import ExperimentController
from rungway.service.engine.workers import WorkerState
from rungway.spec.experiment import Spec
from rungway.spec.resources import Resources


@dataclass(frozen=True)
class Workload:
    """One experiment's workers, and its demand for more, at one moment."""

    experiment: str
    owner: str
    spec: Spec
    demand: int  # how many workers could be busy
    workers: list[WorkerState]  # the busy ones first, and those that have not started last
    trials: dict[str, list[int]]  # of each busy worker
    max_world_size: int
    longest_job_seconds: float  # that are left, if more ranks could shorten them
    resources: Resources  # of its next worker
    needs: WorkerNeeds


def workload_of(
    experiment: ExperimentController, workers: list[WorkerState], is_draining: bool
) -> Workload:
    row, trials = experiment.row, dict[str, list[int]]()
    for attempt in experiment.queue.running.values():
        trials.setdefault(attempt.row.worker, []).append(attempt.row.trial)
    demand = 0 if is_draining else _demand(experiment)
    workers.sort(key=lambda w: (w.id not in trials, not w.ready, not w.placed))
    staying = [worker.id for worker in workers if not worker.retiring]
    needs = experiment.assigner.worker_needs(staying, demand, row.state == "running")
    return Workload(
        experiment=row.id,
        owner=row.owner,
        spec=experiment.spec,
        demand=demand,
        workers=workers,
        trials=trials,
        max_world_size=experiment.scaling.ceiling,
        longest_job_seconds=_longest_job_seconds(experiment),
        resources=experiment.queue.resources_for(needs.missing_setting),
        needs=needs,
    )


def _demand(experiment: ExperimentController) -> int:
    if experiment.starts_jobs:
        return experiment.assigner.demand(experiment.limits.seconds_left)
    return int(min(len(experiment.queue.running), experiment.spec.limits.max_concurrent))


def _longest_job_seconds(experiment: ExperimentController) -> float:
    scaling, search, spec = experiment.scaling, experiment.search, experiment.spec
    if scaling.ceiling == scaling.floor:
        return 0
    # The member of a population trains on to the end, so its jobs count as one.
    trains_to_end = spec.is_population
    left = (
        scaling.seconds_left(
            attempt,
            spec.max_steps if trains_to_end else search.underway[trial],
            search.status.step_seconds,
        )
        for trial, attempt in experiment.queue.running.items()
    )
    return min(max(left, default=0), experiment.limits.seconds_left)
