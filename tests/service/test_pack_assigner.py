"""Which jobs the service gives to packs."""

import random

import pytest

from rungway.common.storage import checkpoint_prefix

RECIPE = {"trial": {"recipe": {"model": "mlp", "data": "digits"}}, "metric": "val_loss"}
RECIPE |= {"space": {"lr": {"type": "float", "low": 0.01, "high": 1}}}


class FakePack:
    def __init__(self, harness, experiment, size=100):
        self.engine, self.size, self.sequence, self.jobs = harness.engine, size, 0, {}
        self.id, _, self.spec = harness.engine.register_worker(experiment)

    def call(self, finished=(), returned=()):
        updates = []
        for trial, job in list(self.jobs.items()):
            update = {"trial": trial, "attempt": job["attempt"], "reports": [], "output": ""}
            if trial in finished:
                step = job["stop_step"]
                saved = {"name": f"{checkpoint_prefix(trial, job['attempt'])}step{step}", "size": 1}
                metrics = {"val_loss": job["params"]["lr"]}
                update["reports"] = [{"step": step, "metrics": metrics, "checkpoint": saved}]
                outcome = "completed" if step == self.spec["max_steps"] else "reached"
                update["ending"] = {"outcome": outcome, "seconds": 0}
            elif trial in returned:
                update["ending"] = {"outcome": "interrupted"}
            if "ending" in update:
                del self.jobs[trial]
            updates.append(update)
        self.sequence += 1
        request = {"sequence": self.sequence, "updates": updates, "is_pack": True}
        answer = self.engine.sync(self.id, request | {"wanted": self.size - len(self.jobs)})
        self.jobs |= {job["trial"]: job for job in answer["jobs"]}
        return self.call() if answer.get("has_more") else answer


@pytest.mark.parametrize(
    ("changes", "held"),
    [
        ({}, [20, 20]),
        ({"pack": 7}, [7, 7]),
        ({"pack": False}, [1, 1]),
        ({"sampler": "auto"}, [5, 5]),
        ({"sampler": "auto", "pack": 9}, [9, 9]),
        ({"sampler": "auto", "limits": {"trials": 3}}, [1, 1]),
        ({"limits": {"trials": 40, "concurrent": 5}}, [3, 2]),
        ({"limits": {"trials": 40, "trial_time": 60}}, [1, 1]),
    ],
    ids=str,
)
def test_workers_share_the_trials_within_the_limits(harness, changes, held):
    id = harness.create(**RECIPE | {"limits": {"trials": 40}} | changes)
    packs = [FakePack(harness, id) for _ in range(2)]
    for pack in packs * 2:
        pack.call()
    assert [len(pack.jobs) for pack in packs] == held


def test_a_pack_makes_way_for_a_worker_that_comes_late(harness):
    id = harness.create(**RECIPE, limits={"trials": 10})
    first = FakePack(harness, id)
    first.call()
    assert len(first.jobs) == 10 and not first.call()["orders"]
    late = FakePack(harness, id)
    late.call()
    orders = first.call()["orders"]
    assert [order["action"] for order in orders] == ["yield"] * 5
    first.call(returned=[order["trial"] for order in orders]), late.call()
    assert len(first.jobs) == len(late.jobs) == 5 and not first.call()["orders"]


def test_crashes_narrow_down_to_the_culprit_and_blame_no_other(harness):
    id, sizes = harness.create(**RECIPE, limits={"trials": 16}, scheduler="full"), []
    pack = FakePack(harness, id)
    while harness.views.experiment(id)["state"] == "running":
        pack.call(finished=set(pack.jobs))
        if 11 in pack.jobs:
            sizes.append(len(pack.jobs))
            harness.engine.remove_worker(pack.id, "crashed", blame=True)
            pack = FakePack(harness, id)
    assert sizes == [16, 8, 4, 2, 1, 1, 1]
    states = {trial["number"]: trial["state"] for trial in harness.trials(id)}
    assert states == dict.fromkeys(range(16), "completed") | {11: "failed"}


@pytest.mark.parametrize(
    "changes",
    [
        {"scheduler": "asha"},
        {"scheduler": {"name": "asha", "pause": False}, "limits": {"trials": 30, "concurrent": 7}},
        {"scheduler": "hyperband", "limits": {"steps": 100}},
        {"scheduler": "bohb", "repeats": 2},
        {
            "scheduler": {"name": "pbt", "population": 8, "interval": 3, "mutate": "lr"},
            "limits": {},
        },
    ],
    ids=str,
)
def test_any_search_ends_within_its_limits_whatever_its_packs_do(harness, changes):
    dice = random.Random(0)
    id = harness.create(**RECIPE | {"limits": {"trials": 30}} | changes)
    packs = [FakePack(harness, id, size) for size in (2, 5, 9)]
    while (experiment := harness.views.experiment(id))["state"] == "running":
        limits, pack = experiment["spec"]["limits"], dice.choice(packs)
        assert experiment["counts"]["running"] <= limits.get("concurrent", 16)
        if dice.random() < 0.03:
            harness.restart()
            for each in packs:
                each.engine = harness.engine
        pack.call(*({t for t in pack.jobs if dice.random() < odds} for odds in (0.6, 0.1)))
    assert experiment["state"] == "finished" and experiment["counts"]["completed"]
    assert experiment["trials"] <= limits.get("trials", 100)
    assert experiment["steps"] <= limits.get("steps", 1000)


def test_a_stall_is_pointed_out(harness):
    id = harness.create()
    worker = harness.worker(id)
    worker.ask()
    assert harness.views.experiment(id)["data_wait"] is None
    for _ in range(10):
        harness.engine.tick(2)
        worker.call()
    request = worker.last_request()
    request["updates"][0]["ending"] |= {"seconds": 20, "data_seconds": 12}
    worker.send(request)
    experiment = harness.views.experiment(id)
    assert experiment["data_wait"] == harness.views.trial(f"{id}-0")["data_wait"] == 0.6
    assert "wait for data 60% of their time" in experiment["warnings"][0]
