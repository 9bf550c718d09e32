"""The client, against the real routes, through a proxy that loses answers."""

import contextlib
import hashlib
import http.server
import io
import re
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from postgres import free_port
from specs import document

import rungway
from rungway.common import size_limits
from rungway.common.settings import read_settings
from rungway.service.server import Server, listen
from rungway.wire import API


class Proxy:
    """Passes requests on. `cuts` are the bytes of each next answer that get through."""

    def __init__(self, url):
        self.cuts, self.requests = [], []
        self._target = ("127.0.0.1", int(url.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                for job in (self._forward, self._answer):
                    threading.Thread(target=job, args=(near, far), daemon=True).start()

    def _forward(self, near, far):
        with contextlib.suppress(OSError):
            while data := near.recv(65536):
                self.requests += re.findall(r"^([A-Z]+) (/[^ ?]*)\S* HTTP", data.decode("latin1"))
                far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)

    def _answer(self, near, far):
        with contextlib.suppress(OSError), near, far:
            while data := far.recv(65536):
                if self.cuts and self.cuts[0] < len(data):
                    near.sendall(data[: self.cuts.pop(0)])
                    near.shutdown(socket.SHUT_RDWR)
                    return
                if self.cuts:
                    self.cuts[0] -= len(data)
                near.sendall(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


TRAIN = """
    def main(trial):
        (trial.checkpoint_dir / "weights").write_bytes(bytes(300_000))
        for step in trial.steps():
            print("at", step)
            trial.report(loss=trial.params["x"] + 1 / step)
"""


@pytest.fixture
def proxy(served):
    with contextlib.closing(Proxy(served.service()["url"])) as made:
        yield made


@pytest.fixture
def client(served, proxy):
    with rungway.Client(proxy.url, (served.home / "token").read_text()) as made:
        yield made


@pytest.fixture(scope="module")
def finished(served):
    return served.ended(served.submit(TRAIN))["id"]


def test_every_route_has_a_method(served, client, proxy, tmp_path):
    # Nothing trains until it is amended to fit.
    id = client.submit(served.project(TRAIN, name="mine", resources={"cpus": 999}))["id"]
    assert client.pause(id)["state"] == "paused"
    with pytest.raises(TimeoutError, match="still paused"):
        client.wait(id, timeout=0)
    assert client.amend(id, limits={"trials": 3}, resources={})["spec"]["limits"]["trials"] == 3
    assert client.resume(id)["state"] == "running"
    events = list(client.events(id))
    assert [event["kind"] for event in events].count("opened") == 3
    assert events[-1]["data"]["state"] == "finished"
    assert client.wait(id) == served.experiment(id) == next(client.experiments(mine=True))
    assert list(client.trials(id)) == served.trials(id)
    best = client.leaderboard(id)[0]["trial_id"]
    assert client.leaderboard(id, step=1, limit=1)[0]["step"] == 1
    assert client.logs(best).endswith("at 9\n") and client.lineage(best)[0]["end_step"] == 9
    (record,) = (each for each in client.records(id, history=True) if each["id"] == best)
    assert record == client.trial(best) | {"history": list(client.metrics(best))}
    assert (client.download_checkpoint(best, tmp_path / "new") / "weights").exists()
    with pytest.raises(FileExistsError, match="in the way"):
        client.download_checkpoint(best, tmp_path)
    assert (client.download_checkpoint(best, tmp_path / "ninth", step=9) / "weights").exists()
    with pytest.raises(rungway.Refused, match="is no league"):
        client.league(id)
    assert (
        hashlib.sha256(client.download_code(id)).hexdigest()
        == client.experiment(id)["spec"]["code"]
    )
    assert client.importance(id)["note"].endswith("with a result, not 3")
    assert client.plan(document())["brackets"][0][0] == {"trials": 9, "steps": 1}
    assert client.spending()[0]["usage"]["cost"] >= client.trial(best)["usage"]["cost"] > 0
    assert client.cluster()["nodes"] and client.is_ready()
    assert client.dashboard_link(id).startswith(f"{proxy.url}/#/experiments/{id}?pass=")
    assert "rungway_" in client.service_metrics()
    reader = rungway.Client(proxy.url, client.create_token("ada", read_only=True)["token"])
    assert [token["name"] for token in client.tokens()] == ["ada"]
    with pytest.raises(rungway.Refused) as refusal:
        reader.delete(id)
    assert refusal.value.status == 403
    client.revoke_token("ada")
    other = client.create(document(resources={"cpus": 999}))["id"]
    assert client.cancel(other)["state"] == "cancelled"
    client.delete(other)
    assert client.tag(id, "kept")["tags"] == ["kept"] and client.note(id, "why")["note"] == "why"
    assert [each["trial_id"] for each in client.winners(tags=["kept"])] == [best]
    assert client.storage(id)["experiments"][0]["checkpoint_bytes"] > 0
    assert client.free_storage(id)["unused_code"] == {}
    outside = client.create(document(trial="external", limits={"trials": 2}))["id"]
    past = {"number": 0, "state": "completed", "reason": None, "steps": [{"loss": 1}], "notes": {}}
    assert client.import_trials(outside, [past | {"params": {}, "space": {}}])["trials"] == 1
    assert client.tell(client.ask(outside)["job"], outcome="failed")["state"] == "failed"
    assert client.retry(outside)["numbers"] == [1]
    assert client.stop(client.add(outside, {"x": 0.5})["id"])["state"] == "stopped"
    client.cancel(outside)
    with pytest.raises(TimeoutError, match="checks were still running"):
        client.doctor(timeout=0)

    routes = httpx.get(f"{served.service()['url']}/openapi.json", trust_env=False).json()["paths"]
    unused = [
        (method, path)
        for path, methods in routes.items()
        for method in map(str.upper, methods)
        if not path.startswith((f"{API}/workers", f"{API}/dashboard"))
        and not any(
            called == method and re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", path), at)
            for called, at in proxy.requests
        )
    ]
    assert unused == []


def test_a_lost_answer_makes_nothing_happen_twice(client, proxy):
    def named():
        return [each for each in client.experiments() if each["name"] == "once"]

    proxy.cuts += [0, 0, 40]
    id = client.create(document(name="once", resources={"cpus": 999}))["id"]
    assert proxy.requests.count(("POST", f"{API}/experiments")) == 4 and len(named()) == 1
    for change in (client.pause, client.cancel, client.delete):
        proxy.cuts.append(0)
        change(id)
    assert not named() and not proxy.cuts
    with pytest.raises(rungway.Refused, match="there is no experiment"):
        client.delete(id)

    proxy.cuts.append(0)
    with pytest.raises(rungway.Unreachable):
        client.create_token("lost")
    assert proxy.requests.count(("POST", f"{API}/tokens")) == 1
    client.revoke_token("lost")


def test_cut_streams_arrive_whole(client, proxy, finished, tmp_path):
    whole = list(client.events(finished))
    proxy.cuts += [0, 450, 700, 1001]
    assert list(client.events(finished)) == whole and not proxy.cuts
    assert list(client.events(finished, after=whole[2]["id"])) == whole[3:]
    best = client.leaderboard(finished, limit=1)[0]["trial_id"]
    proxy.cuts.append(200_000)
    assert (client.download_checkpoint(best, tmp_path) / "weights").read_bytes() == bytes(300_000)
    assert not proxy.cuts


def test_pages_are_joined_and_threads_share_a_client(client, proxy, finished, monkeypatch):
    def read(_=None):
        return list(client.records(finished, history=True)), client.leaderboard(finished)

    whole = read()
    monkeypatch.setattr(size_limits, "PAGE_ITEMS", 2)
    proxy.requests.clear()
    assert read() == whole and len(proxy.requests) == 10
    assert client.leaderboard(finished, limit=3) == whole[1][:3]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, range(12))) == [whole] * 12


def test_errors_name_their_cause(client):
    with pytest.raises(rungway.Refused) as refusal:
        client.create(document(max_step=3))
    assert refusal.value.problem["errors"][0]["field"] == "max_step"
    with pytest.raises(rungway.Refused):  # An id stays one part of the path.
        client.experiment("../tokens")
    with pytest.raises(ValueError, match="not empty"):
        client.delete("")
    with pytest.raises(Exception, match="url must start with http"):
        rungway.Client("localhost:8642", "token")
    nobody = rungway.Client(f"http://127.0.0.1:{free_port()}", "token", patience=0.2)
    assert not nobody.is_ready()
    with pytest.raises(rungway.Unreachable, match="no answer from"):
        nobody.cluster()


def test_a_proxys_limit_on_bodies_is_named_and_not_tried_again():
    posts = []

    class Limiting(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_error(413)

    with http.server.HTTPServer(("127.0.0.1", 0), Limiting) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        client = rungway.Client(f"http://127.0.0.1:{server.server_port}", "token")
        with pytest.raises(rungway.Refused, match="raise its limit on bodies"):
            client.upload_code(b"code")
    assert posts == [b"code"]


def test_with_no_service_it_opens_the_home_and_lets_go_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNGWAY_HOME", str(tmp_path))
    client = rungway.Client()
    with tarfile.open(fileobj=(empty := io.BytesIO()), mode="w"):
        pass
    id = client.create(document(code=client.upload_code(empty.getvalue())["id"]))["id"]
    assert [event["kind"] for event in client.events(id)] == ["experiment"]
    with pytest.raises(RuntimeError, match="no service is running"):
        client.wait(id)
    with Server(read_settings(), "token", listen("127.0.0.1", 0)) as server:
        assert rungway.Client(server.url, "token").experiment(id)["state"] == "running"
