import json
import os
import statistics
import subprocess
import sys
from collections import Counter

import pytest
from simulation import Simulation
from specs import spec

from rungway.search.events import Opened, Result
from rungway.search.factory import make_sampler
from rungway.search.space import Space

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


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_values_stay_in_range_on_the_grid_and_under_their_conditions(sampler):
    for params in search(sampler, CONTINUOUS, 60).params.values():
        assert ("momentum" in params) == (params["optimizer"] == "sgd")
        assert ("nesterov" in params) == (params.get("momentum") in (0.3, 0.6))
        assert params.get("momentum", 0) in (0, 0.3, 0.6, 0.9)
        assert params["width"] in (1, 4, 7, 10) and params["batch"] == 128
        assert 1e-4 <= params["x"] <= 1 and params["units"] in range(1, 1001)


@pytest.mark.parametrize("sampler", ["grid", "random", "tpe"])
def test_a_small_space_is_tried_once_and_then_ends(sampler):
    run = search(sampler, MIXED, 500)
    assert len(run.params) == len(set(map(json.dumps, run.params.values()))) == 7 * 3 * 4
    assert Space(run.spec.parameters).size() == 7 * 3 * 4


def test_a_vast_grid_is_not_built():
    space = {name: {"type": "int", "low": 0, "high": 10**12} for name in "abc"}
    assert search("grid", space, 2).params[1] == {"a": 0, "b": 0, "c": 1}


@pytest.mark.parametrize("sampler", ["random", "tpe"])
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


@pytest.mark.parametrize("mode", ["min", "max"])
def test_tpe_beats_random_search(mode):
    def distance(params):
        return abs(params["x"] - 0.3) + abs(params["y"] - 0.8)

    def late_distance(sampler):
        sign = 1 if mode == "min" else -1
        run = search(
            sampler, {"x": UNIT, "y": UNIT}, 60, lambda p, _: sign * distance(p), mode=mode
        )
        return statistics.mean(distance(run.params[number]) for number in range(30, 60))

    assert late_distance("auto") < late_distance("random") / 2


def test_tpe_learns_to_avoid_failures():
    def failures(sampler):
        def bowl(params, step):
            return None if params["x"] > 0.7 else (params["x"] - 0.5) ** 2 + params["y"]

        runs = [search(sampler, {"x": UNIT, "y": UNIT}, 70, bowl, seed=seed) for seed in range(3)]
        return sum(len(run.with_outcome("failed")) for run in runs)

    assert failures("tpe") < 0.7 * failures("random")


def test_tpe_trusts_a_longer_training_over_a_lower_early_value():
    sampler = make_sampler(spec(sampler="tpe"))
    for number in range(40):
        x = number / 40
        sampler.observe(Opened(number, {"x": x}, 1))
        step, value = (3, 5.0) if x > 0.85 else (1, x)
        sampler.observe(Result(number, step, "reached", {"loss": value}))
    assert sampler.propose(40)["x"] > 0.8
