"""Long histories, large checkpoints and their downloads. Thresholds are lowered to meet them."""

import contextlib
import io
import json
import queue
import tarfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest
from live import eventually
from rehearsal import TOKEN, Rehearsal

from rungway.client import Client
from rungway.common import checksums
from rungway.common.http import Refused
from rungway.common.settings import read_settings
from rungway.service.api import downloads, readers
from rungway.service.cluster.allocator import Allocator
from rungway.service.engine import experiment as controller
from rungway.service.engine import freeing, replays
from rungway.service.engine.search_runner import SearchRunner
from rungway.service.errors import Invalid, NotFound, Replaying
from rungway.service.store import histories, writer


@pytest.fixture
def service(tmp_path):
    with contextlib.closing(Rehearsal(tmp_path)) as made:
        yield made


def outcome(harness, id):
    return [(t["params"], t["step"], t["state"], t["reason"]) for t in harness.trials(id)]


def train(harness, id, worker=None):
    """As `finish`, with the ticks and retries of a real service."""
    while harness.views.experiment(id)["state"] == "running":
        harness.engine.tick(0)
        with contextlib.suppress(Replaying):
            worker = worker or harness.worker(id)
            worker.train() if worker.job else worker.ask()


def test_a_search_that_is_replayed_in_the_background_ends_the_same(harness, monkeypatch):
    def steered():
        id = harness.create(limits={"trials": 20})
        train(harness, id)
        harness.restart()
        harness.engine.amend(id, {"limits": {"trials": 30}})
        harness.engine.steer(id, lambda steering: steering.add({"x": 0.001}, None))
        harness.engine.amend(id, {"max_steps": 27})
        harness.restart()
        harness.engine.release_attached_workers()
        train(harness, id)
        return outcome(harness, id)

    plainly = steered()
    monkeypatch.setattr(replays, "LONG_HISTORY", 5)
    monkeypatch.setattr(controller, "_STOPS_AT_ONCE", 3)
    assert steered() == plainly and max(step for _, step, _, _ in plainly) == 27


def test_a_large_search_that_is_replaced_is_freed_in_another_thread(harness, monkeypatch):
    monkeypatch.setattr(freeing, "MANY", 5)
    id = harness.create(limits={"trials": 20})
    worker, freed_in = harness.worker(id), []
    for _ in range(15):
        worker.train() if worker.job else worker.ask()
    search = harness.engine.transactions.cache[id].search
    weakref.finalize(search, lambda: freed_in.append(threading.current_thread()))
    del search
    harness.engine.amend(id, {"limits": {"trials": 30}})
    assert eventually(lambda: freed_in) != [threading.current_thread()]


def test_others_go_on_during_a_replay_and_its_own_workers_keep_their_jobs(harness, monkeypatch):
    large = harness.create(limits={"trials": 20})
    worker = harness.worker(large)
    for _ in range(10):
        worker.train() if worker.job else worker.ask()
    has_begun, may_end, observe = threading.Event(), threading.Event(), SearchRunner._observe

    def slowly(runner, event):
        if runner.spec.limits.trials == 21:
            has_begun.set()
            assert may_end.wait(60)
        observe(runner, event)

    monkeypatch.setattr(replays, "LONG_HISTORY", 5)
    monkeypatch.setattr(SearchRunner, "_observe", slowly)
    with ThreadPoolExecutor() as pool:
        amending = pool.submit(harness.engine.amend, large, {"limits": {"trials": 21}})
        assert has_begun.wait(60)
        call = worker.last_request()
        with pytest.raises(Replaying):
            worker.send(call)
        harness.engine.tick(1000)
        assert harness.finish(harness.create())["state"] == "finished"
        may_end.set()
        amending.result()
    worker.send(call)
    train(harness, large, worker)
    records = harness.views.records(large, 100)["items"]
    assert len(records) == 21
    assert {each["outcome"] for r in records for each in r["attempts"]} == {"reached", "completed"}


def test_a_lost_worker_that_a_replay_kept_holds_up_no_other_search(harness, tmp_path):
    replayed, other = harness.create(), harness.create()
    lost = harness.worker(replayed)
    lost.ask()
    sent = []
    ray = SimpleNamespace(notices=queue.SimpleQueue(), send=sent.append, scratch=None)
    ray.notices.put({"kind": "nodes", "nodes": [{"id": "n", "address": "", "cpus": 4, "gpus": 0}]})
    ray.notices.put({"kind": "adopted", "workers": []})
    settings = read_settings({"RUNGWAY_HOME": str(tmp_path)})
    allocator = Allocator(harness.engine, ray, settings, "http://127.0.0.1", "")

    with mock.patch.object(harness.engine, "remove_worker", side_effect=Replaying(replayed)):
        allocator._step(0)
    assert other in {each["launch"]["experiment"] for each in sent if each["kind"] == "start"}
    allocator._step(0)
    assert lost.id not in harness.engine.worker_ids()


def test_a_deletion_goes_in_small_steps_and_outlasts_a_restart(harness, monkeypatch):
    monkeypatch.setattr(writer, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(writer, "_TRIALS_AT_ONCE", 2)
    kept, id = (harness.finish(harness.create())["id"] for _ in range(2))
    before = harness.views.records(kept, 100, history=True)

    def crash(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(harness.engine.transactions.pacer, "rest_after", crash)
    with pytest.raises(KeyboardInterrupt):
        harness.engine.delete(id)
    assert harness.views.experiment(id)["reason"] == "it is being deleted"
    with pytest.raises(NotFound):
        harness.engine.amend(id, {"name": "back"})
    harness.restart()
    harness.engine.sweep_all()
    eventually(lambda: len(harness.views.experiments(9)["items"]) == 1)
    eventually(lambda: not harness.checkpoints(id))
    assert harness.views.records(kept, 100, history=True) == before


def test_experiments_that_only_wait_cost_no_transaction(harness):
    for _ in range(3):
        harness.create()
    harness.engine.tick(0.1)
    waiting = harness.engine.workloads()
    harness.engine.tick(0.1)
    assert not harness.engine.transactions.changed
    assert [each.demand for each in harness.engine.workloads()] == [9, 9, 9] and len(waiting) == 3


def test_a_reader_process_answers_as_a_thread_does(service, monkeypatch):
    id = service.finished(limits={"trials": 30})
    paths = ["trials", "records?history=true", "leaderboard?within=50%25", "league"]
    paths += ["leaderboard?where=nothing<1"]

    def answers():
        found = (service.api.get(f"/experiments/{id}/{path}") for path in paths)
        return [(each.status_code, each.headers["content-type"], each.json()) for each in found]

    in_threads = answers()
    assert [status for status, _, _ in in_threads] == [200, 200, 200, 404, 422]
    service.worker(service.create())
    started, start = [], readers._Reader
    monkeypatch.setattr(readers, "LARGE", 5)
    monkeypatch.setattr(
        readers, "_Reader", lambda *urls: started.append(start(*urls)) or started[-1]
    )
    assert answers() == in_threads and len(started) == 1
    started[0]._tree.kill()
    assert service.api.get(f"/experiments/{id}/{paths[1]}").status_code == 503
    assert answers() == in_threads


def test_a_history_comes_in_pieces_and_whole(harness, monkeypatch):
    monkeypatch.setattr(histories, "_STEPS_AT_ONCE", 4)
    id = harness.finish(harness.create())["id"]
    pieces = list(
        histories.with_histories(harness.views.snapshot, harness.views.details(id, 5, 2, True))
    )
    page = json.loads(b"".join(pieces))
    assert len(pieces) > 2 and page["next"] == "7"
    for record in page["items"]:
        steps = {each["step"]: each["metrics"] for each in record["history"]}
        assert steps == harness.metrics(id, record["number"])


@pytest.mark.parametrize(("keep_best", "start"), [(False, 0), (True, 1)])
def test_a_trial_goes_back_from_a_damaged_checkpoint_and_says_so(harness, keep_best, start):
    id = harness.create(keep_best=keep_best, scheduler="full", limits={"trials": 1, "retries": 0})
    worker = harness.worker(id, curve=lambda params, step: step)
    worker.ask()
    worker.call(worker.reports(1, save=True))
    worker.call(worker.reports(4, save=True), {"outcome": "interrupted"}, wanted=1)
    assert (worker.job["start_step"], worker.job["checkpoint_size"]) == (4, 100)
    worker.call([], {"outcome": "interrupted", "damage": "weights is missing"}, wanted=1)
    assert (worker.job["start_step"], bool(worker.job["checkpoint"])) == (start, keep_best)
    worker.train()
    (warning,) = harness.views.experiment(id)["warnings"]
    assert "weights is missing" in warning and warning.endswith(f"from step {start + 1}")
    assert warning in harness.views.output(f"{id}-0")
    assert harness.leaders(id)[0]["checkpoint_step"] == 9


@pytest.mark.parametrize(
    ("free", "limit", "warns"),
    [(900, {}, True), (1100, {}, False), (900, {"checkpoint_bytes": 500}, False)],
)
def test_it_warns_before_checkpoints_fill_the_disk(harness, free, limit, warns):
    id = harness.create(limits={"trials": 9} | limit)
    worker = harness.worker(id)
    worker.ask()
    call = worker.last_request()
    call["updates"][0]["reports"][-1]["checkpoint"]["free_bytes"] = free
    worker.send(call)
    warnings = harness.views.experiment(id)["warnings"]
    assert any("--checkpoint-bytes" in warning for warning in warnings) == warns


def saving(service, size):
    """Return a running trial's worker, and the folder of its checkpoint."""
    id = service.create(scheduler="full")
    worker = service.worker(id)
    worker.ask()
    reports = worker.reports(1, save=True)
    (folder,) = (service.settings.home / "files/checkpoints" / id).iterdir()
    (folder / "weights").write_bytes(b"w" * size)
    checksums.write(folder)
    worker.call(reports)
    return worker, folder


def test_a_download_keeps_its_checkpoint_until_the_client_leaves(service):
    worker, folder = saving(service, 60_000_000)
    path = f"/trials/{worker.experiment}-0/checkpoint"
    with service.api.stream("GET", path) as whole, service.api.stream("GET", path):
        worker.call(worker.reports(2, save=True))
        time.sleep(1.5)  # The collector makes a round.
        with tarfile.open(fileobj=io.BytesIO(whole.read())) as saved:
            assert saved.getnames() == ["optimizer", "weights"]
            assert saved.extractfile("weights").read() == b"w" * 60_000_000
        assert folder.exists()
    eventually(lambda: not folder.exists())


@pytest.mark.parametrize("read_ahead", [10**6, 10])
def test_a_damaged_checkpoint_is_not_handed_out(service, tmp_path, monkeypatch, read_ahead):
    monkeypatch.setattr(downloads, "_READ_AHEAD", read_ahead)
    worker, folder = saving(service, 5000)
    (folder / "weights").write_bytes(b"x" * 5000)
    trial = f"{worker.experiment}-0"
    with pytest.raises(Refused, match="content of weights has changed"):
        Client(service.url, TOKEN).download_checkpoint(trial, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    with pytest.raises(httpx.HTTPError):
        service.api.get(f"/trials/{trial}/checkpoint").raise_for_status()


def test_calls_that_share_a_commit_are_answered_and_refused_one_by_one(harness):
    id = harness.create(scheduler="full", limits={"trials": 3})
    workers = [harness.worker(id) for _ in range(3)]
    asked = harness.engine.sync_together([(each.id, each.request(wanted=1)) for each in workers])
    for worker, answer in zip(workers, asked, strict=True):
        (worker.job,) = answer["jobs"]
    calls = [(each.id, each.last_request()) for each in workers]
    calls[1][1]["updates"][0]["reports"][0]["step"] = 99
    answers = harness.engine.sync_together(calls)
    assert [isinstance(each, Invalid) for each in answers] == [False, True, False]
    harness.restart()
    assert [trial["state"] for trial in harness.trials(id)] == ["completed", "running", "completed"]
