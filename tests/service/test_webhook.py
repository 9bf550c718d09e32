"""The operator's webhook, on loopback."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rungway.service import webhook
from rungway.service.webhook import Webhook


@pytest.fixture
def hook(monkeypatch):
    for name in ("_ROUND_SECONDS", "_RETRY_SECONDS"):
        monkeypatch.setattr(webhook, name, 0.01)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            body, status = (
                json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
                server.status,
            )
            self.send_response(status)
            self.end_headers()
            (server.calls if status == 200 else server.refused).put(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.refused, server.status = queue.Queue(), queue.Queue(), 200
        server.url = f"http://127.0.0.1:{server.server_port}/secret"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_an_end_is_told_once_even_across_an_outage_and_a_restart(harness, hook, caplog):
    harness.finish(harness.create(name="before there was a webhook"))
    hook.status, teller = 500, Webhook(hook.url, harness.engine, harness.views)
    id = harness.create(name="<!channel> & co")
    harness.finish(id)
    hook.refused.get(timeout=60)
    teller.close()
    harness.restart()
    hook.status = 200
    for _ in range(2):
        Webhook(hook.url, harness.engine, harness.views).close()
    (call,) = hook.calls.queue
    assert (call["event"], call["experiment_id"]) == ("finished", id)
    assert call["text"].startswith(
        f"The search &lt;!channel&gt; &amp; co ({id}) has finished. Best"
    )
    assert "HTTPError 500" in caplog.text and "secret" not in caplog.text


def test_a_long_wait_for_workers_and_a_failure_are_told(harness, hook, monkeypatch):
    monkeypatch.setattr(webhook, "_STARVED_SECONDS", 0.05)
    teller, id = Webhook(hook.url, harness.engine, harness.views), harness.create()
    harness.engine.annotate(id, "waiting for a large enough node", None)
    assert "cannot get workers: waiting for a large" in hook.calls.get(timeout=60)["text"]
    worker = harness.worker(id)
    worker.send(worker.request() | {"broken": "SyntaxError"})
    assert hook.calls.get(timeout=60)["event"] == "failed"
    teller.close()
    assert hook.calls.empty()
