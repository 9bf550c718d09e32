"""A search measures its early rungs, and adapts to them."""

import random
import statistics

import pytest
from scipy.stats import spearmanr
from simulation import Simulation
from specs import spec

from rungway.search.events import Promoted
from rungway.spec.experiment import load_spec, parse_spec

UNIT = {"type": "float", "low": 0, "high": 1}


def warm_up(params, step):
    """The first step shows only `y`, which does not matter later."""
    return params["y"] if step == 1 else params["x"] + 1 / step


def made(**changes):
    return spec(**{"space": {"x": UNIT, "y": UNIT}, "limits": {"trials": 60}} | changes)


def promoted(run):
    return sum(event.stop_step == 3 for event in run.of_kind(Promoted))


def test_the_measure_is_spearmans_correlation_with_ties():
    def rounded(params, step):
        return round(params["x"] + random.Random(params["x"] * step).random() / 2, 1)

    run = Simulation(made(max_steps=27), rounded)
    found = run.search.status.early_rungs["correlations"]
    assert [(each["step"], each["next_step"]) for each in found] == [(1, 3), (3, 9)]
    for each in found:
        both = [run.params[n] for n, step in run.steps.items() if step >= each["next_step"]]
        values = ([rounded(params, each[key]) for params in both] for key in ("step", "next_step"))
        assert each["trials"] == len(both)
        assert each["correlation"] == pytest.approx(spearmanr(*values).statistic, abs=1e-3)


def test_rungs_that_predict_well_change_nothing():
    adaptive, fixed = (Simulation(made(sampler="auto", adaptive=a)) for a in (None, []))
    assert adaptive.events == fixed.events
    assert adaptive.search.status.early_rungs["trust"] == 1


@pytest.mark.parametrize("pause", [True, False])
def test_rungs_that_mislead_cut_more_gently(pause):
    run, fixed = (
        Simulation(made(scheduler={"pause": pause} | cuts, limits={"trials": 150}), warm_up)
        for cuts in ({}, {"eta": 3})
    )
    measured = run.search.status.early_rungs
    assert measured["trust"] < 0.5 and measured["eta"] == 2
    assert promoted(run) > promoted(fixed)


def test_explicit_and_stored_cuts_stay_as_they_are():
    default = made().as_json()
    fixed = Simulation(made(adaptive=[]), warm_up)
    assert fixed.search.status.early_rungs["eta"] == 3
    for other in (
        made(scheduler={"eta": 3}),
        made(scheduler={"min_steps": 1}),
        parse_spec(made(scheduler={"eta": 3}).as_json()),
        load_spec({key: value for key, value in default.items() if key != "adaptive"}),
    ):
        assert Simulation(other, warm_up).events == fixed.events
    assert parse_spec(default).adapts_its_cuts
    assert not parse_spec(
        default | {"scheduler": default["scheduler"] | {"eta": 4}}
    ).adapts_its_cuts


@pytest.mark.slow
def test_the_sampler_is_less_greedy_about_a_rung_that_misleads():
    def late_value(sampler, seed):
        changes = {"scheduler": {"eta": 3}, "limits": {"trials": 120}}
        run = Simulation(made(sampler=sampler, seed=seed, **changes), warm_up)
        return statistics.mean(run.params[n]["y"] for n in range(60, 120))

    assert all(late_value("auto", seed) > late_value("forest", seed) + 0.02 for seed in range(4))


def test_values_that_are_all_equal_give_no_measure():
    assert Simulation(made(), lambda params, step: 1 / step).search.status.early_rungs is None
