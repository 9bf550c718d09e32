"""Estimates an experiment's progress and the time that it has left."""

from typing_extensions import TypedDict

from rungway import wire
from rungway.search.simulation.plan import make_plan
from rungway.spec.errors import SpecError
from rungway.spec.experiment import load_spec


class ProgressEstimate(TypedDict):
    progress: float
    seconds_left: float | None


def estimate_progress(experiment: wire.Experiment) -> ProgressEstimate:
    """Estimate progress from the planned steps or a limit, whichever is nearest to its end."""
    if experiment["state"] in wire.ENDED:
        return ProgressEstimate(progress=1, seconds_left=None)
    seconds, limits = experiment["seconds"], experiment["spec"]["limits"]
    shares = [_share_of_work(experiment)]
    shares += [seconds / limits[name] for name in ("time", "timeout") if name in limits]
    shares += [experiment["usage"].get("cost", 0) / limits["cost"]] if "cost" in limits else []
    share = min(max(shares), 0.99)
    is_waiting = experiment["reason"] and not experiment["counts"]["running"]
    left = seconds / share - seconds if share and not is_waiting else None
    return ProgressEstimate(progress=share, seconds_left=left)


def _share_of_work(experiment: wire.Experiment) -> float:
    """Return the share of the planned steps that is done, or 0 if there is no plan."""
    spec, steps = load_spec(experiment["spec"]), experiment["steps"]
    is_population = spec.is_population
    trials = spec.limits.trials or (spec.most_configurations or 0) * spec.repeats
    if not (is_population or trials or spec.limits.steps):
        return 0
    if spec.is_open_ended:
        ended = experiment["trials"] - experiment["counts"]["running"]
        return ended / trials if trials else 0
    try:
        total: float = make_plan(spec)["total_steps"]
    except SpecError:  # The plugin that the spec names is no longer installed.
        return 0
    # ASHA promotes more trials than its plan says, since the early ones have few to beat.
    if trials and experiment["trials"] > trials / 2 and not is_population:
        total = max(total, steps * trials / experiment["trials"])
    return steps / max(min(total, spec.limits.steps or total), 1)
