"""PBT and PB2, in simulated time."""

import contextlib
import math
import random
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Simulation
from specs import document, spec

import rungway
from rungway.search.events import Opened, Promoted, Result, Stopped
from rungway.search.factory import make_search
from rungway.search.population.pbt import perturb
from rungway.search.search import OpenTrial
from rungway.search.simulation.simulator import SimulationError

UNIT = {"type": "float", "low": 0, "high": 1}


def pbt(name="pbt", population=5, mutate="x", options=None, **changes):
    scheduler = {"name": name, "population": population, "interval": 2, "mutate": mutate}
    return {"scheduler": scheduler | (options or {}), "limits": {}, "max_steps": 12} | changes


def clones(run):
    return [opened for opened in run.opened if opened.parent is not None]


def first_round(values, saved=lambda trial: True, **changes):
    search = make_search(spec(**pbt(population=len(values), **changes)))
    for trial in range(len(values)):
        search.observe(Opened(trial, {"x": trial / 10}, 2))
    for trial, value in sorted(enumerate(values), key=lambda pair: not saved(pair[0])):
        outcome = "reached" if math.isfinite(value) else "diverged"
        search.observe(Result(trial, 2, outcome, {"loss": value}, is_saved=saved(trial)))
    moves = []
    while move := search.decide():
        moves.append(search.open(move, None) if isinstance(move, OpenTrial) else move)
        search.observe(moves[-1])
    return moves


def test_the_worst_is_replaced_by_a_clone_of_the_best():
    *promoted, stopped, clone = first_round([0.5, 0.1, 0.9, 0.3, 0.4])
    assert promoted == [Promoted(trial, 4) for trial in (1, 3, 4, 0)]
    assert stopped == Stopped(2, "5th of 5 at step 2; the cut was 0.5")
    assert (clone.origin, clone.parent, clone.start_step, clone.stop_step) == ("clone", 1, 2, 4)


def test_truncation_sets_how_many_are_replaced():
    moves = first_round(range(10), options={"truncation": 0.3})
    assert {move.trial for move in moves if isinstance(move, Stopped)} == {7, 8, 9}
    assert {move.parent for move in moves if isinstance(move, Opened)} <= {0, 1, 2}


def test_the_best_member_is_no_donor_without_a_checkpoint():
    assert first_round([0.5, 0.1, 0.9, 0.3, 0.4], saved=lambda trial: trial != 1)[-1].parent == 3


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_diverged_member_is_the_first_to_be_replaced(mode, bad):
    def curve(params, step):
        return bad if params["x"] > 0.6 and step > 2 else params["x"]

    run = Simulation(spec(**pbt(mode=mode)), curve)
    diverged = run.with_outcome("diverged")
    assert diverged and len(run.with_outcome("completed")) == 5
    for trial in diverged:
        at = max(at for at, event in enumerate(run.events) if event.trial == trial)
        later = [event for event in run.events[at + 1 :] if isinstance(event, Opened)]
        assert run.events[at + 1] == later[0]
        assert trial not in {opened.parent for opened in later}


@pytest.mark.parametrize("from_step", [1, 5])
def test_a_population_that_always_diverges_ends(from_step):
    failures = []

    def curve(params, step):
        failures.extend([params] * (step == from_step))
        return math.nan if step == from_step else params["x"]

    with contextlib.suppress(SimulationError):
        Simulation(spec(**pbt()), curve, 2)
    assert len(failures) == 5 * 10


@settings(max_examples=60)
@given(st.integers(2, 12), st.integers(1, 14), st.integers(3, 15), st.integers(0, 99))
def test_every_member_trains_exactly_max_steps(population, workers, max_steps, seed):
    made = spec(**pbt(population=population, max_steps=max_steps, seed=seed))
    run = Simulation(made, workers=workers, step_seconds=lambda p: 0.1 + p["x"], stragglers=1)
    assert len(run.reports) == population * max_steps
    assert len(run.with_outcome("completed")) == population
    assert len(clones(run)) == len(run.of_kind(Stopped))
    reached = {(result.trial, result.step) for result in run.of_kind(Result)}
    assert all((clone.parent, clone.start_step) in reached for clone in clones(run))


def test_the_least_advanced_member_runs_first():
    run = Simulation(spec(**pbt(population=8)), workers=1)
    stops = [event.stop_step for event in run.events if isinstance(event, Opened | Promoted)]
    assert stops == sorted(stops)


def test_a_slow_member_holds_nobody_up():
    made = spec(**pbt(try_first=[{"x": 1}]))
    run = Simulation(made, workers=5, step_seconds=lambda p: 1000 if p["x"] == 1 else 1)
    assert sum(report.step == 12 and report.time < 100 for report in run.reports) == 4


def test_a_poor_member_is_replaced_though_it_is_always_ahead():
    made = spec(**pbt(try_first=[{"x": 1}]))
    run = Simulation(made, workers=5, step_seconds=lambda p: 0.6 if p["x"] == 1 else 1)
    assert 0 in {stopped.trial for stopped in run.of_kind(Stopped)}


def test_a_space_smaller_than_the_population_is_filled_with_clones():
    run = Simulation(spec(**pbt(space={"x": {"type": "int", "low": 0, "high": 1}})))
    assert len(run.opened) - len(clones(run)) == 2
    assert len(run.with_outcome("completed")) == 5


@pytest.mark.parametrize("limits", [{"steps": 30}, {"time": 20}])
def test_a_short_budget_still_gives_a_fully_trained_winner(limits):
    run = Simulation(spec(**pbt(limits=limits)), workers=2)
    assert run.with_outcome("completed") and clones(run)


@pytest.mark.parametrize("workers", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("seconds", [45, 55, 80, 100])
def test_the_leader_finishes_in_time_on_any_number_of_workers(workers, seconds):
    changes = pbt(population=8, options={"interval": 5}, max_steps=30, limits={"time": seconds})
    assert Simulation(spec(**changes), workers=workers).with_outcome("completed")


def test_a_population_that_cannot_finish_evolves_until_the_time_is_up():
    run = Simulation(spec(**pbt(limits={"time": 40}, max_steps=1000)), workers=2)
    assert run.busy_seconds == 80 and len(clones(run)) > 3


@pytest.mark.parametrize(
    ("entry", "value", "down", "up"),
    [
        ({"type": "float", "low": 1e-4, "high": 1, "log": True}, 0.1, 0.08, 0.12),
        ({"type": "float", "low": 0, "high": 0.9}, 0.9, 0.72, 0.9),
        ({"type": "float", "low": 0, "high": 0.9, "step": 0.3}, 0.9, 0.6, 0.9),
        (UNIT, 0.0, 0, 0.02),
        ({"type": "float", "low": -1, "high": 1}, -0.5, -0.6, -0.4),
        ({"type": "int", "low": 0, "high": 4}, 1, 0, 2),
        ({"type": "int", "low": 1, "high": 999, "log": True}, 100, 80, 120),
        ({"type": "int", "low": 1, "high": 11, "step": 3}, 10, 7, 10),
        ({"type": "choice", "values": [16, 32, 64, 128]}, 32, 16, 64),
    ],
)
def test_perturbation(entry, value, down, up):
    parameter = spec(space={"x": entry}).parameters["x"]
    assert [perturb(parameter, value, by) for by in (-0.2, 0.2)] == pytest.approx([down, up])


@pytest.mark.parametrize(("resampling", "perturbed"), [(0, True), (1, False)])
def test_perturbation_and_resampling_are_options(resampling, perturbed):
    space = {"x": {"type": "float", "low": 1e-30, "high": 1e30, "log": True}}
    options = {"perturbation": 0.5, "resampling": resampling}
    run = Simulation(spec(**pbt(options=options, space=space)), lambda p, _: abs(math.log(p["x"])))
    ratios = {round(clone.params["x"] / run.params[clone.parent]["x"], 9) for clone in clones(run)}
    assert ratios and (ratios <= {0.5, 1.5}) == perturbed


@pytest.mark.parametrize("name", ["pbt", "pb2"])
def test_a_clone_changes_only_what_is_named_and_obeys_the_space(name):
    space = {
        "x": UNIT,
        "width": {"type": "int", "low": 1, "high": 1000},
        "kind": {"type": "choice", "values": ["a", "b"]},
        "extra": UNIT | {"step": 0.25, "when": {"kind": "a"}},
    }
    changes = pbt(name, 8, ["x", "kind", "extra"], space=space, forbid="x < 0.2", max_steps=30)
    run = Simulation(spec(**changes))
    for clone in clones(run):
        params, parents = clone.params, run.params[clone.parent]
        assert params != parents and params["width"] == parents["width"]
        assert 0.2 <= params["x"] <= 1 and params.get("extra", 0) in (0, 0.25, 0.5, 0.75, 1)
        assert ("extra" in params) == (params["kind"] == "a")
    assert any(clone.params["kind"] != run.params[clone.parent]["kind"] for clone in clones(run))


def test_pb2_learns_which_values_gain_most():
    def curve(params, inherited):
        total, generator = 0, random.Random(str(params))
        for used in inherited + [params] * 40:
            total += abs(used["x"] - 0.7)
            yield total + generator.gauss(0, 0.01), 1

    def late_error(name, **options):
        errors = []
        for seed in range(4):
            changes = pbt(name, 4, options=options, max_steps=40, seed=seed)
            tried = {
                r.number: r.params["x"] for r in rungway.simulate(document(**changes), curve, 1)
            }
            errors += [abs(x - 0.7) for number, x in tried.items() if number > 12]
        return statistics.mean(errors)

    assert late_error("pb2") < 0.6 * late_error("pbt", resampling=1)
