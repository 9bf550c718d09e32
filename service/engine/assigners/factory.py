"""Chooses an experiment's job assigner."""

from rungway.service.engine.assigners.base import JobAssigner
from rungway.service.engine.assigners.batches import BatchAssigner
from rungway.service.engine.assigners.packs import PackAssigner
from rungway.service.engine.assigners.per_trial_resources import PerTrialResourceAssigner
from rungway.service.engine.job_queue import JobQueue
from rungway.service.engine.results import ResultRecorder
from rungway.service.engine.search_runner import SearchRunner
from rungway.spec.experiment import Spec


def make_assigner(
    spec: Spec,
    runner: SearchRunner,
    queue: JobQueue,
    results: ResultRecorder,
    idle_workers: set[str],
) -> JobAssigner:
    if spec.apply:
        return PerTrialResourceAssigner(spec, runner, queue, results)
    if spec.max_pack_size > 1:
        return PackAssigner(spec, runner, queue, idle_workers)
    return BatchAssigner(spec, runner, queue)
