"""The built-in samplers."""

import json
import math
import os
import statistics
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from simulation import Simulation
from specs import spec

from rungway.plugins import check_sampler
from rungway.search.events import Opened, Promoted, Recalled, Result, Suggested
from rungway.search.factory import make_ordering, make_proposer
from rungway.search.samplers.history import History
from rungway.search.samplers.unit_cube import UnitCube
from rungway.spec.methods import SAMPLERS

UNIT = {"type": "float", "low": 0, "high": 1}
MIXED = {
    "nesterov": {"type": "choice", "values": [True, False], "when": {"momentum": [0.3, 0.6]}},
    "momentum": UNIT | {"high": 0.9, "step": 0.3, "when": {"optimizer": "sgd"}},
    "optimizer": {"type": "choice", "values": ["sgd", "adam"]},
    "layers": {"type": "choice", "values": [[8], [8, 8], None]},
    "width": {"type": "int", "low": 1, "high": 11, "step": 3},
    "batch": 128,
}
CONTINUOUS = MIXED | {
    "x": UNIT | {"low": 1e-4, "log": True},
    "units": {"type": "int", "low": 1, "high": 1000, "log": True},
}


def search(sampler, space, trials, curve=lambda params, step: len(str(params)), **changes):
    limits = {"trials": trials, "failures": 999}
    made = spec(sampler=sampler, space=space, limits=limits, max_steps=1, **changes)
    return Simulation(made, curve)


def test_stepped_integers_come_equally_often():
    space = {"n": {"type": "int", "low": 1, "high": 10, "step": 3}, "x": UNIT}
    counts = Counter(params["n"] for params in search("random", space, 4000).params.values())
    assert counts.keys() == {1, 4, 7, 10}
    assert all(900 < count < 1100 for count in counts.values())


def test_log_scales_are_even_in_the_exponent():
    drawn = search("random", CONTINUOUS, 2000).params.values()
    assert 0.007 < statistics.median(params["x"] for params in drawn) < 0.014
    assert 15 < statistics.median(params["units"] for params in drawn) < 32


@pytest.mark.parametrize("sampler", ["random", "forest", "gp", "kde", "tpe", "cmaes", "qmc"])
def test_values_stay_in_range_on_the_grid_and_under_their_conditions(sampler):
    for params in search(sampler, CONTINUOUS, 60).params.values():
        assert ("momentum" in params) == (params["optimizer"] == "sgd")
        assert ("nesterov" in params) == (params.get("momentum") in (0.3, 0.6))
        assert params.get("momentum", 0) in (0, 0.3, 0.6, 0.9)
        assert params["width"] in (1, 4, 7, 10) and params["batch"] == 128
        assert 1e-4 <= params["x"] <= 1 and params["units"] in range(1, 1001)


@pytest.mark.parametrize("sampler", ["grid", "random", "forest", "auto"])
def test_a_small_space_is_tried_once_and_then_ends(sampler):
    run = search(sampler, MIXED, 500)
    assert len(run.params) == len(set(map(json.dumps, run.params.values()))) == 7 * 3 * 4
    assert run.spec.configurations.size() == 7 * 3 * 4


def test_a_vast_grid_is_not_built():
    space = {name: {"type": "int", "low": 0, "high": 10**12} for name in "abc"}
    assert search("grid", space, 2).params[1] == {"a": 0, "b": 0, "c": 1}


@pytest.mark.parametrize("sampler", ["random", "auto", "tpe"])
def test_trials_depend_on_the_seed_alone(sampler):
    def trials(name, seed, hash_seed):
        changes = {"name": name, "seed": seed, "sampler": sampler, "space": CONTINUOUS}
        code = (
            "from simulation import *; from specs import spec\n"
            f"print(Simulation(spec(**{changes}, limits={{'trials': 20}})).events)"
        )
        support = os.path.dirname(sys.modules["simulation"].__file__)
        env = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": support}
        return subprocess.check_output([sys.executable, "-c", code], env=env)

    assert trials("one", 0, "1") == trials("other", 0, "2") != trials("one", 1, "1")


LEARNERS = ["forest", "kde", "tpe", "gp", "cmaes"]
SQUARE = {"x": UNIT, "y": UNIT}


def distance(params):
    return abs(params["x"] - 0.3) + abs(params["y"] - 0.8)


def proposal(sampler, events, **changes):
    proposer = make_proposer(spec(sampler=sampler, space=SQUARE, **changes))
    for event in events:
        proposer.observe(event)
    return proposer.task()()


@pytest.mark.parametrize("sampler", SAMPLERS[1:])
def test_conformance(sampler):
    check_sampler(sampler)


@pytest.mark.parametrize(("sampler", "mode"), [*((s, "min") for s in LEARNERS), ("auto", "max")])
def test_a_sampler_that_learns_beats_random_search(sampler, mode):
    trials = 30 if sampler == "gp" else 80

    def late_distance(sampler):
        sign = 1 if mode == "min" else -1
        run = search(sampler, SQUARE, trials, lambda p, _: sign * distance(p), mode=mode)
        return statistics.median(distance(run.params[n]) for n in range(trials // 2, trials))

    assert late_distance(sampler) < 0.6 * late_distance("random")


@pytest.mark.parametrize("outcome", [None, math.nan])
@pytest.mark.parametrize("sampler", LEARNERS)
def test_a_sampler_learns_to_avoid_failures_and_divergence(sampler, outcome):
    trials, seeds = (35, 1) if sampler == "gp" else (70, 2)

    def bowl(params, step):
        return outcome if params["x"] > 0.7 else (params["x"] - 0.5) ** 2 + params["y"]

    runs = [search(sampler, SQUARE, trials, bowl, seed=seed) for seed in range(seeds)]
    later = [params for run in runs for number, params in run.params.items() if number >= 16]
    assert statistics.mean(params["x"] > 0.7 for params in later) < 0.2  # 0.3 at random


@pytest.mark.parametrize("sampler", ["forest", "kde", "tpe", "cmaes"])
def test_values_of_unequal_budgets_are_never_compared(sampler):
    """Adding a constant to all the values of a step must not change the trials."""

    def trials(offset):
        made = spec(sampler=sampler, scheduler="hyperband", space=SQUARE, limits={"trials": 40})
        return Simulation(made, lambda p, step: distance(p) + offset * step, workers=2).params

    assert trials(-100) == trials(100)


def test_a_trial_that_got_far_ranks_above_those_that_it_beat_but_not_by_starting_far():
    history = History(make_ordering(spec()))
    for number in range(9):
        history.observe(Opened(number, {}, 1))
        history.observe(Result(number, 1, "reached", {"loss": number}))
    for number, value in ((0, 52), (1, 51), (2, 50)):
        history.observe(Promoted(number, 3))
        history.observe(Result(number, 3, "reached", {"loss": value}))
    history.observe(Opened(9, {}, 3))
    history.observe(Result(9, 3, "reached", {"loss": 99}))
    assert history.best(10) == [2, 1, 0, 3, 4, 5, 6, 7, 9, 8]


@pytest.mark.parametrize("sampler", ["auto", "kde", "tpe", "gp"])
def test_running_trials_are_taken_into_account(sampler):
    done = search("random", SQUARE, 24, lambda p, _: distance(p)).events
    gaps = []
    for seed in range(2 if sampler == "gp" else 6):
        elsewhere = [Opened(24 + n, {"x": 1.0, "y": n / 1000}, 1) for n in range(4)]
        wanted = proposal(sampler, done + elsewhere, seed=seed).params
        there = [
            Opened(24 + n, wanted | {"y": wanted["y"] * 0.999 ** (n + 1)}, 1) for n in range(4)
        ]
        instead = proposal(sampler, done + there, seed=seed).params
        gaps.append(math.dist(wanted.values(), instead.values()))
    assert max(gaps) > 0.02


@pytest.mark.parametrize("sampler", LEARNERS)
def test_recalled_results_steer_the_first_trial(sampler):
    earlier = sorted(search("random", SQUARE, 100).params.values(), key=distance)
    recalled = [Recalled(params, (place + 0.5) / 100) for place, params in enumerate(earlier)]
    seeds = range(1 if sampler == "gp" else 7)
    first = [proposal(sampler, recalled, seed=seed).params for seed in seeds]
    assert statistics.median(map(distance, first)) < 0.3  # 0.6 at random


def test_qmc_fills_every_stratum():
    drawn = search("qmc", SQUARE, 64).params.values()
    assert len({(int(params["x"] * 8), int(params["y"] * 8)) for params in drawn}) == 64


@pytest.mark.parametrize(("sampler", "sees_it"), [("kde", True), ("tpe", False)])
def test_which_results_a_proposal_sees(sampler, sees_it):
    events = search("random", SQUARE, 30, lambda p, _: distance(p)).events
    events[-1] = Result(29, 1, "completed", {"loss": -1})
    proposals = [
        [proposal(sampler, known, seed=seed) for seed in range(4)]
        for known in (events, events[:-1])
    ]
    assert (proposals[0] != proposals[1]) == sees_it


@pytest.mark.parametrize("sampler", ["forest", "gp", "kde", "tpe", "cmaes", "qmc"])
def test_results_from_a_changed_space_are_tolerated(sampler):
    old = {"x": {"type": "choice", "values": ["a", 7, None]}, "gone": UNIT}
    proposed = proposal(sampler, search("random", old, 30).events)
    assert proposed.params.keys() == {"x", "y"} and 0 <= proposed.params["x"] <= 1


def test_a_choice_is_one_hot_unless_it_is_long_and_tells_true_from_one():
    space = {
        "a": {"type": "choice", "values": [1, True, [8]]},
        "b": UNIT | {"when": {"a": 1}},
        "c": {"type": "choice", "values": list(range(20))},
        "d": {"type": "choice", "values": ["x", None]},
    }
    cube = UnitCube(spec(space=space).configurations)
    configurations = [
        {"a": 1.0, "b": 0.25, "c": 19, "d": None},
        {"a": True, "c": 0, "d": "x"},
        {"a": [8], "c": "gone", "d": "gone"},
    ]
    expected = [
        [0.35, 0, 0, 0.25, 0.975, 0, 0.35],
        [0, 0.35, 0, 0.5, 0.025, 0.35, 0],
        [0, 0, 0.35, 0.5, 0.5, 0, 0],
    ]
    np.testing.assert_allclose(cube.features(cube.encode(configurations)), expected)


def test_the_forest_forgets_the_parameters_that_an_objective_has_replaced():
    events = search("random", SQUARE, 60, lambda p, _: distance(p)).events
    opened = [event for event in events if isinstance(event, Opened)]
    late = [Suggested(e.trial, {name: 1 - e.params[name] for name in SQUARE}) for e in opened[:30]]
    middle = events.index(opened[40])
    for seed in range(3):
        made = spec(sampler="forest", space=SQUARE, max_steps=1, seed=seed)
        running, restarted = make_proposer(made), make_proposer(made)
        for event in events[:middle] + late + events[middle:]:
            if isinstance(event, Opened):
                running.task()()
            running.observe(event)
            restarted.observe(event)
        assert running.task()() == restarted.task()()
