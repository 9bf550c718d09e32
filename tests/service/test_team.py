"""Tokens, owners, the events stream and metrics, over HTTP on each database."""

import json
import threading

import httpx
import pytest
from harness import FakeWorker
from prometheus_client.parser import text_string_to_metric_families
from specs import curve, document

from rungway.common.settings import read_settings
from rungway.common.storage import open_storage
from rungway.service.server import Server, listen
from rungway.service.store.tables import tokens


@pytest.fixture
def start(database_url, tmp_path):
    def start():
        variables = {"RUNGWAY_HOME": str(tmp_path), "RUNGWAY_DATABASE_URL": database_url}
        settings = read_settings(variables)
        server = Server(settings, "admin-token", listen("127.0.0.1", 0))
        server.storage = open_storage(settings.storage_url)
        return server

    return start


def client(server, token="admin-token"):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(
        base_url=f"{server.url}/api/v1", headers=headers, trust_env=False, timeout=60
    )


def make_token(server, name, **options):
    return client(server).post("/tokens", json={"name": name, **options}).json()["token"]


def frames(lines):
    frame = {}
    for line in lines:
        if line:
            frame |= [line.split(": ", 1)]
        elif frame:
            yield frame.get("id"), frame["event"], json.loads(frame["data"])
            frame = {}


def test_named_tokens_own_experiments_are_hashed_and_can_be_revoked(start):
    with start() as server:
        token, viewer = make_token(server, "ada"), make_token(server, "wall", read_only=True)
        created = client(server, token).post("/experiments", json=document()).json()
        assert created["owner"] == "ada"
        with server.database.snapshot() as connection:
            stored = str(connection.execute(tokens.select()).all())
        assert "ada" in stored and token not in stored and viewer not in stored
    with start() as server:
        admin, ada, wall = client(server), client(server, token), client(server, viewer)
        assert [(t["name"], t["read_only"]) for t in admin.get("/tokens").json()["items"]] == [
            ("ada", False),
            ("wall", True),
        ]
        mine = [len(each.get("/experiments?mine=true").json()["items"]) for each in (ada, admin)]
        assert mine == [1, 0]
        assert wall.get(f"/experiments/{created['id']}").status_code == 200
        assert wall.post("/plans", json=document()).status_code == 200
        paths = httpx.get(f"{server.url}/openapi.json", trust_env=False).json()["paths"]
        for path, methods in paths.items():
            for method in methods.keys() - {"get"} if "/workers/" not in path else []:
                url = server.url + path.format(id=created["id"], name="ada")
                is_harmless = path.endswith(("/plans", "/passes"))
                assert (wall.request(method, url).status_code == 403) != is_harmless
        assert ada.post("/tokens", json={"name": "more"}).status_code == 403
        for name, status in (("ada", 409), ("admin", 409), ("a b", 422), ("", 422), ("a\n", 422)):
            assert admin.post("/tokens", json={"name": name}).status_code == status
        with ada.stream("GET", f"/experiments/{created['id']}/events") as stream:
            assert [admin.delete("/tokens/ada").status_code for _ in range(2)] == [204, 404]
            stream.read()  # It ends, though the experiment has not.
        assert ada.get("/experiments").status_code == 401
        assert admin.get(f"/experiments/{created['id']}").json()["state"] == "running"


def test_a_quiet_events_stream_outlasts_the_default_timeout_of_httpx(start):
    with start() as server, client(server) as api:
        id = api.post("/experiments", json=document()).json()["id"]
        default = httpx.Client().timeout
        with api.stream("GET", f"/experiments/{id}/events", timeout=default) as stream:
            assert ":" in stream.iter_lines()


def test_the_events_stream_is_live_whole_and_resumable(start):
    with start() as server, client(server) as api:
        id = api.post("/experiments", json=document()).json()["id"]
        worker = FakeWorker(server, id, curve)

        def train():
            while api.get(f"/experiments/{id}").json()["state"] == "running":
                if worker.job or worker.ask():
                    worker.train()

        with api.stream("GET", f"/experiments/{id}/events") as stream:
            assert stream.headers["content-type"].startswith("text/event-stream")
            live = frames(stream.iter_lines())
            assert next(live) == (None, "experiment", {"state": "running", "reason": None})
            threading.Thread(target=train).start()
            *told, last = live
        assert last[2]["state"] == "finished"
        assert [int(position) for position, _, _ in told] == list(range(len(told)))
        opened = [data["trial_id"] for _, kind, data in told if kind == "opened"]
        assert opened == [f"{id}-{number}" for number in range(9)]
        winner = api.get(f"/experiments/{id}/leaderboard").json()["items"][0]
        assert any(data.get("metrics") == winner["metrics"] for _, _, data in told)
        again = api.get(f"/experiments/{id}/events", headers={"Last-Event-ID": "4"})
        assert list(frames(again.iter_lines())) == [*told[5:], last]
        assert api.get("/experiments/abc/events").status_code == 404

        text = api.get(f"{server.url}/metrics").text
        samples = {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }
        assert samples["rungway_reports_total",] == api.get(f"/experiments/{id}").json()["steps"]
        assert samples["rungway_experiments", "finished"] == samples["rungway_up", "database"] == 1
        assert samples["rungway_request_seconds_count", "create_experiment", "201"] == 1


def test_priority_and_weight_can_change_and_are_checked(start):
    with start() as server, client(server) as api:
        id = api.post("/experiments", json=document(priority=1)).json()["id"]
        api.patch(f"/experiments/{id}", json={"priority": 0, "weight": 2.5}).raise_for_status()
        spec = server.engine.workloads()[0].spec
        assert (spec.priority, spec.weight) == (0, 2.5)
        for bad in ({"weight": 0}, {"priority": "high"}, {"priority": 1.5}):
            (error,) = api.patch(f"/experiments/{id}", json=bad).json()["errors"]
            assert error["field"] in bad
