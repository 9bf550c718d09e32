"""The ASHA scheduler."""

import math

import pytest
from simulation import Simulation
from specs import spec

from rungway.search.events import Opened, Promoted, Result, Stopped
from rungway.search.factory import make_search
from rungway.search.schedulers.asha import rung_steps
from rungway.search.search import OpenTrial
from rungway.search.simulation.plan import make_plan


@pytest.mark.parametrize(
    ("low", "high", "eta", "steps"),
    [
        (1, 243, 3, [1, 3, 9, 27, 81, 243]),
        (1, 10, 3, [1, 3, 9, 10]),
        (2, 9, 2, [2, 4, 8, 9]),
        (5, 5, 3, [5]),
    ],
)
def test_rungs(low, high, eta, steps):
    assert rung_steps(low, high, eta) == steps


def arrive(search, value, outcome="reached"):
    result = Result(search.opened, 1, outcome, {"loss": value})
    search.observe(Opened(search.opened, {}, 1))
    search.observe(result)
    return result


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_third_is_promoted(sign):
    search = make_search(spec(limits={"trials": 99}, mode="min" if sign == 1 else "max"))
    values = [0.5, 0.4, 0.6, 0.3, 0.7, 0.8, 0.9, 0.95, 0.99]
    promoted = {}
    for value in values:
        arrive(search, sign * value)
        if isinstance(decision := search.decide(), Promoted):
            search.observe(decision)
            promoted[value] = values[decision.trial]
    assert promoted == {0.6: 0.4, 0.3: 0.3, 0.99: 0.5}


def test_a_fifth_worker_gets_a_new_trial_while_none_has_reported():
    search = make_search(spec())
    for number in range(4):
        search.observe(Opened(number, {}, 1))
    assert search.decide() == OpenTrial(4, 1)


def test_the_stopping_form_decides_on_arrival():
    search = make_search(spec(scheduler={"pause": False}))
    verdicts = []
    for value in (0.5, 0.6, 0.4, 0.45):
        verdicts.append(search.verdict(arrive(search, value)))
        search.observe(verdicts[-1])
    assert [type(verdict) for verdict in verdicts] == [Promoted, Stopped, Promoted, Promoted]
    assert verdicts[1].reason == "2nd of 2 at step 1; the cut was 0.5"


def test_a_trial_that_ended_early_keeps_its_place_in_the_rung():
    search = make_search(spec())
    arrive(search, 0.1, "completed")
    arrive(search, 0.2)
    arrive(search, 0.3)
    assert search.decide() == OpenTrial(3, 1)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_diverged_trial_is_never_promoted(mode, bad):
    run = Simulation(spec(mode=mode), lambda p, step: bad if p["x"] > 0.5 else p["x"])
    promoted = {event.trial for event in run.events if isinstance(event, Promoted)}
    assert run.with_outcome("diverged") and run.with_outcome("completed")
    assert promoted.isdisjoint(run.with_outcome("diverged"))


@pytest.mark.parametrize(
    ("changes", "rungs", "total"),
    [
        ({"limits": {"trials": 27}}, [(27, 1), (9, 3), (3, 9)], 63),
        ({"limits": {"trials": 2}}, [(2, 1), (1, 3), (1, 9)], 10),
        ({"limits": {"steps": 21}}, [(9, 1), (3, 3), (1, 9)], 21),
        ({"limits": {"time": 60}}, [(9, 1), (3, 3), (1, 9)], 21),
        ({"scheduler": "full", "space": {"x": {"type": "int", "low": 1, "high": 4}}}, [(4, 9)], 36),
    ],
)
def test_plans(changes, rungs, total):
    plan = make_plan(spec(**changes))
    assert plan["brackets"] == [[{"trials": trials, "steps": steps} for trials, steps in rungs]]
    assert plan["total_steps"] == total
