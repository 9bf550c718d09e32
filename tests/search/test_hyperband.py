"""The Hyperband and BOHB schedulers."""

import math
import random
from collections import Counter

import pytest
from simulation import Simulation
from specs import spec

from rungway.search.events import Promoted, Stopped
from rungway.search.simulation.plan import make_plan


def noisy(params, step):
    return params["x"] + random.Random(f"{params}{step}").random()


def hyperband(max_steps, trials, **options):
    scheduler = {"name": "hyperband"} | options
    return spec(scheduler=scheduler, max_steps=max_steps, limits={"trials": trials})


def brackets(made):
    return [" ".join(f"{r['trials']}@{r['steps']}" for r in b) for b in make_plan(made)["brackets"]]


def test_the_brackets_follow_the_formula():
    assert brackets(hyperband(81, 143)) == [
        "81@1 27@3 9@9 3@27 1@81",
        "34@3 11@9 3@27 1@81",
        "15@9 5@27 1@81",
        "8@27 2@81",
        "5@81",
    ]


def test_243_steps_make_six_brackets():
    assert len(brackets(spec(scheduler="hyperband", max_steps=243, limits={"time": 60}))) == 6


def test_rungs_are_counted_from_the_top_and_round_down():
    assert brackets(hyperband(50, 12, min_steps=4)) == ["9@5 3@16 1@50", "3@16 1@50"]


def test_a_vast_plan_is_counted_and_not_listed():
    plan = make_plan(hyperband(9, 17 * 10**9))
    assert len(plan["brackets"]) == 3
    assert plan["total_steps"] == make_plan(hyperband(9, 17))["total_steps"] * 10**9


@pytest.mark.parametrize(("max_steps", "trials"), [(10, 7), (27, 49), (27, 60), (81, 150)])
def test_one_worker_and_nine_make_the_planned_promotions(max_steps, trials):
    made = hyperband(max_steps, trials)
    one, nine = (Simulation(made, noisy, workers, stragglers=1) for workers in (1, 9))
    assert set(one.of_kind(Promoted)) == set(nine.of_kind(Promoted))
    planned = Counter()
    for bracket in make_plan(made)["brackets"]:
        planned.update({rung["steps"]: rung["trials"] for rung in bracket})
    assert Counter(job.stop_step for job in one.opened + one.of_kind(Promoted)) == planned


def test_a_rung_promotes_its_best_and_says_why_it_stops_the_rest():
    run = Simulation(hyperband(9, 9))
    order = sorted(run.params, key=lambda number: run.params[number]["x"])
    assert [move.trial for move in run.of_kind(Promoted)] == order[:3] + order[:1]
    reasons = {move.trial: move.reason for move in run.of_kind(Stopped)}
    assert (
        reasons[order[6]] == f"7th of 9 at step 1; the cut was {run.params[order[2]]['x'] + 1:.4g}"
    )
    assert len(reasons) == 8


def test_no_worker_idles_at_a_barrier():
    run = Simulation(hyperband(27, 10**6), noisy, workers=7, stragglers=2, seconds=500)
    assert run.busy_seconds == pytest.approx(7 * 500)


@pytest.mark.parametrize("bad", [None, math.nan, -math.inf])
def test_failed_trials_neither_block_a_rung_nor_are_promoted(bad):
    run = Simulation(hyperband(27, 49), lambda p, step: bad if p["x"] < 0.4 else p["x"], workers=3)
    assert all(run.params[move.trial]["x"] >= 0.4 for move in run.of_kind(Promoted))
    assert len(run.with_outcome("completed")) >= 4


def test_bohb_samples_with_its_kde_and_a_third_at_random():
    run = Simulation(spec(scheduler="bohb", sampler="auto", limits={"trials": 150}))
    origins = Counter(opened.origin for opened in run.opened[10:])
    assert origins.keys() == {"kde", "random"}
    assert 0.2 < origins["random"] / 140 < 0.45


@pytest.mark.parametrize("workers", [1, 16, 32])
@pytest.mark.parametrize("steps", [150, 270])
def test_idle_workers_do_not_spend_the_steps_that_promotions_need(workers, steps):
    run = Simulation(
        spec(scheduler="hyperband", max_steps=27, limits={"steps": steps}), workers=workers
    )
    assert min(run.params, key=lambda n: run.params[n]["x"]) in run.with_outcome("completed")
    assert steps - 27 < len(run.reports) <= steps


@pytest.mark.parametrize("seconds", [55, 70, 85])
def test_retraining_a_command_counts_against_the_time(seconds):
    changes = {"trial": {"command": ["a"]}, "max_steps": 27, "limits": {"time": seconds}}
    assert Simulation(spec(scheduler="hyperband", **changes)).with_outcome("completed")
