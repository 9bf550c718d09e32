"""A range of ranks, with the real engine and the allocator's choice of world_sizes."""

import pytest

from rungway.service.cluster.resources import Size
from rungway.service.cluster.sharing import ResourceRequest
from rungway.service.cluster.world_sizes import WorldSizes

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

RANGE = {"resources": {"ranks": {"min": 1, "max": 6}}, "scheduler": "full", "max_steps": 100}


def world_sizes(harness, chooser, cpus=8):
    harness.engine.tick(0)
    workloads = harness.engine.workloads()
    needs = [ResourceRequest(Size(1, 0), workload.demand) for workload in workloads]
    return chooser.choose(workloads, needs, (("node", Size(cpus, 0)),))


def begin(harness, id, ranks=None):
    worker = harness.worker(id, ranks=ranks)
    while not worker.ask():
        pass
    return worker


def pace(harness, workers, seconds, steps):
    for _ in range(steps):
        harness.engine.tick(seconds)
        for worker in workers:
            worker.call(worker.reports(worker.step + 1, save=True))
        harness.engine.tick(0)


def regrouped(harness, worker, ranks):
    worker.call(ending={"outcome": "interrupted"})
    harness.engine.remove_worker(worker.id, "has left", blame=False)
    return begin(harness, worker.experiment, ranks)


def test_the_last_trials_get_what_is_idle_and_give_it_back(harness):
    id, chooser = harness.create(**RANGE, limits={"trials": 5}), WorldSizes(30)
    workers = [begin(harness, id) for _ in range(5)]
    pace(harness, workers, 1, 2)
    found = []
    for worker in workers[:4]:
        found += world_sizes(harness, chooser)
        worker.train(wanted=0)
    assert [*found, *world_sizes(harness, chooser)] == [1, 2, 2, 4, 6]
    harness.create(limits={"trials": 3}, scheduler="full")
    assert world_sizes(harness, chooser) == [4, 1]
    harness.engine.amend(id, {"limits": {"trials": 50}})
    assert world_sizes(harness, chooser) == [1, 1]


def test_a_job_that_ends_soon_keeps_its_world_size(harness):
    id, chooser = harness.create(**RANGE, limits={"trials": 1}), WorldSizes(30)
    worker = begin(harness, id)
    pace(harness, [worker], 0.25, 2)
    assert world_sizes(harness, chooser) == [1]
    pace(harness, [worker], 2, 2)
    assert world_sizes(harness, chooser, cpus=2) == [2]
    worker = regrouped(harness, worker, 2)
    assert worker.spec["resources"]["ranks"] == 2
    pace(harness, [worker], 0.1, 2)
    assert world_sizes(harness, chooser) == world_sizes(harness, WorldSizes(30)) == [2]


@pytest.mark.parametrize(("seconds", "world_size"), [(1, 6), (2, 2), (3, 1)])
def test_ranks_that_do_not_help_are_not_added_to(harness, seconds, world_size):
    id = harness.create(**RANGE, limits={"trials": 1})
    worker = begin(harness, id)
    pace(harness, [worker], 2, 2)
    worker = regrouped(harness, worker, 2)
    pace(harness, [worker], 20, 1)  # It plans its layout.
    pace(harness, [worker], seconds, 3)
    assert world_sizes(harness, WorldSizes(30)) == [world_size]
    assert bool(harness.views.experiment(id)["warnings"]) == (world_size == 1)


@pytest.mark.parametrize("mishap", ["fails", "dies", "cannot load"])
def test_trouble_on_more_ranks_costs_the_trial_nothing(harness, mishap):
    id = harness.create(**RANGE, limits={"trials": 1, "retries": 0})
    worker = begin(harness, id)
    pace(harness, [worker], 2, 2)
    gang = regrouped(harness, worker, 4)
    if mishap == "fails":
        answer = gang.call(ending={"outcome": "failed", "error": "trace\nthe cause"}, wanted=1)
        assert answer["retire"] and not answer["jobs"]
    elif mishap == "dies":
        harness.engine.remove_worker(gang.id, "died of the cause", blame=True)
    else:
        gang.send(gang.request() | {"updates": [], "broken": "the cause"})
    (warning,) = harness.views.experiment(id)["warnings"]
    assert "from 4 ranks to 1" in warning and warning.endswith("the cause")
    single = begin(harness, id)
    assert single.job["start_step"] == 2
    pace(harness, [single], 2, 2)
    assert world_sizes(harness, WorldSizes(30)) == [1]
    single.call(ending={"outcome": "failed", "error": "its own fault"})
    assert harness.trials(id)[0]["state"] == "failed"


def test_a_gang_that_leaves_in_good_order_is_no_trouble(harness):
    id = harness.create(**RANGE, limits={"trials": 1})
    gang = harness.worker(id, ranks=2)
    gang.ask()
    gang.train()
    harness.engine.remove_worker(gang.id, "exited with code 0", blame=True)
    assert harness.views.experiment(id)["warnings"] == []
