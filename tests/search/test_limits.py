import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Simulation
from specs import curve, spec

SCHEDULERS = st.sampled_from(
    ["full", {"pause": True}, {"pause": False}, {"eta": 2}, {"eta": 4}, "hyperband"]
)


def noisy(params, step):
    return params["x"] + random.Random(f"{params}{step}").random()


def uneven(params):
    return 1 + 0.2 * random.Random(str(params)).random()


def test_seven_trials_with_ten_steps_end_with_the_best_fully_trained():
    run = Simulation(spec(max_steps=10, limits={"trials": 7}))
    best = min(run.params, key=lambda number: run.params[number]["x"])
    assert run.steps[best] == 10
    assert not run.search.underway


@settings(max_examples=200)
@given(SCHEDULERS, st.integers(1, 40), st.integers(1, 30), st.integers(0, 200), st.integers(1, 9))
def test_limits_hold_and_a_winner_is_fully_trained(scheduler, max_steps, trials, spare, workers):
    limits = {"trials": trials, "steps": max_steps + spare}
    changes = {"scheduler": scheduler, "max_steps": max_steps, "limits": limits, "seed": spare}
    run = Simulation(spec(**changes), noisy, workers, uneven)
    assert len(run.params) <= trials
    assert sum(run.steps.values()) <= limits["steps"]
    assert run.with_outcome("completed")
    if len(run.params) < trials:
        assert sum(run.steps.values()) > spare, "it stopped with room for another full trial"


@settings(max_examples=150)
@given(SCHEDULERS, st.integers(1, 81), st.floats(1.3, 8), st.integers(1, 9), st.integers(0, 99))
def test_a_winner_is_fully_trained_in_time(scheduler, max_steps, trainings, workers, seed):
    limits = {"time": trainings * max_steps}
    changes = {"scheduler": scheduler, "max_steps": max_steps, "limits": limits, "seed": seed}
    assert Simulation(spec(**changes), noisy, workers, uneven).with_outcome("completed")


@pytest.mark.parametrize("limits", [{"time": 300}, {"steps": 300}])
def test_the_budget_is_used_and_the_best_trial_wins(limits):
    run = Simulation(spec(max_steps=27, limits=limits))
    assert sum(run.steps.values()) > 255
    assert min(run.params, key=lambda n: run.params[n]["x"]) in run.with_outcome("completed")


@pytest.mark.parametrize("scheduler", ["full", "asha", {"pause": False}])
def test_too_few_steps_for_one_training_all_go_to_one_trial(scheduler):
    run = Simulation(spec(scheduler=scheduler, limits={"steps": 5}), workers=3)
    assert run.steps == {0: 5}


def test_the_runner_up_goes_on_when_the_leader_fails_late():
    leader = min(params["x"] for params in Simulation(spec()).params.values())
    run = Simulation(spec(), lambda p, s: None if (p["x"], s) == (leader, 9) else curve(p, s))
    assert run.with_outcome("failed") and run.with_outcome("completed")


def test_time_that_is_too_short_for_a_new_trial_goes_to_the_runners_up():
    run = Simulation(spec(max_steps=27, limits={"time": 100}), workers=4)
    waiting = [step for step in run.steps.values() if step < 27]
    assert 27 - max(waiting) > 100 - run.now >= 0
