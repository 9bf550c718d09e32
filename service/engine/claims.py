"""What an experiment asks of the cluster."""

from dataclasses import dataclass, field, replace

from rungway.service.engine.experiment import Experiment
from rungway.service.engine.workers import Worker
from rungway.spec.experiment import Spec
from rungway.spec.resources import Resources, Setting


@dataclass(frozen=True)
class Claim:
    """Its workers come busiest first."""

    experiment: str
    owner: str
    spec: Spec
    demand: int
    workers: list[Worker]
    trials: dict[str, list[int]]  # that each busy worker holds
    widest: int
    longest_job: float
    resources: Resources  # of its next worker
    # Under `apply`: the workers that it has use for, and the setting of the one that it lacks.
    needed: list[str] = field(default_factory=list)
    lacking: Setting | None = None


def claim_of(experiment: Experiment, workers: list[Worker], is_draining: bool) -> Claim:
    dispatch, row, spec = experiment.dispatch, experiment.row, experiment.spec
    trials: dict[str, list[int]] = {}
    for attempt in dispatch.attempts.values():
        trials.setdefault(attempt.row.worker, []).append(attempt.row.trial)
    demand = 0 if is_draining else experiment.demand
    workers.sort(key=lambda w: (w.id not in trials, not w.ready, not w.placed))
    outlook = experiment.widening.ceiling, experiment.longest_job, dispatch.resources_for(None)
    claim = Claim(row.id, row.owner, spec, demand, workers, trials, *outlook)
    if not spec.apply:
        return claim
    staying = [worker.id for worker in workers if not worker.retiring]
    needed, lacking = [id for id in staying if id in trials], None
    if demand > len(trials):
        paired, lacking = dispatch.pairing(among=staying)
        needed += paired
    if dispatch.is_sampling and row.state == "running" and lacking is None:
        needed += [id for id in staying if id not in needed]  # The next trial may suit them.
    return replace(claim, needed=needed, lacking=lacking, resources=dispatch.resources_for(lacking))
