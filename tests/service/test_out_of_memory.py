"""What the engine does with a trial that ran out of a GPU's memory."""

import pytest

from rungway.service.engine.memory_retries import MOST_RETRIES
from rungway.service.errors import Invalid


def create(harness, gpus=0.25, **changes):
    limits = {"trials": 1, "retries": 0} | changes.pop("limits", {})
    return harness.create(resources={"gpus": gpus}, scheduler="full", limits=limits, **changes)


def worker_on(harness, experiment, device):
    worker = harness.worker(experiment)
    harness.engine.workers.find(worker.id).devices = frozenset({("node", device)})
    return worker


def run_out(worker, **facts):
    """Fail the worker's job, and leave, as a real worker does."""
    assert worker.job or worker.ask()
    ending = {"outcome": "failed", "error": "Traceback\nCUDA out of memory", "out_of_memory": facts}
    worker.call(ending=ending)
    worker.harness.engine.remove_worker(worker.id, "exited", blame=True)


def test_a_neighbours_fault_costs_a_retry_and_no_blame(harness):
    id = create(harness, limits={"failures": 1})
    for _ in range(MOST_RETRIES):
        run_out(worker_on(harness, id, 0), has_neighbour=True, is_over_share=False)
    ended = harness.finish(id)
    assert ended["state"] == "finished"
    assert "beside another process" in ended["warnings"][0]
    assert [trial["state"] for trial in harness.trials(id)] == ["completed"]


def test_the_retries_are_bounded_and_start_again_at_a_checkpoint(harness):
    id = create(harness)
    for _ in range(MOST_RETRIES):
        run_out(worker_on(harness, id, 0), has_neighbour=True)
    worker = worker_on(harness, id, 0)
    worker.ask()
    worker.call(worker.reports(2, save=True))
    run_out(worker, has_neighbour=True)
    for _ in range(MOST_RETRIES):
        assert harness.trials(id)[0]["state"] == "pending"
        run_out(worker_on(harness, id, 0), has_neighbour=True)
    (trial,) = harness.trials(id)
    assert trial["state"] == "failed"
    assert "beside another process; stop that one" in trial["reason"]


@pytest.mark.parametrize(
    ("gpus", "facts", "advice"),
    [
        (
            0.25,
            {"is_over_share": True, "has_neighbour": True, "share_bytes": 2**32},
            "0.25 of a GPU (4 GiB); raise resources.gpus",
        ),
        (0.25, {}, "raise resources.gpus"),
        (1, {"has_neighbour": False}, "resources.ranks, lower the batch size"),
        (1, {}, "resources.ranks"),
    ],
)
def test_a_trial_that_cannot_fit_fails_at_once_and_names_the_fix(harness, gpus, facts, advice):
    id = create(harness, gpus)
    run_out(worker_on(harness, id, 0), **facts)
    (trial,) = harness.trials(id)
    assert trial["state"] == "failed"
    assert advice in trial["reason"] and "CUDA out of memory" in trial["reason"]


def test_another_experiments_worker_is_a_neighbour_if_the_worker_cannot_tell(harness):
    worker_on(harness, create(harness), 0)
    run_out(worker_on(harness, id := create(harness), 0))
    assert harness.trials(id)[0]["state"] == "pending"


def test_the_retry_waits_for_a_worker_on_another_gpu(harness):
    id = create(harness, limits={"trials": 2})
    elsewhere = worker_on(harness, id, 1)
    elsewhere.ask()
    run_out(worker_on(harness, id, 0), has_neighbour=True)
    assert harness.engine.workers.crowded_devices() == {("node", 0)}
    wakes = []
    replacement = worker_on(harness, id, 0)
    harness.engine.transactions.on_work = wakes.append
    assert not replacement.ask()
    assert not wakes, "the idle worker would ask again and again"
    elsewhere.train()
    assert elsewhere.job["trial"] == 1


def test_the_retry_takes_the_same_gpu_once_there_is_no_other(harness):
    id = create(harness)
    elsewhere = worker_on(harness, id, 1)
    run_out(worker_on(harness, id, 0), has_neighbour=True)
    harness.engine.remove_worker(elsewhere.id, "left", blame=False)
    assert worker_on(harness, id, 0).ask()
    harness.engine.tick(3600)
    assert not harness.engine.workers.crowded_devices()


def test_trials_that_are_too_large_do_not_end_the_search_even_after_a_restart(harness):
    id = create(harness, limits={"trials": 13})
    for _ in range(11):
        run_out(worker_on(harness, id, 0), is_over_share=True)
    harness.restart()
    run_out(worker_on(harness, id, 0), is_over_share=True)
    assert harness.finish(id)["state"] == "finished"


def test_a_share_that_no_device_has_is_refused(harness):
    with pytest.raises(Invalid):
        run_out(worker_on(harness, create(harness), 0), share_bytes=10**400)
