"""The last phase, which trains the best configurations again."""

import math
import random
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from specs import spec

from rungway.search.budget.finals import round_sizes
from rungway.search.events import Opened, Result
from rungway.search.factory import make_search
from rungway.search.ranking.finalists import holdout_estimate
from rungway.search.simulation.plan import make_plan
from rungway.search.simulation.simulator import Conditions, Simulation
from rungway.search.simulation.summary import finalists_of, leaders
from rungway.spec.errors import SpecError


def noisy(params, seed):
    luck = random.Random(seed).gauss(0, 0.2)
    return [(params["x"] + luck + 1 / step, 1.0) for step in range(1, 10)]


def search(curve=noisy, workers=3, **changes):
    run = Simulation(spec(**{"finals": 8} | changes), curve, Conditions(workers)).run()
    run.opened = [event for event in run.events if isinstance(event, Opened)]
    run.origins = [event.origin for event in run.opened]
    return run


@given(st.integers(0, 100), st.integers(1, 200))
def test_the_rounds_shrink_and_leave_a_holdout(trainings, candidates):
    sizes = round_sizes(trainings, candidates)
    assert sizes == sorted(sizes, reverse=True) and all(2 <= n <= candidates for n in sizes)
    assert sum(sizes) <= max(trainings - 1, 0)
    assert bool(sizes) == (trainings > 2 and candidates > 1)


def test_the_best_train_again_and_the_worse_half_is_dropped():
    run = search(scheduler="full", limits={"trials": 20})
    assert run.origins == ["random"] * 12 + ["final"] * 6 + ["holdout"] * 2
    values = {e.trial: e.metrics["loss"] for e in run.events if isinstance(e, Result)}
    xs = [event.params["x"] for event in run.opened]

    def best(count, among, before):
        def mean(x):
            return statistics.mean(values[n] for n in range(before) if xs[n] == x)

        return sorted(among, key=mean)[:count]

    assert xs[12:16] == best(4, xs[:12], 12)
    assert xs[16:18] == best(2, xs[12:16], 16)
    assert xs[18:] == best(1, xs[12:16], 18) * 2
    assert leaders(run)[0].params["x"] == xs[19]
    assert holdout_estimate(finalists_of(run))[0] == pytest.approx((values[18] + values[19]) / 2)


LIMITS = st.sampled_from([{"trials": 25}, {"steps": 200}, {"time": 200}, {"cost": 0.06}])
SCHEDULERS = st.sampled_from(["asha", {"pause": False}, "hyperband", "full"])


@settings(max_examples=25)
@given(LIMITS, SCHEDULERS, st.integers(1, 5), st.integers(3, 8))
def test_the_finals_run_in_full_within_every_limit(limits, scheduler, workers, finals):
    run = search(workers=workers, limits=limits, scheduler=scheduler, finals=finals)
    assert sum(origin in ("final", "holdout") for origin in run.origins) == finals
    assert run.origins[-1] == "holdout" and not run.search.underway
    assert holdout_estimate(finalists_of(run))
    costs = {event.trial: event.cost for event in run.events if isinstance(event, Result)}
    used = {"trials": len(run.opened), "steps": len(run.reports), "time": run.now}
    used["cost"] = sum(costs.values())
    assert all(0.6 * limit < used[name] <= limit for name, limit in limits.items())


def test_a_restart_at_any_point_makes_the_same_decisions():
    run, rebuilt = search(limits={"trials": 24}), None
    for position, event in enumerate(run.events):
        if isinstance(event, Opened) and event.origin != "random":
            rebuilt = make_search(run.spec)
            for earlier in run.events[:position]:
                rebuilt.observe(earlier)
            assert rebuilt.open(rebuilt.decide(), None) == event
    assert rebuilt


def test_the_estimate_is_unbiased_where_the_leaders_value_is_not():
    """All configurations are equally good, so whatever leads was lucky."""

    def luck(params, seed):
        return [(random.Random(seed).gauss(0, 1), 1.0)]

    runs = [search(luck, max_steps=1, limits={"trials": 20}, seed=seed) for seed in range(100)]
    estimates = [holdout_estimate(finalists_of(run)) for run in runs]
    assert statistics.mean(leaders(run)[0].value for run in runs) < -0.5
    assert abs(statistics.mean(value for value, _ in estimates)) < 0.2
    assert statistics.mean(abs(value) < 2 * error for value, error in estimates) > 0.85


def test_a_finalist_that_diverges_under_another_seed_does_not_win():
    seen = set()

    def fragile(params):
        is_repeat = params["x"] in seen
        seen.add(params["x"])
        return [(math.nan if is_repeat and params["x"] == min(seen) else params["x"], 1.0)]

    run = search(fragile, max_steps=1, limits={"trials": 20})
    assert leaders(run)[0].params["x"] == sorted(seen)[1] == run.opened[-1].params["x"]


def test_the_plan_counts_them():
    plan = make_plan(spec(finals=4, scheduler="full"))
    assert plan["brackets"] == [[{"trials": 5, "steps": 9}], [{"trials": 4, "steps": 9}]]
    assert plan["total_steps"] == 81


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"finals": 2}, "finals"),
        ({"finals": 8}, "limits.trials: includes the 8 trainings"),
        ({"finals": 3, "limits": {"steps": 44}}, "must be 45 or more"),
        ({"finals": 3, "repeats": 3}, "keep only one"),
        ({"finals": 3, "metric": None, "objectives": {"loss": "min", "cost": "min"}}, "one metric"),
    ],
)
def test_what_cannot_have_finals_is_refused(changes, words):
    with pytest.raises(SpecError, match=words):
        spec(**changes)
