"""Several objectives, constraints, tolerances and `limits.cost`, in simulated time."""

import itertools
import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from specs import document, spec

import rungway
from rungway.common.goals import Goals, Tolerance
from rungway.search.events import Opened, Result, Stopped
from rungway.search.factory import make_search
from rungway.search.ranking import pareto
from rungway.search.ranking.ordering import Ordering
from rungway.search.simulation.simulator import Conditions, Simulation, SimulationError
from rungway.search.simulation.summary import leaders

UNIT = {"type": "float", "low": 0, "high": 1}
TWO = {"objectives": {"loss": "min", "speed": "max"}, "space": {"x": UNIT, "y": UNIT}}
BOUNDED = Goals({"a": "min", "b": "min"}, {"c": {"max": 2}})
PBT = {"population": 6, "interval": 3, "mutate": ["x", "y"]}
SCHEDULERS = [
    *({"name": name} for name in ("asha", "hyperband", "bohb", "full")),
    {"name": "asha", "pause": False},
    *({"name": name} | PBT for name in ("pbt", "pb2")),
]
POINTS = st.lists(st.tuples(*[st.integers(0, 5)] * 3), min_size=1, max_size=20)


def curve(params):
    """x trades the loss against the speed, and y only harms both."""
    x, y = params["x"], params["y"]
    return [
        ({"loss": x + y + 1 / step, "speed": x**0.5 - y, "x": x}, 1 + x) for step in range(1, 10)
    ]


def run(workers=3, **changes):
    scheduler = changes.get("scheduler", {})
    limits = {} if "population" in scheduler else {"trials": 40}
    return Simulation(spec(**TWO | {"limits": limits} | changes), curve, Conditions(workers)).run()


def ranked(ordering, results):
    ranks = ordering.ranks()
    for trial, metrics in results:
        ranks.add((ordering.key(metrics), trial))
        assert len(list(ranks)) == len(ranks)
    return [trial for _, trial in ranks]


def dominates(one, other):
    return one != other and all(a <= b for a, b in zip(one, other, strict=True))


@given(POINTS, st.randoms(use_true_random=False))
def test_a_rung_goes_by_feasibility_and_then_by_dominance_in_any_order_of_arrival(
    points, generator
):
    results = [(trial, dict(zip("abc", point, strict=True))) for trial, point in enumerate(points)]
    order = ranked(Ordering(BOUNDED), results)
    assert order == ranked(Ordering(BOUNDED), generator.sample(results, len(results)))
    for ahead, behind in itertools.combinations([points[trial] for trial in order], 2):
        assert max(ahead[2], 2) <= max(behind[2], 2)
        assert behind[2] > 2 or not dominates(behind[:2], ahead[:2])


def test_on_one_front_the_ends_go_first_and_the_crowded_last():
    front = [(0, 90), (10, 80), (20, 70), (30, 60), (40, 10)]
    dominated = [(32, 65), (34, 62), (36, 61), (38, 60.5)]
    results = enumerate({"a": a, "b": b, "c": 0} for a, b in front + dominated)
    assert ranked(Ordering(BOUNDED), results)[:5] == [0, 4, 3, 2, 1]


def test_a_tolerance_has_two_phases_and_never_cuts_the_best_on_the_first_objective():
    goals = Goals({"a": "max", "b": "min"}, tolerance=Tolerance.read("10%"))
    results = list(enumerate({"a": a, "b": b} for a, b in [(100, 9), (95, 5), (90, 3), (80, 1)]))
    assert ranked(Ordering(goals, first_phase=4), results) == [0, 1, 2, 3]
    assert ranked(Ordering(goals), results) == [2, 0, 1, 3]


@given(POINTS)
def test_the_hypervolume_counts_the_dominated_cells(points):
    cells = itertools.product(range(5), repeat=3)
    covered = sum(any(p == cell or dominates(p, cell) for p in points) for cell in cells)
    assert pareto.hypervolume(points, [5, 5, 5]) == covered


def test_the_knee_does_not_depend_on_units():
    front = [(0, 1000), (0.1, 800), (0.2, 150), (0.6, 100), (1, 0)]
    assert pareto.knee(front) == 2


@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=str)
def test_every_scheduler_trains_the_feasible_and_is_rebuilt_from_its_events(scheduler):
    done = run(scheduler=scheduler, constraints={"x": {"max": 0.5}})
    best = leaders(done)[0]
    assert best.step == 9 and best.params["x"] <= 0.5
    fully = [report.params for report in done.reports if report.step == 9]
    if scheduler["name"] != "full":
        first = [event.params for event in done.events if isinstance(event, Opened)][:20]
        assert statistics.fmean(p["x"] <= 0.5 for p in fully) > statistics.fmean(
            p["x"] <= 0.5 for p in first
        )
    asked, unasked = make_search(done.spec), make_search(done.spec)
    for at, event in enumerate(done.events):
        asked.observe(event)
        unasked.observe(event)
        decision = asked.decide()
        if at % 17 == 0:
            assert unasked.decide() == decision


def test_a_stopped_trial_is_told_its_front_or_its_breach():
    done = run(scheduler={"pause": False}, constraints={"x": {"max": 0.7}})
    reasons = [event.reason for event in done.events if isinstance(event, Stopped)]
    assert any("; it was on front " in reason for reason in reasons)
    assert any(reason.endswith(", and its max is 0.7") for reason in reasons)


@pytest.mark.parametrize("sampler", ["auto", "tpe", "nsga2", "kde"])
def test_samplers_move_towards_the_front(sampler):
    def late_harm(seed):
        done = run(sampler=sampler, limits={"trials": 60}, seed=seed, max_steps=3)
        opened = [event for event in done.events if isinstance(event, Opened)]
        assert {event.origin for event in opened} > {"random"}
        return statistics.fmean(event.params["y"] for event in opened[30:])

    assert statistics.fmean(map(late_harm, range(2))) < 0.4


@pytest.mark.parametrize("sampler", ["tpe", "gp"])
def test_optunas_models_take_constraints_failures_and_running_trials(sampler):
    def flaky(params):
        return curve(params | {"y": math.nan} if params["y"] > 0.8 else params)

    changes = {"constraints": {"x": {"max": 0.5}}, "limits": {"trials": 15}, "max_steps": 1}
    done = Simulation(spec(**TWO, **changes, sampler=sampler), flaky, Conditions(3)).run()
    assert [event.origin for event in done.events if isinstance(event, Opened)][-1] == sampler


@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=str)
@pytest.mark.parametrize("workers", [1, 4])
def test_a_search_spends_most_of_its_budget_and_ends_with_a_winner(scheduler, workers):
    budget = (50 if "population" in scheduler else 300) / 3600
    done = run(workers, scheduler=scheduler, limits={"cost": budget})
    costs = {event.trial: event.cost for event in done.events if isinstance(event, Result)}
    assert 0.7 * budget < sum(costs.values()) <= budget
    assert leaders(done)[0].step == 9


def test_a_clone_costs_what_its_ancestors_did_too():
    changes = TWO | {"objectives": {"loss": "min", "seconds": "min"}, "limits": {}}
    reports = rungway.simulate(document(**changes, scheduler=SCHEDULERS[-2]), curve)
    assert max(report.number for report in reports) >= 6
    assert all(r.step <= r.metrics["seconds"] <= 2 * r.step for r in reports)


def test_a_curve_must_give_every_goal():
    with pytest.raises(SimulationError, match="step 1 has no speed"):
        rungway.simulate(document(**TWO), lambda params: [(0.5, 1)])


@pytest.mark.parametrize("seed", range(3))
def test_a_large_rung_keeps_dominance_however_often_it_is_asked(seed):
    goals = Goals.of({"metric": "a", "mode": "min", "objectives": {"a": "min", "b": "min"}})
    ordering, generator = Ordering(goals), random.Random(seed)
    asked, silent = ordering.ranks(), ordering.ranks()
    for trial in range(543):
        entry = ordering.key({name: generator.randrange(60) for name in "ab"}), trial
        asked.add(entry), silent.add(entry)
        assert asked[asked.index(entry)] == entry
    assert list(asked) == list(silent) and len(list(asked)) == 543
    points = [key.point for key, _ in asked]
    for at, (a, b) in enumerate(points):
        assert not any(x <= a and y <= b and (x, y) != (a, b) for x, y in points[at + 1 :])
