"""The doctor's routes, on a cluster that is absent, busy or hanging. No Ray is behind them."""

import threading

import pytest
from harness import FakeWorker
from live import eventually
from specs import curve, spec

import rungway
from rungway.common.settings import read_settings
from rungway.service.cluster.overview import ClusterOverview
from rungway.service.doctor import examination, experiments
from rungway.service.server import Server, listen

NODE = {"id": "a", "address": "127.0.0.1", "cpus": 4, "gpus": 2}


@pytest.fixture
def server(tmp_path):
    settings = read_settings({"RUNGWAY_HOME": str(tmp_path)})
    with Server(settings, "token", listen("127.0.0.1", 0)) as started:
        started.monitor.overview = lambda: ClusterOverview(None, [NODE])
        yield started


@pytest.fixture
def client(server):
    with rungway.Client(server.url, "token") as made:
        yield made


def by_name(found):
    return {check["name"]: check for check in found["checks"]}


def test_a_cluster_with_no_nodes_is_a_failure(server, client, monkeypatch):
    monkeypatch.setattr(examination, "NODES_SECONDS", 0)
    server.monitor.overview = lambda: ClusterOverview("Ray is down")
    found = client.doctor()
    assert (found["state"], by_name(found)["nodes"]["detail"]) == ("failed", "Ray is down")


def test_a_busy_node_is_said_and_only_the_doctors_experiments_are_deleted(
    server, client, monkeypatch
):
    monkeypatch.setattr(experiments, "PLACEMENT_SECONDS", 0)
    own = server.engine.create(spec(name="doctor"))
    server.engine.create(spec(name="doctor", priority=-1_000_000, resources={"nodes": ["gone"]}))
    found = client.doctor()
    worker = by_name(found)["worker"]
    assert (found["state"], worker["status"], worker["node"]) == ("failed", "failed", "a")
    assert "busy" in worker["detail"] and "rungway cluster" in worker["fix"]
    assert [experiment["id"] for experiment in client.experiments()] == [own]


def test_the_checks_leave_out_what_trials_are_using():
    def room(*holders):
        held = [{"cpus": 1.5, "devices": [at], "trial_ids": ids} for at, ids in holders]
        return examination._Room.of(NODE | {"holders": held})[1:]

    assert room(("0", ["e-0"]), ("1", [])) == (2.5, 1)
    assert room(("0", ["e-0"]), ("1", ["e-1"])) == (1, 2)  # It must wait, not pass for a CPU node.


def test_a_timeout_cancels_the_checks_and_leaves_nothing(client, tmp_path):
    with pytest.raises(TimeoutError):
        client.doctor(timeout=0.1)
    assert client._call("GET", "/doctor")["state"] == "cancelled"
    assert not list(client.experiments()) and not list(tmp_path.glob("files/doctor/*"))


def test_a_hang_of_nccl_fails_that_check_and_keeps_the_others(server, client, monkeypatch):
    ended = []
    asking = threading.Thread(target=lambda: ended.append(client.doctor()))
    asking.start()

    def take_job(function):
        def find():
            named = (e for e in client.experiments() if function in e["spec"]["trial"]["function"])
            return next(named, None)

        worker = FakeWorker(server, eventually(find)["id"], curve)
        monkeypatch.setattr(experiments, "STEP_SECONDS", 60 if function == "node" else 0)
        eventually(worker.ask)
        return worker

    fine = {"node": None, "status": "passed", "detail": "", "fix": None, "step": 1}
    notes = {name: fine | {"name": name} for name in ("torch", "driver", "storage")}
    report = {"step": 1, "metrics": {"checks": 1}, "notes": notes}
    take_job("node").call([report], {"outcome": "completed"})
    resources = take_job("links").spec["resources"]
    assert (resources["nodes"], resources["ranks"], resources["gpus"]) == (["a"], 2, 1)
    asking.join()
    checks = by_name(ended[0])
    hung = checks["nccl between devices"]
    assert "it hung" in hung["detail"] and "NCCL_P2P_DISABLE" in hung["fix"]
    assert checks["driver"]["status"] == "passed"
    assert "the service does not see" in checks["storage"]["detail"]  # That node wrote nothing.
    assert checks["two-rank layout"]["status"] == "skipped"
    assert not list(client.experiments())
