import io
import json
import re
import tarfile

import httpx
import pytest
from harness import FakeWorker
from specs import curve, document, spec

from rungway.common import size_limits
from rungway.common.settings import read_settings
from rungway.common.storage import open_storage
from rungway.service.server import Server, listen


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = read_settings({"RUNGWAY_HOME": str(tmp_path_factory.mktemp("home"))})
    with Server(settings, "token", listen("127.0.0.1", 0)) as started:
        started.storage = open_storage(settings.storage_url)
        yield started


@pytest.fixture
def api(server):
    headers = {"Authorization": "Bearer token"}
    with httpx.Client(base_url=f"{server.url}/api/v1", headers=headers, trust_env=False) as client:
        yield client


def assert_problem(response, status, detail=""):
    assert response.status_code == response.json()["status"] == status
    assert response.headers["content-type"] == "application/problem+json"
    assert detail in response.json()["detail"]


def operations(server):
    schema = httpx.get(f"{server.url}/openapi.json", trust_env=False).json()
    listed = [(m, p, o) for p, item in schema["paths"].items() for m, o in item.items()]
    return schema, listed


def test_the_schema_is_whole_and_typed(server):
    schema, listed = operations(server)
    references = set(re.findall(r'#/components/schemas/([^"]+)', json.dumps(schema)))
    assert {"Spec", "Problem", "Standing"} <= references <= schema["components"]["schemas"].keys()
    for _, path, operation in listed:
        status, success = next(iter(operation["responses"].items()))
        assert status == "204" or all(kind["schema"] for kind in success["content"].values()), path


def test_each_route_takes_only_its_own_credential(server):
    id = server.engine.create(spec())
    (worker, _, _), (_, others_token, _) = (
        server.engine.register_worker(id),
        server.engine.register_worker(id),
    )
    guarded = [(method, path) for method, path, _ in operations(server)[1] if path != "/healthz"]
    assert len(guarded) > 15
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        assert client.get("/healthz").json() == {"status": "ok"}
        for method, path in guarded:
            for_workers = "/workers/" in path
            url = path.format(id=worker if for_workers else id, name="any")
            assert_problem(client.request(method, url), 401)
            for token in ["wrong", others_token] + ["token"] * for_workers:
                headers = {"Authorization": f"Bearer {token}"}
                assert_problem(client.request(method, url, headers=headers), 401)


def test_a_spec_may_be_yaml_or_json_and_is_made_once(api):
    text = "name: <b>é</b>\nmetric: loss\nmax_steps: 3\nspace: {lr: 1e-3}\n"
    text += "trial: {function: 'a:b'}\nlimits: {time: 2m}"
    created = api.post("/experiments", content=text, headers={"Idempotency-Key": "once"})
    assert created.status_code == 201
    experiment = created.json()
    assert (experiment["name"], experiment["spec"]["space"]) == ("<b>é</b>", {"lr": 0.001})
    assert created.headers["location"] == f"/api/v1/experiments/{experiment['id']}"
    again = api.post("/experiments", json=experiment["spec"], headers={"Idempotency-Key": "once"})
    assert again.json()["id"] == experiment["id"]


@pytest.mark.parametrize("path", ["/experiments", "/plans"])
def test_a_bad_spec_names_each_field(api, path):
    response = api.post(path, json=document(mod="max", max_steps=0))
    assert_problem(response, 422, "did you mean 'mode'")
    assert {error["field"] for error in response.json()["errors"]} == {"mod", "max_steps"}


def test_other_bad_requests(api):
    id = api.post("/experiments", json=document()).json()["id"]
    assert_problem(api.post("/experiments", json=document(code="0" * 64)), 422, "POST /code")
    assert_problem(api.post("/experiments", json=document(inputs={"a": "./a"})), 422, "absolute")
    assert_problem(api.post("/experiments", content=b"#" * (size_limits.SPEC_BYTES + 1)), 413)
    assert_problem(api.post("/experiments", content=iter([b"#" * size_limits.SPEC_BYTES] * 2)), 413)
    assert_problem(api.post("/code", content=b"not an archive"), 422, "archive")
    assert_problem(api.patch(f"/experiments/{id}", json={"seed": 1}), 422, "limits, space")
    assert_problem(api.get(f"/experiments/{id}/trials?limit=1001"), 422, "limit")
    assert_problem(api.get(f"/experiments/{id}/trials?cursor=x"), 422, "cursor")
    assert_problem(api.delete(f"/experiments/{id}"), 409)
    assert_problem(api.put("/experiments"), 405)
    for path in ("/experiments/%00", "/trials/x", f"/trials/{id}-{10**30}/logs", "/nothing"):
        assert_problem(api.get(path), 404)


def test_an_experiment_from_start_to_deletion(server, api):
    assert api.post("/plans", json=document()).json()["brackets"][0][0] == {"trials": 9, "steps": 1}
    id = api.post("/experiments", json=document()).json()["id"]
    worker = FakeWorker(server, id, curve)
    worker.ask()
    worker.call(output="<script>hello\n")
    worker.train()
    worker.call([{"step": 1, "metrics": {"loss": "-Infinity"}}])

    assert [t["value"] for t in api.get(f"/experiments/{id}/trials").json()["items"]][
        1
    ] == "-Infinity"
    (leader,) = api.get(f"/experiments/{id}/leaderboard").json()["items"]
    trial = f"/trials/{leader['trial_id']}"
    assert api.get(trial).json()["params"] == leader["params"]
    steps = [{"step": 1, "metrics": {"loss": leader["value"]}}]
    assert api.get(f"{trial}/metrics").json() == {"items": steps, "next": None}
    logs = api.get(f"{trial}/logs")
    assert (logs.text, logs.headers["content-type"][:10]) == ("<script>hello\n", "text/plain")
    with tarfile.open(fileobj=io.BytesIO(api.get(f"{trial}/checkpoint").content)) as saved:
        assert saved.extractfile("weights").read() == b"1"
    assert_problem(api.get(f"/trials/{id}-1/checkpoint"), 404, "saved nothing")

    patched = api.patch(f"/experiments/{id}", json={"limits": {"trials": 20}}).json()
    assert patched["spec"]["limits"]["trials"] == 20
    for action, state in [("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")]:
        assert api.post(f"/experiments/{id}/{action}").json()["state"] == state
    assert api.delete(f"/experiments/{id}").status_code == 204
    assert_problem(api.get(trial), 404)
