"""Hyperband, populations, repeats and warm starts, on the real engine and store."""

import math
import re
import statistics
from pathlib import Path

import pytest
from live import eventually
from simulation import Simulation
from specs import spec

from rungway.spec.errors import SpecError

UNIT = {"type": "float", "low": 0, "high": 1}
PBT = {"name": "pbt", "population": 4, "interval": 2, "mutate": "x"}


def population(harness, **changes):
    return harness.create(**{"scheduler": PBT, "limits": {}} | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"sampler": "auto", "limits": {"trials": 26}},
        {"sampler": "auto", "scheduler": "bohb", "limits": {"trials": 20}},
        {"sampler": "cmaes", "repeats": 2, "limits": {"trials": 20}},
        {"scheduler": PBT, "limits": {}},
        {"scheduler": PBT | {"name": "pb2"}, "sampler": "qmc", "limits": {}},
    ],
    ids=["default", "bohb", "repeats", "pbt", "pb2"],
)
def test_the_service_runs_the_simulators_trials_through_restarts(harness, changes):
    id = harness.create(**changes)
    worker = harness.worker(id)
    for _ in range(3):
        for _ in range(5):
            eventually(lambda: worker.job or worker.ask())
            worker.train(wanted=0)
        harness.restart()
    harness.engine.remove_worker(worker.id, "left", blame=False)
    harness.finish(id)
    run = Simulation(spec(**changes))
    assert [(t["params"], t["origin"], t["step"]) for t in harness.trials(id)] == [
        (opened.params, opened.origin, run.steps[opened.trial]) for opened in run.opened
    ]


@pytest.mark.parametrize("scheduler", ["asha", "hyperband"])
def test_every_stopped_trial_says_where_it_stood(harness, scheduler):
    id = harness.create(scheduler=scheduler, max_steps=27, limits={"trials": 27})
    harness.finish(id)
    ranked = sorted(harness.trials(id), key=lambda trial: trial["params"]["x"])
    cut = f"{ranked[8]['params']['x'] + 1:.4g}"
    assert ranked[21]["reason"].startswith(f"22nd of 27 at step 1; the cut was {cut}")
    for trial in ranked:
        said = re.match(rf"\d+\w\w of \d+ at step {trial['step']}; the cut", trial["reason"] or "")
        assert bool(said) == (trial["state"] == "stopped")


def test_extending_hyperband_fills_its_last_bracket(harness):
    id = harness.create(scheduler="hyperband", limits={"trials": 4})
    harness.finish(id)
    harness.engine.amend(id, {"limits": {"trials": 9}})
    harness.finish(id)
    ranked = sorted(harness.trials(id), key=lambda trial: trial["params"]["x"])
    assert ranked[0]["step"] == 9 and all(trial["step"] >= 3 for trial in ranked[:3])


def test_a_population_ends_with_one_checkpoint_a_trial_and_a_lineage(harness):
    id = population(harness, max_steps=20)
    ended = harness.finish(id)
    harness.restart()
    trials = {trial["id"]: trial for trial in harness.trials(id)}
    assert (ended["counts"]["completed"], ended["steps"]) == (4, 80)
    assert len(harness.checkpoints(id)) == len(trials) == 4 + ended["counts"]["stopped"]

    winner = harness.leaders(id)[0]
    line = harness.views.lineage(winner["trial_id"], 1000)["items"]
    assert len(line) > 2 and [each["origin"] for each in line[:2]] == ["random", "clone"]
    assert [None, *(each["trial_id"] for each in line[:-1])] == [
        trials[each["trial_id"]]["parent"] for each in line
    ]
    assert [0, *(each["end_step"] for each in line)] == [*(e["start_step"] for e in line), 20]
    assert all(each["value"] == each["params"]["x"] + 1 / each["end_step"] for each in line)
    first = harness.views.lineage(winner["trial_id"], 2)
    rest = harness.views.lineage(winner["trial_id"], 1000, int(first["next"]))
    assert first["items"] + rest["items"] == line


def test_a_queued_clone_keeps_its_checkpoint_while_its_parent_saves_on(harness):
    id = population(harness, max_steps=20, limits={"checkpoint_bytes": 1})
    holder = harness.worker(id)
    seeds = {holder.ask()["trial"]: holder.job["seed"]}
    while not holder.job["inherited"]:
        holder.train()
        seeds.setdefault(holder.job["trial"], holder.job["seed"])
    job, other = holder.job, harness.worker(id)
    parent = harness.views.trial(harness.trials(id)[job["trial"]]["parent"])
    assert job["seed"] == seeds[parent["number"]]
    while harness.views.trial(parent["id"])["step"] < job["start_step"] + 4:
        other.ask()
        other.call(other.reports(other.step + 1, save=True))
        other.train(wanted=0)
    harness.engine.remove_worker(holder.id, "was killed", blame=True)
    harness.engine.tick(2)
    harness.restart()
    retry = other.ask()
    assert (retry["trial"], retry["checkpoint"]) == (job["trial"], job["checkpoint"])
    folder = harness.views.trial(f"{id}-{job['trial']}")["checkpoint_url"]
    assert Path(folder, "weights").read_text() == str(job["start_step"])


def test_a_population_that_saves_no_state_fails_at_its_first_result(harness):
    id = population(harness)
    worker = harness.worker(id)
    worker.ask()
    worker.train(save=False)
    failed = harness.views.experiment(id)
    assert (failed["state"], failed["trials"]) == ("failed", 1)
    assert "saved no state at step 2" in failed["reason"] and "trial.track" in failed["reason"]


def test_a_member_that_dies_for_good_is_replaced(harness):
    id = population(harness, limits={"retries": 0})
    worker = harness.worker(id)
    while worker.ask()["start_step"] < 4:
        worker.train(wanted=0)
    harness.engine.remove_worker(worker.id, "was killed", blame=True)
    counts = harness.finish(id)["counts"]
    assert (counts["failed"], counts["completed"]) == (1, 4)


def test_a_population_goes_on_when_its_steps_are_extended(harness):
    id = population(harness, limits={"steps": 22})
    assert harness.finish(id)["counts"]["completed"] == 1
    harness.engine.amend(id, {"limits": {"steps": None}})
    ended = harness.finish(id)
    assert (ended["counts"]["completed"], ended["steps"]) == (4, 36)


@pytest.mark.parametrize("changes", [{"limits": {"trials": 40}}, {"scheduler": PBT, "limits": {}}])
def test_a_live_search_takes_a_new_space(harness, changes):
    id = harness.create(**changes, sampler="auto", max_steps=27)
    worker = harness.worker(id)
    for _ in range(9):
        eventually(worker.ask)
        worker.train(wanted=0)
    before = len(harness.trials(id))
    space = {"x": UNIT | {"low": 2, "high": 3}, "y": UNIT}
    harness.engine.amend(id, {"space": space, "forbid": "y > 0.5"})
    harness.engine.remove_worker(worker.id, "left", blame=False)
    assert harness.finish(id)["state"] == "finished"
    later = [trial["params"] for trial in harness.trials(id)[before:]]
    assert later and all(2 <= params["x"] <= 3 and params["y"] <= 0.5 for params in later)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_leaderboard_ranks_the_mean_of_repeats(harness, mode):
    id = harness.create(repeats=3, mode=mode, limits={"trials": 18, "checkpoint_bytes": 1})
    worker = harness.worker(id)
    noise = [0.9, 0, 0.3, 0.1, 0.5, 0.4, 0.2]
    worker.curve = lambda p, step: (
        math.nan if worker.job["trial"] == 4 else p["x"] + 1 / step + noise[worker.job["trial"] % 7]
    )
    while worker.job or worker.ask():
        worker.train()
        steps = [leader["step"] for leader in harness.leaders(id)]
        assert steps == sorted(steps, reverse=True)
    trials, sign = harness.trials(id), 1 if mode == "min" else -1
    assert trials[3]["reason"] == "its repeat, trial 4, diverged"

    def mean(configuration, step):
        numbers = range(3 * configuration, 3 * configuration + 3)
        return statistics.mean(harness.metrics(id, n)[step]["loss"] for n in numbers)

    for how in ({}, {"step": 1}):
        board = harness.leaders(id, **how)
        assert sorted(leader["number"] // 3 for leader in board) == [0, 2, 3, 4, 5]
        assert board == sorted(board, key=lambda leader: (-leader["step"], sign * leader["value"]))
        for leader in board:
            expected = pytest.approx(mean(leader["number"] // 3, leader["step"]))
            assert leader["value"] == expected and leader["metrics"]["loss"] == expected
            assert (
                leader["trial_id"]
                == min(leader["repeats"], key=lambda r: sign * r["value"])["trial_id"]
            )
    assert harness.leaders(id)[0]["checkpoint_step"] == 9
    assert len(harness.leaders(id, by_best=True)) == 5
    assert harness.views.leaderboard(id, 2, 2)["items"] == harness.leaders(id)[2:4]


def test_a_warm_start_outlives_its_source_and_needs_only_ranks(harness):
    earlier = harness.create(limits={"trials": 40}, mode="max", max_steps=3)
    harness.finish(earlier, lambda params, step: -1000 * abs(params["x"] - 0.7))
    space = {"x": UNIT, "new": {"type": "choice", "values": ["a", "b"]}}
    id = harness.create(warm_start=earlier, sampler="auto", space=space, limits={"trials": 7})
    harness.engine.delete(earlier)
    harness.restart()
    harness.finish(id, lambda params, step: abs(params["x"] - 0.7))
    assert statistics.median(abs(t["params"]["x"] - 0.7) for t in harness.trials(id)) < 0.1


def test_a_bad_warm_start_is_refused(harness):
    empty = harness.create()
    for changes, cause in (
        ({"warm_start": "0123456789"}, "there is no experiment"),
        ({"warm_start": empty}, "no results yet"),
        ({"warm_start": empty, "space": {"other": UNIT}}, "none of these parameters"),
    ):
        with pytest.raises(SpecError, match=cause):
            harness.create(**changes)
    assert len(harness.views.experiments(10)["items"]) == 1


def test_a_repeat_keeps_its_checkpoint_while_its_configuration_may_yet_lead(harness):
    limits = {"trials": 6, "checkpoint_bytes": 350}
    id = harness.create(
        scheduler="full", repeats=3, limits=limits, try_first=[{"x": 0.9}, {"x": 0.1}]
    )
    worker = harness.worker(id)
    while worker.job or worker.ask():
        worker.train()
        harness.engine.tick(2)
    assert (harness.leaders(id)[0]["number"], harness.leaders(id)[0]["checkpoint_step"]) == (3, 9)


@pytest.mark.parametrize("seed", [2, 3])
def test_members_keep_their_checkpoints_for_an_extension(harness, seed):
    id = population(harness, max_steps=20, limits={"steps": 50, "checkpoint_bytes": 200}, seed=seed)
    harness.finish(id)
    harness.engine.amend(id, {"limits": {"steps": None}})
    assert harness.finish(id)["warnings"] == []


def test_a_member_that_is_now_forbidden_is_not_cloned(harness):
    space = {"x": UNIT, "width": {"type": "choice", "values": [64, 512]}}
    wishes = [{"x": 0, "width": 512}] + [{"x": x, "width": 64} for x in (0.5, 0.6, 0.7)]
    id = population(harness, space=space, try_first=wishes, scheduler=PBT | {"truncation": 0.5})
    worker = harness.worker(id)
    worker.ask()
    worker.train(wanted=0)
    harness.engine.amend(id, {"forbid": "width > 256"})
    harness.finish(id)
    later = harness.trials(id)[1:]
    assert len(later) > 3 and {trial["params"]["width"] for trial in later} == {64}
