import math

import pytest
from harness import LEASE

from rungway.service.errors import Conflict, Invalid, Unauthorized


def test_a_search_ends_with_nothing_unfinished_and_one_checkpoint_a_trial(harness):
    id = harness.create(max_steps=10, limits={"trials": 7})
    ended = harness.finish(id)
    harness.restart()
    assert (ended["state"], ended["reason"]) == ("finished", None)
    assert ended["counts"]["completed"] + ended["counts"]["stopped"] == 7
    winner = harness.leaders(id)[0]
    assert winner["params"]["x"] == min(trial["params"]["x"] for trial in harness.trials(id))
    assert winner["step"] == winner["checkpoint_step"] == 10
    assert len(harness.checkpoints(id)) == 7


def test_a_repeated_call_repeats_its_answer_across_a_restart(harness):
    id = harness.create()
    worker = harness.worker(id)
    worker.ask()
    request = worker.last_request()
    answer = worker.send(request)
    harness.restart()
    assert harness.engine.sync(worker.id, request) == answer
    assert len(harness.trials(id)) == 2
    worker.train()
    with pytest.raises(Conflict, match="overtaken"):
        harness.engine.sync(worker.id, request)


def test_checkpoint_at_step_4_and_crash_at_step_6(harness):
    id = harness.create(scheduler="full", limits={"trials": 1})
    first = harness.worker(id, lambda params, step: 1.0)
    first.ask()
    first.call(first.reports(4, save=True) + first.reports(6))
    first.reports(7, save=True)  # Written, and never reported.
    harness.engine.tick(1)
    harness.engine.remove_worker(first.id, "crashed", blame=True)
    second = harness.worker(id, lambda params, step: 2.0)
    assert second.ask()["start_step"] == 4
    second.train()
    harness.restart()
    assert [m["loss"] for m in harness.metrics(id, 0).values()] == [1] * 6 + [2] * 3
    attempts = harness.views.trial(f"{id}-0")["attempts"]
    spans = [(a["start_step"], a["end_step"], a["outcome"]) for a in attempts]
    assert spans == [(0, 6, "lost"), (4, 9, "completed")]
    assert all(attempt["seconds"] > 0 for attempt in attempts)
    assert harness.checkpoints(id) == {"trial0-attempt2-step9"}


def test_a_worker_past_its_lease_writes_nothing(harness):
    id = harness.create(scheduler="full", limits={"trials": 1})
    frozen = harness.worker(id, lambda params, step: -1.0)
    frozen.ask()
    harness.engine.tick(LEASE - 1)
    frozen.call()
    harness.engine.tick(LEASE - 1)
    assert harness.trials(id)[0]["state"] == "running"
    harness.engine.tick(2)
    assert harness.worker(id).ask()["attempt"] == 2
    assert not harness.engine.workers.authenticate(frozen.id, frozen.token)
    with pytest.raises(Unauthorized):
        frozen.train()
    assert harness.metrics(id, 0) == {}


def test_a_worker_cannot_write_to_another_workers_trial(harness):
    id = harness.create()
    owner, other = harness.worker(id), harness.worker(id)
    other.job = owner.ask()
    answer = other.call(other.reports(1))
    assert answer["orders"] == [{"trial": 0, "attempt": 1, "action": "drop"}]
    assert harness.metrics(id, 0) == {}


@pytest.mark.parametrize(
    "report",
    [
        {"step": 10, "metrics": {}},
        {"step": 1, "metrics": {f"m{n}": 0 for n in range(101)}},
        {"step": 1, "metrics": {"m" * 129: 0}},
        {"step": 1, "metrics": {}, "checkpoint": {"name": "../../code", "size": 1}},
    ],
)
def test_a_bad_call_is_refused_whole(harness, report):
    id = harness.create()
    worker = harness.worker(id)
    worker.ask()
    with pytest.raises(Invalid):
        worker.call([*worker.reports(1), report])
    assert harness.metrics(id, 0) == {}


def test_retries_count_only_a_trials_own_losses_without_progress(harness):
    id = harness.create(scheduler="full", limits={"trials": 1, "retries": 1})

    def lose(blame, save=False):
        worker = harness.worker(id)
        worker.ask()
        worker.call(worker.reports(worker.step + 1, save))
        harness.engine.remove_worker(worker.id, "was ended by signal 11\nlast words", blame)
        return harness.views.trial(f"{id}-0")

    assert [lose(False)["state"] for _ in range(3)] == ["pending"] * 3
    assert [lose(True, save=True)["state"] for _ in range(3)] == ["pending"] * 3
    trial = lose(True)
    assert trial["reason"] == "lost its worker 2 times; the last was ended by signal 11"
    assert "last words" in trial["error"]
    assert harness.views.experiment(id)["state"] == "failed"


def test_a_missing_metric_fails_the_trial_and_names_the_others(harness):
    id = harness.create()
    worker = harness.worker(id)
    worker.ask()
    worker.call([{"step": 1, "metrics": {"los": 1, "acc": 2}}], {"outcome": "reached"})
    assert "never reported loss; by step 1 it reported los, acc" in harness.trials(id)[0]["reason"]


def test_more_for_the_latest_step_merges(harness):
    id = harness.create(scheduler="full")
    worker = harness.worker(id)
    worker.ask()
    for metrics in ({"loss": 1, "a": 1}, {"loss": 3}, {"b": 2}):
        worker.call([{"step": 1, "metrics": metrics}])
    assert harness.metrics(id, 0) == {1: {"loss": 3, "a": 1, "b": 2}}
    assert harness.leaders(id, by_best=True)[0]["value"] == 3


@pytest.mark.parametrize(("limit", "failed"), [(3, 3), (None, 10)])
def test_a_search_that_only_fails_is_ended(harness, limit, failed):
    id = harness.create(limits={"trials": 50, "failures": limit})
    worker = harness.worker(id)
    worker.ask()
    while worker.job:
        worker.call(ending={"outcome": "failed", "error": "Traceback\nKeyError: 'lr'"}, wanted=1)
    ended = harness.views.experiment(id)
    assert (ended["state"], ended["trials"]) == ("failed", failed)
    assert "KeyError: 'lr'" in ended["reason"]


def test_an_experiment_with_no_valid_result_fails(harness):
    ended = harness.finish(harness.create(), lambda params, step: math.inf)
    assert (ended["state"], ended["counts"]["diverged"]) == ("failed", 9)
    assert "loss was Infinity at step 1" in ended["reason"]


def test_concurrency_is_limited(harness):
    id = harness.create(limits={"trials": 9, "concurrent": 2})
    assert [bool(harness.worker(id).ask()) for _ in range(3)] == [True, True, False]
    assert harness.engine.workloads()[0].demand == 2


def test_a_pause_saves_and_stops_the_clock(harness):
    id = harness.create(scheduler="full", limits={"trials": 1, "time": 20})
    worker = harness.worker(id)
    worker.ask()
    harness.engine.tick(5)
    harness.engine.command(id, "pause")
    assert worker.call()["orders"][0]["action"] == "pause"
    answer = worker.call(worker.reports(2, save=True), {"outcome": "interrupted"}, wanted=1)
    assert answer == {"jobs": [], "orders": [], "retire": True}
    harness.engine.tick(25)
    harness.engine.command(id, "resume")
    assert harness.views.experiment(id)["seconds"] == 5
    assert harness.worker(id).ask()["start_step"] == 2


def test_the_time_limit_is_hard_says_why_and_can_be_extended(harness):
    id = harness.create(scheduler="full", limits={"time": 20, "trials": 1})
    worker = harness.worker(id)
    worker.ask()
    harness.engine.tick(19.5)
    assert worker.call(worker.reports(4, save=True))["orders"][0]["action"] == "pause"
    harness.engine.tick(0.5)
    ended = harness.views.experiment(id)
    assert (ended["state"], ended["counts"]["stopped"]) == ("finished", 1)
    assert "within limits.time: the leader is at step 4" in ended["reason"]
    assert worker.id not in harness.engine.worker_ids()
    harness.engine.amend(id, {"limits": {"time": "1m"}})
    assert harness.worker(id).ask()["start_step"] == 4


def test_trial_time_ends_the_trial_and_its_worker(harness):
    id = harness.create(limits={"trials": 2, "trial_time": 5})
    worker = harness.worker(id)
    worker.ask()
    harness.engine.tick(6)
    assert "limits.trial_time" in harness.trials(id)[0]["reason"]
    assert not harness.engine.worker_ids()
    assert harness.finish(id)["state"] == "finished"


def test_extending_promotes_stopped_trials_from_their_checkpoints(harness):
    id = harness.create(limits={"trials": 4})
    harness.finish(id)
    stopped = {t["id"]: t["step"] for t in harness.trials(id) if t["state"] == "stopped"}
    space = {"x": {"type": "float", "low": 5, "high": 6}}
    harness.engine.amend(id, {"limits": {"trials": 27}, "space": space})
    ended = harness.finish(id)
    assert (ended["trials"], ended["warnings"]) == (27, [])
    assert all(trial["params"]["x"] >= 5 for trial in harness.trials(id)[4:])
    for trial, step in stopped.items():
        assert step in [attempt["start_step"] for attempt in harness.views.trial(trial)["attempts"]]


def test_cancelling_is_final_and_keeps_results(harness):
    id = harness.create()
    worker = harness.worker(id)
    worker.ask()
    worker.train()
    harness.engine.command(id, "cancel")
    assert [trial["state"] for trial in harness.trials(id)] == ["stopped", "stopped"]
    assert len(harness.leaders(id)) == 1
    assert not harness.engine.worker_ids()
    with pytest.raises(Conflict, match="is cancelled"):
        harness.engine.command(id, "resume")


def test_a_trial_that_may_not_pause_stays_on_its_retiring_worker(harness):
    id = harness.create(scheduler={"pause": False})
    worker = harness.worker(id)
    worker.ask()
    harness.engine.retire(harness.engine.workloads()[0].workers[0])
    answer = worker.train(save=False, wanted=0)
    assert (worker.job["trial"], worker.job["stop_step"], answer["retire"]) == (0, 3, False)


def test_checkpoint_bytes_drops_the_worst_and_never_the_leader(harness):
    id = harness.create(limits={"trials": 9, "checkpoint_bytes": 250})
    harness.finish(id)
    harness.restart()
    assert [bool(item["checkpoint_step"]) for item in harness.leaders(id)] == [True] * 2 + [
        False
    ] * 7
    harness.engine.amend(id, {"limits": {"checkpoint_bytes": 1}})
    harness.restart()
    assert len(harness.checkpoints(id)) == 1
    assert harness.leaders(id)[0]["checkpoint_step"] == 9


def test_keep_best_holds_on_to_the_best_steps_checkpoint(harness):
    id = harness.create(scheduler="full", keep_best=True, limits={"trials": 1})
    worker = harness.worker(id, lambda params, step: abs(step - 2))
    worker.ask()
    worker.call(worker.reports(1, save=True) + worker.reports(2, save=True))
    worker.train()
    harness.restart()
    assert harness.checkpoints(id) == {"trial0-attempt1-step2", "trial0-attempt1-step9"}
    assert harness.leaders(id, by_best=True)[0]["checkpoint_step"] == 2


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_restarts_and_lost_workers_change_no_trial(harness, sampler):
    changes = {"sampler": sampler, "limits": {"trials": 18}}
    calm, shaken = harness.create(**changes), harness.create(**changes)
    harness.finish(calm)
    jobs = 0
    worker = harness.worker(shaken)
    while harness.views.experiment(shaken)["state"] == "running":
        if worker.job or worker.ask():
            worker.train()
            jobs += 1
            if jobs % 3 == 0:
                harness.restart()
                harness.engine.remove_worker(worker.id, "died", blame=False)
                worker = harness.worker(shaken)

    def summary(id):
        return [(t["params"], t["state"], t["step"], t["value"]) for t in harness.trials(id)]

    assert summary(shaken) == summary(calm)


@pytest.mark.parametrize(
    ("workers", "changes", "jobs"),
    [
        (2, {}, 4),
        (1, {}, 1),
        (2, {"scheduler": {"pause": False}}, 1),
        (2, {"limits": {"trials": 9, "concurrent": 8}}, 1),
        (2, {"limits": {"trials": 9, "trial_time": 8}}, 1),
    ],
)
def test_when_a_worker_gets_a_batch(harness, workers, changes, jobs):
    id = harness.create(**changes)
    worker, *_ = [harness.worker(id) for _ in range(workers)]
    assert len(worker.call(wanted=4)["jobs"]) == jobs


def test_a_job_that_its_worker_never_heard_of_is_handed_out_again(harness):
    id = harness.create()
    worker = harness.worker(id)
    harness.engine.sync(worker.id, worker.request(wanted=1))
    assert (worker.ask()["trial"], worker.job["attempt"]) == (0, 2)


@pytest.mark.parametrize("cause", ["cancel", "time", "failures"])
def test_an_experiment_ends_while_a_worker_holds_a_batch(harness, cause):
    id = harness.create(limits={"trials": 9, "time": 20, "failures": 1})
    batched, other = harness.worker(id), harness.worker(id)
    assert len(batched.call(wanted=4)["jobs"]) == 4
    other.ask()
    if cause == "cancel":
        harness.engine.command(id, "cancel")
    elif cause == "time":
        harness.engine.tick(20)
    else:
        other.call(ending={"outcome": "failed", "error": "KeyError"})
    assert harness.views.experiment(id)["state"] == ("cancelled" if cause == "cancel" else "failed")
    assert [trial["state"] for trial in harness.trials(id)[:4]] == ["stopped"] * 4
    assert batched.id not in harness.engine.worker_ids()


def test_a_paused_trial_whose_checkpoint_was_dropped_trains_again_and_says_so(harness):
    id = harness.create(limits={"trials": 9, "checkpoint_bytes": 100})
    worker = harness.worker(id, lambda params, step: -step * params["x"])
    while harness.views.experiment(id)["state"] == "running":
        if worker.job or worker.ask():
            worker.train(wanted=0)
            harness.engine.tick(1)
            held = [leader for leader in harness.leaders(id) if leader["checkpoint_step"]]
            assert len(held) <= 2 and held[0]["rank"] == 1  # the leaders, by last and by best
    (warning,) = harness.views.experiment(id)["warnings"]
    assert "limits.checkpoint_bytes dropped" in warning
    retrained = [
        t for t in harness.trials(id) if "again from step 1" in harness.views.output(t["id"])
    ]
    assert retrained
    for trial in retrained:
        assert 0 in [a["start_step"] for a in harness.views.trial(trial["id"])["attempts"][1:]]
        assert list(harness.metrics(id, trial["number"])) == list(range(1, trial["step"] + 1))


def test_the_time_that_a_worker_waits_for_a_disk_counts_against_no_limit(harness):
    id = harness.create(limits={"time": 20, "trial_time": 20})
    worker = harness.worker(id)
    worker.ask()
    for _ in range(50):
        harness.engine.workers.require(worker.id).renew_lease(blocked_reason="the disk is full")
        harness.engine.tick(1)
    assert harness.engine.blocked_reason(id) == "waiting, as the disk is full"
    harness.engine.tick(5)
    assert harness.engine.blocked_reason(id) is None and worker.train()["jobs"]


def test_workers_that_die_together_while_loading_do_not_fail_the_experiment(harness):
    id = harness.create()
    for state in ("running", "running", "failed"):
        for worker in [harness.worker(id) for _ in range(4)]:
            harness.engine.remove_worker(worker.id, "died", blame=True)
        assert harness.views.experiment(id)["state"] == state


def test_a_workers_warning_is_shown_once_and_outlasts_a_restart(harness):
    id = harness.create()
    worker = harness.worker(id)
    worker.ask()
    for _ in range(2):
        worker.call(worker.reports(1), {"outcome": "reached", "warning": "mind\0"}, wanted=1)
    harness.restart()
    (warning,) = harness.views.experiment(id)["warnings"]
    assert warning.startswith("mind") and "\0" not in warning
