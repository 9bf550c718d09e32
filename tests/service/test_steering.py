"""Acting on a search: training longer, new code, and retrying, stopping and adding trials."""

import hashlib

import pytest

from rungway.common.storage import code_key
from rungway.search.seeds import derive_seed
from rungway.service.errors import Conflict, NotFound
from rungway.service.store.leaderboard import Question
from rungway.spec.errors import SpecError

PBT = {"name": "pbt", "population": 4, "interval": 2, "mutate": "x"}
METHODS = {
    "asha": {},
    "stopping": {"scheduler": {"pause": False}},
    "hyperband": {"scheduler": "hyperband"},
    "full": {"scheduler": "full", "sampler": "auto"},
    "repeats": {"repeats": 2, "limits": {"trials": 12}},
    "finals": {"finals": 3, "limits": {"trials": 12}},
    "pbt": {"scheduler": PBT, "limits": {}},
    "pb2": {"scheduler": PBT | {"name": "pb2"}, "limits": {}},
}
each_method = pytest.mark.parametrize("changes", METHODS.values(), ids=METHODS)


def steer(harness, id, action, *arguments):
    return harness.engine.steer(id, lambda steering: getattr(steering, action)(*arguments))


def states(harness, id):
    return [trial["state"] for trial in harness.trials(id)]


def new_code(harness, id, content=b"mended"):
    digest = hashlib.sha256(content).hexdigest()
    harness.storage.write(code_key(digest), content)
    harness.engine.amend(id, {"code": digest}, commit="abc1234")


def fail(worker, **ending):
    worker.call(ending={"outcome": "failed", "error": "KeyError"} | ending, wanted=1)


def busy(harness, id):
    worker = harness.worker(id)
    while not worker.ask():
        pass
    return worker


@each_method
def test_the_best_trials_go_on_from_their_checkpoints(harness, changes):
    id = harness.create(**changes)
    harness.finish(id)
    before = harness.leaders(id)[0]
    for length in (20, 30):
        harness.engine.amend(id, {"max_steps": length})
        harness.restart()
        ended = harness.finish(id)
        assert (ended["state"], ended["reason"]) == ("finished", None)
        assert harness.leaders(id)[0]["step"] == length
    assert harness.leaders(id)[0]["params"]["x"] <= before["params"]["x"]
    records = harness.views.records(id, 1000)["items"]
    trained = sum(a["end_step"] - a["start_step"] for each in records for a in each["attempts"])
    assert trained == ended["steps"]
    if "population" not in ended["spec"]["scheduler"]:
        assert ended["counts"]["completed"] <= ended["spec"].get("repeats", 1) * 2
    assert "can rise again" in ended["warnings"][0]
    harness.engine.amend(id, {"max_steps": 30})
    assert harness.views.experiment(id)["spec"]["extended_from"] == [9, 20]


@pytest.mark.parametrize("changes", [METHODS["full"], METHODS["pbt"]], ids=["full", "pbt"])
def test_a_job_that_knows_the_old_length_ends_at_a_rung(harness, changes):
    id = harness.create(**changes)
    worker = busy(harness, id)
    while worker.job["stop_step"] < 9:
        worker.train()
    number = worker.job["trial"]
    harness.engine.amend(id, {"max_steps": 12})
    harness.engine.workers.require(worker.id).retiring = False  # As after a restart.
    assert worker.train()["retire"]
    assert states(harness, id)[number] == "paused"
    harness.finish(id)
    assert harness.leaders(id)[0]["step"] == 12


def test_code_that_keeps_its_old_length_gets_a_warning(harness):
    id = harness.create(scheduler="full", limits={"trials": 1})
    harness.finish(id)
    harness.engine.amend(id, {"max_steps": 12})
    busy(harness, id).call(ending={"outcome": "completed"})
    assert "ended at step 9, which was max_steps" in harness.views.experiment(id)["warnings"][-1]


def test_a_length_that_cannot_be_trained_is_refused(harness):
    id = harness.create(limits={"steps": 30})
    harness.finish(id)
    for length, words in ((5, "can only be raised"), (27, "limits.steps: must be")):
        with pytest.raises(SpecError, match=words):
            harness.engine.amend(id, {"max_steps": length})
    harness.engine.amend(id, {"max_steps": 27, "limits": {"steps": 70}})
    assert harness.finish(id)["steps"] <= 70 and harness.leaders(id)[0]["step"] == 27


@each_method
def test_failed_trials_run_again_under_their_own_numbers(harness, changes):
    id = harness.create(**changes)
    worker, failed = busy(harness, id), []
    for turn in range(6):
        while not (worker.job or worker.ask()):
            pass
        if turn in (1, 5):
            failed.append(worker.job["trial"])
            fail(worker)
        else:
            worker.train()
    harness.engine.remove_worker(worker.id, "left", blame=False)
    harness.finish(id)
    params = [harness.trials(id)[number]["params"] for number in failed]
    assert steer(harness, id, "retry", None) == sorted(failed)
    assert steer(harness, id, "retry", failed) == []
    harness.restart()
    ended = harness.finish(id)
    assert (ended["state"], ended["counts"]["failed"]) == ("finished", 0)
    for number, own in zip(failed, params, strict=True):
        trial = harness.views.trial(f"{id}-{number}")
        assert (trial["params"], trial["error"]) == (own, None) and trial["step"] > 0
    with pytest.raises(Conflict, match="has not failed"):
        steer(harness, id, "retry", [min({0, 1, 2} - set(failed))])
    with pytest.raises(NotFound):
        steer(harness, id, "retry", [999])


def test_a_search_that_failed_goes_on_with_new_code(harness):
    id = harness.create(limits={"trials": 14})
    worker = busy(harness, id)
    while worker.job:
        fail(worker)
    assert harness.views.experiment(id)["state"] == "failed"
    new_code(harness, id)
    new_code(harness, id)
    assert harness.finish(id)["counts"]["failed"] == 10
    steer(harness, id, "retry", None)
    ended = harness.finish(id)
    assert [(v["version"], v["commit"]) for v in ended["versions"]] == [(1, None), (2, "abc1234")]
    assert harness.leaders(id)[0]["params"]["x"] == min(
        t["params"]["x"] for t in harness.trials(id)
    )
    assert [each["version"] for each in harness.views.trial(f"{id}-0")["attempts"]][:2] == [1, 2]
    assert "warning" not in harness.views.answer(id, Question(), 10)


def interrupted_at_five(harness):
    """Return a search whose only trial has saved step 3 and reported step 5, and has new code."""
    id = harness.create(scheduler="full", limits={"trials": 1})
    worker = busy(harness, id)
    worker.call(worker.reports(3, save=True) + worker.reports(5))
    new_code(harness, id)
    assert [order["action"] for order in worker.call()["orders"]] == ["yield"]
    assert worker.call(ending={"outcome": "interrupted"}, wanted=1)["retire"]
    return id


def losses(harness, id):
    return [metrics["loss"] for metrics in harness.metrics(id, 0).values()]


def test_new_code_replaces_the_steps_that_it_trains_again_and_the_mix_is_shown(harness):
    id = interrupted_at_five(harness)
    harness.finish(id, lambda params, step: 7)
    assert [loss == 7 for loss in losses(harness, id)] == [False] * 3 + [True] * 6
    page = harness.views.answer(id, Question(), 10)
    assert page["items"][0]["versions"] == [1, 2] and "mixes results" in page["warning"]


def test_a_checkpoint_that_new_code_cannot_load_starts_again(harness):
    id = interrupted_at_five(harness)
    worker = busy(harness, id)
    fail(worker)
    assert (worker.job["start_step"], worker.job["checkpoint"]) == (0, None)
    worker.curve = lambda params, step: 7
    worker.train()
    assert losses(harness, id) == [7] * 9
    assert "starts again from step 1: KeyError" in harness.views.experiment(id)["warnings"][0]
    assert harness.views.answer(id, Question(), 10)["items"][0]["versions"] == [2]
    harness.restart()
    assert len(harness.checkpoints(id)) == 1


@pytest.mark.parametrize("failures", [[{}, {}], [{"has_begun": True}]])
def test_new_code_that_is_broken_costs_no_checkpoint(harness, failures):
    id = interrupted_at_five(harness)
    worker = busy(harness, id)
    for ending in failures:
        fail(worker, **ending)
    assert states(harness, id) == ["failed"] and len(losses(harness, id)) == 5
    new_code(harness, id, b"mended again")
    steer(harness, id, "retry", None)
    assert busy(harness, id).job["start_step"] == 3


@each_method
def test_a_trial_stops_whether_it_runs_or_waits(harness, changes):
    id = harness.create(**changes)
    worker = busy(harness, id)
    for _ in range(3):
        worker.train()
        while not (worker.job or worker.ask()):
            pass
    now = states(harness, id)
    stopped = [now.index(state) for state in ("running", "paused") if state in now]
    for number in stopped * 2:
        steer(harness, id, "stop", number, "ada stopped it")
    steps = [harness.trials(id)[number]["step"] for number in stopped]
    harness.restart()
    assert harness.finish(id)["state"] == "finished"
    harness.engine.amend(id, {"max_steps": 12})
    harness.finish(id)
    for number, step in zip(stopped, steps, strict=True):
        trial = harness.trials(id)[number]
        assert (trial["state"], trial["reason"], trial["step"]) == (
            "stopped",
            "ada stopped it",
            step,
        )
    with pytest.raises(Conflict, match="already ended"):
        steer(harness, id, "stop", harness.leaders(id)[0]["number"], "")


@each_method
def test_a_trial_made_by_hand_competes_in_an_ended_search(harness, changes):
    id = harness.create(**changes)
    before = harness.finish(id)
    number = steer(harness, id, "add", {"x": 0}, None)
    assert number == steer(harness, id, "add", {"x": 0.0}, None) == before["trials"]
    harness.restart()
    ended = harness.finish(id)
    trial = harness.trials(id)[number]
    assert (trial["origin"], trial["params"], trial["step"]) == ("manual", {"x": 0}, 9)
    assert harness.leaders(id)[0]["params"] == {"x": 0}
    assert ended["trials"] == before["trials"] + ended["spec"].get("repeats", 1)
    assert ended["spec"]["limits"].get("trials", ended["trials"]) == ended["trials"]


def test_a_trial_made_by_hand_informs_the_sampler(harness):
    def needle(params, step):
        return -float(abs(params["x"] - 0.9137) < 1e-3) * (1 - abs(params["x"] - 0.9137))

    id = harness.create(sampler="gp", max_steps=1, limits={"trials": 8})
    harness.finish(id, needle)
    steer(harness, id, "add", {"x": 0.9137}, None)
    harness.finish(id, needle)
    harness.engine.amend(id, {"limits": {"trials": 11}})
    harness.finish(id, needle)
    assert all(abs(trial["params"]["x"] - 0.9137) < 0.1 for trial in harness.trials(id)[9:])


@pytest.mark.parametrize("name", ["asha", "hyperband", "pbt"])
def test_a_clone_keeps_the_checkpoint_that_its_parent_leaves_behind(harness, name):
    space = {name: {"type": "float", "low": 0, "high": 1} for name in "xy"}
    id = harness.create(**METHODS[name], space=space)
    worker = busy(harness, id)
    worker.call(worker.reports(1, save=True))
    harness.engine.command(id, "pause")
    parent = harness.views.trial(f"{id}-0")
    clone = harness.views.trial(f"{id}-{steer(harness, id, 'add', {'x': 0}, 0)}")
    assert clone["params"] == parent["params"] | {"x": 0}
    assert clone["seed"] == parent["seed"] == derive_seed(0, "trial", 0) == worker.job["seed"]
    worker.call(ending={"outcome": "interrupted"})
    harness.engine.command(id, "resume")
    steer(harness, id, "stop", 0, "")
    harness.restart()
    job = busy(harness, id).job
    assert (job["trial"], job["start_step"], job["inherited"]) == (1, 1, True)
    assert job["checkpoint"] in harness.checkpoints(id)


def test_what_cannot_be_added_is_refused_and_changes_nothing(harness):
    id = harness.create()
    before, winner = harness.finish(id), harness.leaders(id)[0]["number"]
    for params, parent, kind, words in [
        ({"x": 2}, None, SpecError, "params: x is never 2"),
        ({"y": 0}, None, SpecError, "params.y: is not a parameter"),
        ({"x": 0}, winner, Conflict, "raise max_steps first"),
        ({"x": 0}, 99, NotFound, "no trial 99"),
    ]:
        with pytest.raises(kind, match=words):
            steer(harness, id, "add", params, parent)
    assert harness.views.experiment(id) == before


def test_a_limit_below_what_was_used_gets_a_warning_until_it_is_raised(harness):
    id = harness.create()
    harness.finish(id)
    harness.engine.amend(id, {"limits": {"trials": 4}})
    assert "limits.trials is 4, of 9" in harness.views.experiment(id)["warnings"][0]
    harness.engine.amend(id, {"limits": {"trials": 12}})
    assert harness.views.experiment(id)["warnings"] == []
