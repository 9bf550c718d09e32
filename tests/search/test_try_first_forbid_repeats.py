"""The spec's `try_first`, `forbid` and `repeats`."""

import json
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation import Simulation
from specs import document, spec

from rungway.search.conformance import check_rebuilt_decisions
from rungway.search.events import Promoted, Stopped
from rungway.search.simulation.plan import make_plan
from rungway.search.simulation.simulator import Conditions, simulated_spec
from rungway.search.simulation.simulator import Simulation as Plain
from rungway.search.simulation.summary import leaders
from rungway.spec.configurations import Space
from rungway.spec.rules import ForbidRule

UNIT = {"type": "float", "low": 0, "high": 1}
SPACE = {
    "x": UNIT,
    "optimizer": {"type": "choice", "values": ["sgd", "adam"]},
    "momentum": UNIT | {"when": {"optimizer": "sgd"}},
}
DIGIT = {"type": "int", "low": 0, "high": 9}


@pytest.mark.parametrize("sampler", ["random", "auto", "qmc"])
def test_try_first_runs_whole_and_partial_sets_first(sampler):
    given = [{"x": 1, "optimizer": "adam"}, {"momentum": 0.9}, {}]
    run = Simulation(spec(space=SPACE, try_first=given, sampler=sampler), workers=4)
    assert json.dumps(run.params[0]) == '{"x": 1.0, "optimizer": "adam"}'
    assert (run.params[1]["optimizer"], run.params[1]["momentum"]) == ("sgd", 0.9)
    assert [opened.origin == "try_first" for opened in run.opened[:4]] == [True] * 3 + [False]


@pytest.mark.parametrize("sampler", ["grid", "random", "auto", "kde"])
def test_a_search_tries_all_that_is_allowed_once_and_nothing_else(sampler):
    changes = {"space": {"x": DIGIT, "y": DIGIT}, "forbid": ["x * y > 8", "x == y"]}
    made = spec(**changes, sampler=sampler, try_first={"x": 8, "y": 1}, limits={"trials": 99})
    allowed = [(x, y) for x in range(10) for y in range(10) if x * y <= 8 and x != y]
    assert sorted((p["x"], p["y"]) for p in Simulation(made).params.values()) == allowed
    assert make_plan(made)["brackets"][0][0]["trials"] == len(allowed)


def seeded(params, seed):
    return [(params["x"] + seed % 1000 / 1000 + 1 / step, 1) for step in range(1, 10)]


def repeated(curve=seeded, workers=4, **changes):
    conditions = Conditions(workers, stragglers=1)
    made = simulated_spec(
        document(**{"repeats": 3, "limits": {"trials": 27}} | changes), conditions
    )
    return Plain(made, curve, conditions).run()


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("scheduler", ["asha", "full", "hyperband", {"pause": False}])
def test_repeats_share_their_parameters_and_move_together(scheduler, workers):
    run = repeated(scheduler=scheduler, workers=workers)
    last = {report.number: report for report in run.reports}
    groups = [[last[number + k] for k in range(3)] for number in range(0, 27, 3)]
    for group in groups:
        assert len({(report.params["x"], report.step) for report in group}) == 1
        assert len({report.value for report in group}) == 3
    assert len({group[0].params["x"] for group in groups}) == 9
    finalists = [statistics.mean(r.value for r in group) for group in groups if group[0].step == 9]
    assert leaders(run)[0].value == pytest.approx(min(finalists))
    check_rebuilt_decisions(run)


def test_the_scheduler_ranks_the_mean():
    run = repeated(scheduler="hyperband")
    first = {report.number: report.value for report in run.reports if report.step == 1}
    means = {number: sum(first[3 * number + k] for k in range(3)) for number in range(9)}
    promoted = {event.trial // 3 for event in run.events if isinstance(event, Promoted)}
    assert promoted == set(sorted(means, key=means.get)[:3])


def test_a_diverged_repeat_stops_the_others_of_its_configuration():
    def curve(params, seed):
        return [(math.nan if seed % 4 == 0 else params["x"], 1)] * 9

    run = repeated(curve)
    diverged = {report.number for report in run.reports if math.isnan(report.value)}
    stops = [event for event in run.events if isinstance(event, Stopped)]
    assert {stop.trial for stop in stops} == {
        number for number in range(27) if number // 3 in {n // 3 for n in diverged}
    } - diverged
    assert stops and all("its repeat, trial" in stop.reason for stop in stops)


@pytest.mark.parametrize("limits", [{"trials": 11}, {"steps": 100}, {"time": 90}])
def test_the_limits_count_every_repeat_and_leave_a_whole_winner(limits):
    run = repeated(limits=limits, workers=2)
    assert run.search.opened % 3 == 0 and run.search.opened <= limits.get("trials", math.inf)
    assert len(run.reports) <= limits.get("steps", math.inf)
    assert leaders(run)[0].step == 9


def test_a_huge_grid_gets_past_a_rule_on_its_first_and_last_parameters():
    space = {f"p{n}": {"type": "int", "low": 0, "high": 9} for n in range(9)}
    grid = spec(space=space, sampler="grid", forbid=["p0 * p8 < 4"]).configurations
    assert list(next(grid.configurations()).values()) == [1, 0, 0, 0, 0, 0, 0, 0, 4]


@given(st.lists(st.tuples(*[st.sampled_from("abcd")] * 2, st.integers(0, 4)), max_size=3))
def test_skipping_forbidden_parts_of_a_grid_loses_no_configuration(rules):
    space = {name: {"type": "int", "low": 0, "high": 2} for name in "abcd"}
    space["c"] |= {"when": {"a": [0, 2]}}
    parameters = spec(space=space).parameters
    texts = [f"{one} + {other} == {total}" for one, other, total in rules]
    limited = Space(parameters, [ForbidRule(text, parameters) for text in texts])
    everything = Space(parameters).configurations()
    assert list(limited.configurations()) == list(filter(limited.allows, everything))
