"""A parameter's `default` guides the first trials."""

import math
import statistics

import pytest
from simulation import Simulation
from specs import spec

from rungway.spec.errors import SpecError

SPACE = {
    "x": {"type": "float", "low": 1e-6, "high": 1, "log": True, "default": 1e-5},
    "optimizer": {"type": "choice", "values": ["adam", "sgd", "lion"], "default": "sgd"},
    "momentum": {"type": "int", "low": 0, "high": 9, "when": {"optimizer": "sgd"}, "default": 0},
    "y": {"type": "float", "low": 0, "high": 1},
}


@pytest.mark.parametrize("sampler", ["auto", "random"])
def test_the_defaults_run_first_and_every_other_early_trial_is_near_them(sampler):
    made = spec(space=SPACE, sampler=sampler, limits={"trials": 30}, try_first=[{"x": 0.5}])
    first, *others = Simulation(made).opened
    assert first.params["x"] == 0.5
    assert others[0].params.items() > {"x": 1e-5, "optimizer": "sgd", "momentum": 0}.items()
    guided = [event for event in others if event.origin == "default"]
    assert [event.trial for event in guided] == list(range(1, 25, 2))
    assert statistics.mean(abs(math.log10(e.params["x"]) + 5) for e in guided) < 1
    assert sum(event.params["optimizer"] == "sgd" for event in guided) > 6
    assert statistics.stdev(event.params["y"] for event in guided) > 0.2


def test_a_forbidden_default_does_not_run():
    run = Simulation(spec(space=SPACE, forbid=["x < 2e-5"]))
    assert min(params["x"] for params in run.params.values()) >= 2e-5


def test_a_wrong_default_does_not_hold_the_search_back():
    space = {name: {"type": "float", "low": 0, "high": 1, "default": 0} for name in "xy"}
    made = spec(space=space, sampler="auto", max_steps=1, limits={"trials": 20})
    run = Simulation(made, lambda p, _: math.dist(p.values(), (0.8, 0.7)) ** 2)
    assert min(report.value for report in run.reports) < 1e-3


@pytest.mark.parametrize(("name", "value"), [("x", 2), ("optimizer", "SGD"), ("momentum", 0.5)])
def test_a_default_outside_its_range_is_refused(name, value):
    with pytest.raises(SpecError, match=f"space.{name}.default: {name} is never"):
        spec(space=SPACE | {name: SPACE[name] | {"default": value}})
