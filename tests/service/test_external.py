"""Ask and tell, on the real engine and store."""

import random
import time

import pytest
from specs import curve

from rungway.service.engine.external import Telling
from rungway.service.errors import Conflict, Invalid
from rungway.wire import ENDED

RESUMABLE = {"external": True, "resumable": True}


def ask(harness, id, key=None, lease_seconds=600):
    while True:
        asked, is_sampling = harness.engine.external.ask(id, key, lease_seconds)
        if not is_sampling:
            return asked["job"]
        time.sleep(0.002)


def tell(harness, job, step=None, **more):
    id, number = job["trial_id"].split("-")
    if step and "metrics" not in more:
        more["metrics"] = {"loss": curve(job["params"], step), "size": -job["params"]["x"]}
    return harness.engine.external.tell(id, int(number), Telling(job["lease"], step, **more))


SEARCHES = {
    "asha": {"trial": "external"},
    "pausing": {"trial": RESUMABLE},
    "hyperband": {"trial": "external", "scheduler": "hyperband"},
    "pausing hyperband": {"trial": RESUMABLE, "scheduler": "hyperband"},
    "objectives": {
        "trial": "external",
        "metric": None,
        "objectives": {"loss": "min", "size": "min"},
    },
}


@pytest.mark.parametrize("changes", SEARCHES.values(), ids=SEARCHES)
def test_clients_that_repeat_calls_across_restarts_find_the_best(harness, changes):
    id, dice = harness.create(**changes, limits={"trials": 12}), random.Random(0)
    saves, held, told_steps = changes["trial"] == RESUMABLE, {}, 0
    for turn in range(2000):
        if harness.views.experiment(id)["state"] in ENDED:
            break
        if dice.random() < 0.03:
            harness.restart()
        if (client := dice.randrange(3)) not in held:
            if job := ask(harness, id, key=f"{turn}"):
                assert ask(harness, id, key=f"{turn}") == job
                assert job["checkpoint"] == (job["start_step"] or None)
                held[client] = job, job["start_step"]
            continue
        job, step = held.pop(client)
        more = {"checkpoint": step + 1} if saves else {}
        answer, told_steps = tell(harness, job, step + 1, **more), told_steps + 1
        assert tell(harness, job, step + 1, **more) == answer
        if answer["action"] == "continue":
            held[client] = job, step + 1
    ended, trials = harness.views.experiment(id), harness.trials(id)
    assert (ended["state"], len(trials)) == ("finished", 12)
    # Without checkpoints, Hyperband trains a promoted trial again from its start.
    assert (ended["steps"] < told_steps) == (changes is SEARCHES["hyperband"])
    assert told_steps < 12 * 9 or "objectives" in changes
    best = harness.leaders(id)[0]
    assert best["step"] == 9
    assert best["params"]["x"] == min(t["params"]["x"] for t in trials) or "objectives" in changes
    for trial in trials:
        losses = {step: m["loss"] for step, m in harness.metrics(id, trial["number"]).items()}
        assert losses == {s: curve(trial["params"], s) for s in range(1, trial["step"] + 1)}


def test_a_lease_that_runs_out_hands_the_job_on_and_shuts_out_its_holder(harness):
    id = harness.create(trial=RESUMABLE, scheduler="full", limits={"trials": 1})
    first = ask(harness, id, lease_seconds=100)
    tell(harness, first, 1, checkpoint="s3://one")
    tell(harness, first, 2)
    for _ in range(2):
        harness.engine.tick(80)
        assert tell(harness, first)["action"] == "continue" and ask(harness, id) is None
    harness.engine.tick(101)
    second = ask(harness, id)
    assert (second["params"], second["start_step"]) == (first["params"], 1)
    assert second["checkpoint"] == "s3://one"
    with pytest.raises(Conflict, match="lease"):
        tell(harness, first, 3)
    assert tell(harness, second, 9)["state"] == "completed"


def test_a_client_may_tell_only_an_end_or_a_failure(harness):
    id = harness.create(trial="external", limits={"trials": 3})
    assert tell(harness, ask(harness, id), 9, notes={"by": "me"})["state"] == "completed"
    assert tell(harness, ask(harness, id), outcome="stopped", reason="dull")["reason"] == "dull"
    assert tell(harness, ask(harness, id), outcome="failed", reason="fire")["state"] == "failed"
    assert ask(harness, id) is None and harness.views.experiment(id)["state"] == "finished"


@pytest.mark.parametrize(
    ("told", "cause"),
    [
        ({"metrics": {"loss": 1}}, "which `step`"),
        ({"step": 10}, "step"),
        ({"step": 1, "checkpoint": "here"}, "resumable"),
        ({"notes": {"a": 1}}, "`notes` go with"),
    ],
)
def test_a_bad_call_is_refused_and_the_job_goes_on(harness, told, cause):
    job = ask(harness, harness.create(trial="external", scheduler="full"))
    with pytest.raises(Invalid, match=cause):
        tell(harness, job, **told)
    assert tell(harness, job, 1)["action"] == "continue"


def test_a_search_with_workers_cannot_be_asked(harness):
    with pytest.raises(Conflict, match="trial: external"):
        ask(harness, harness.create())
