import itertools
import math

import pytest
from specs import document

import rungway
from rungway.plugins import check_scheduler
from rungway.search.simulation.simulator import SimulationError
from rungway.spec.errors import SpecError

BARE = {key: document()[key] for key in ("metric", "max_steps", "space", "sampler")}
POPULATION = {"population": 4, "interval": 3, "mutate": ["x", "momentum"]}


def curve(params):
    return [(params["x"] + 1 / step, 1 + params["x"]) for step in range(1, 10)]


@pytest.mark.parametrize(
    "scheduler",
    [
        "asha",
        {"name": "asha", "pause": False},
        "full",
        "hyperband",
        {"name": "bohb", "eta": 2},
        {"name": "hyperband", "brackets": 1},
        {"name": "pbt"} | POPULATION,
        {"name": "pb2"} | POPULATION,
    ],
    ids=str,
)
def test_every_scheduler_ends_keeps_its_limits_and_is_rebuilt_from_its_events(scheduler):
    check_scheduler(scheduler)


def test_reports_come_in_order_of_time_and_follow_the_curve():
    reports = rungway.simulate(BARE, curve, workers=3, seconds=100.0)
    times = [report.time for report in reports]
    assert times == sorted(times) and 98 < times[-1] <= 100
    assert all(report.value == curve(report.params)[report.step - 1][0] for report in reports)
    assert sum(1 + report.params["x"] for report in reports) == pytest.approx(300, abs=6)
    assert reports == rungway.simulate(BARE, curve, workers=3, seconds=100.0)


@pytest.mark.parametrize("trouble", [{"stragglers": 1}, {"losses": 0.2}])
def test_stragglers_and_lost_workers_cost_time_and_no_results(trouble):
    full = BARE | {"scheduler": "full", "limits": {"trials": 6, "retries": 999}}
    calm, troubled = (rungway.simulate(full, curve, **how) for how in ({}, trouble))
    assert troubled[-1].time > 1.2 * calm[-1].time
    assert sorted((r.number, r.step) for r in troubled) == sorted((r.number, r.step) for r in calm)


def test_the_last_trial_is_wider_once_that_pays():
    def times(step_seconds, **changes):
        def lengths(params):
            return [(1, step_seconds)] * params["steps"]

        space = {"steps": {"type": "choice", "values": [1, 9]}}
        spec = BARE | {"space": space, "scheduler": "full", "sampler": "grid"} | changes
        return [report.time for report in rungway.simulate(spec, lengths, 2, speedup=2)][-1]

    widening = {"resources": {"ranks": {"min": 1, "max": 8}}}
    assert (times(100), times(100, **widening)) == (900, 100 + 10 + 800 / 2)
    assert times(3) == times(3, **widening) == 27


def test_a_command_that_cannot_resume_is_retrained_under_hyperband():
    changes = {"scheduler": "hyperband", "limits": {"trials": 9}}
    paused, retrained = (
        rungway.simulate(BARE | changes | {"trial": trial}, lambda _: [(1, 1)] * 9, workers=1)
        for trial in ({"function": "a:b"}, {"command": ["a"]})
    )
    assert (paused[-1].time, retrained[-1].time) == (9 + 3 * 2 + 6, 9 + 3 * 3 + 9)


def test_concurrency_and_trial_time_hold():
    limits = {"trials": 2, "concurrent": 1, "trial_time": 4.5}
    changes = {"scheduler": "full", "limits": limits, "try_first": [{"x": 1}, {"x": 0.25}]}
    reports = rungway.simulate(BARE | changes, lambda params: itertools.repeat((1, params["x"])))
    assert [report.time for report in reports[:6]] == [1, 2, 3, 4, 4.75, 5]


@pytest.mark.parametrize(
    ("bad_curve", "cause"),
    [
        (lambda params: params["y"], "the curve raised KeyError"),
        (lambda params: [0.5, 0.4], "pairs, but step 1 is 0.5"),
        (lambda params: [(0.5, 0)], "more than 0 seconds"),
        (lambda params: [], "in a row failed"),
    ],
)
def test_a_bad_curve_is_explained(bad_curve, cause):
    with pytest.raises(SimulationError, match=cause):
        rungway.simulate(BARE, bad_curve, seconds=10)


@pytest.mark.parametrize(
    "bad",
    [{"workers": 0}, {"seconds": math.nan}, {"losses": 1}, {"stragglers": -1}, {"speedup": 3}],
)
def test_bad_conditions_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        rungway.simulate(document(), curve, **bad)


@pytest.mark.parametrize("bad_curve", [lambda params: params["y"], lambda _: [(math.nan, 1)]])
def test_a_short_search_with_no_valid_result_is_an_error_too(bad_curve):
    with pytest.raises(SimulationError, match="no trial gave a valid result"):
        rungway.simulate(BARE | {"limits": {"trials": 3}}, bad_curve)


def test_a_simulation_with_no_end_is_refused():
    with pytest.raises(SpecError, match="never end"):
        rungway.simulate(BARE, curve)
