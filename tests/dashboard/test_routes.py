"""What the dashboard draws from, on each database."""

import contextlib
import re
import time

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rehearsal import TOKEN, Rehearsal
from specs import document

from rungway.service.api import passes
from rungway.spec.document import read_document, write_document


@pytest.fixture
def service(database_url, tmp_path):
    with contextlib.closing(Rehearsal(tmp_path, database_url)) as made:
        yield made


def read(service, id, part="", **query):
    path = f"/dashboard/experiments/{id}/{part}".rstrip("/")
    return service.api.get(path, params=query).raise_for_status().json()


def test_a_pass_has_its_tokens_rights_and_ends_with_it(service, monkeypatch):
    def passed(token):
        issued = service.client(token).post("/passes").json()["token"]
        assert token not in issued
        return issued

    def status(credential, method="GET", path="/experiments"):
        return service.client(credential).request(method, path, json=document()).status_code

    wall = {"name": "wall.1", "read_only": True}
    admins, walls = passed(TOKEN), passed(service.api.post("/tokens", json=wall).json()["token"])
    service.restart()
    assert [status(admins, "POST"), status(admins, path="/tokens")] == [201, 403]
    assert [status(walls), status(walls, "POST")] == [200, 403]
    _, name, end, signature = walls.split("~")
    for altered in (f"admin~{end}", f"{name}~{int(end) + 1}", f"{name}~x"):
        assert status(f"pass~{altered}~{signature}") == 401

    service.api.delete("/tokens/wall.1")
    service.api.post("/tokens", json=wall)
    assert status(walls) == 401
    monkeypatch.setattr(passes, "SECONDS", -1)
    assert status(passed(TOKEN)) == 401


def test_only_its_own_files_are_served_without_a_token(tmp_path):
    with contextlib.closing(Rehearsal(tmp_path)) as service:
        anyone = httpx.Client(base_url=service.url, trust_env=False)
        assert "script-src 'self';" in anyone.get("/").headers["content-security-policy"]
        assert "plotly.js v" in anyone.get("/assets/plotly.js").text[:200]
        for name in ("", "..%2Fpages.py", "%2Fetc%2Fpasswd", "..%2Fapi%2Fv1%2Fexperiments"):
            assert anyone.get(f"/assets/{name}").status_code == 404


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("scheduler", ["asha", "hyperband"])
def test_the_cuts_are_those_that_trials_were_stopped_by(service, scheduler, mode):
    id = service.finished(scheduler=scheduler, mode=mode, limits={"trials": 34})
    cuts = read(service, id, "cuts")
    pattern = r"of (\d+) at step (\d+); the cut was ([\d.]+)"
    told = [re.search(pattern, t["reason"]) for t in service.trials(id) if t["state"] == "stopped"]
    assert len(told) > 15
    for of, step, value in (match.groups() for match in told):
        rungs = [cut["value"] for cut in cuts if (cut["of"], cut["step"]) == (int(of), int(step))]
        assert pytest.approx(float(value), rel=0.01) in rungs


def test_a_metric_of_every_tenth_step_keeps_its_whole_curve(service):
    def curve(params, step):
        return {"loss": 1 / step} | ({'val "é"': step} if step % 10 == 0 else {})

    id = service.finished(curve, max_steps=1001, scheduler="full", limits={"trials": 1})
    (found,) = read(service, id, "curves", metric='val "é"', trial=0)
    assert found["steps"] == found["values"] == list(range(10, 1001, 10))


def test_a_change_that_was_based_on_an_old_state_is_refused(service):
    id = service.create()
    change = {"ranges": {"x": {"high": 2}}, "expected": {"space": {"x": {"high": 1}}}}
    first, second = (service.api.patch(f"/experiments/{id}", json=change) for _ in range(2))
    assert first.json()["spec"]["space"]["x"].items() >= {"low": 0, "high": 2}.items()
    assert second.status_code == 409 and "space.x.high meanwhile: it is now 2.0" in second.text
    for ranges in ({"y": {"low": 0}}, {"x": {"low": 5}}):
        assert service.api.patch(f"/experiments/{id}", json={"ranges": ranges}).status_code == 422


def test_a_long_curve_is_thinned_and_the_best_only_improves(service):
    id = service.finished(max_steps=1000, scheduler="full", limits={"trials": 3})
    (curve,) = read(service, id, "curves", metric="loss", trial=[1, 7])
    assert (curve["steps"][0], curve["steps"][-1]) == (1, 1000) and len(curve["steps"]) < 302
    assert curve["values"][-1] == service.trials(id)[1]["value"]
    scores = [score for _, score, _, _ in read(service, id, "progress")["records"]]
    assert scores == sorted(scores, reverse=True) and scores[-1] == service.leaders(id)[0]["value"]


def test_progress_and_time_left_follow_the_work(service):
    id = service.create(scheduler="full", limits={"trials": 4})
    assert (read(service, id)["progress"], read(service, id)["seconds_left"]) == (0, None)
    worker = service.worker(id)
    worker.ask(), time.sleep(0.05), worker.train()
    seen = read(service, id)
    assert seen["progress"] == 0.25 and seen["seconds_left"] == pytest.approx(3 * seen["seconds"])
    time.sleep(0.05)
    assert all(fields[6] >= 0.05 for fields, _, _ in read(service, id, "table")[1:])
    first, second = service.api.get("/dashboard/jobs").json()
    assert (first["outcome"], second["outcome"]) == ("completed", None)
    assert second["start"] >= first["start"] + first["seconds"] > first["start"]


_TEXT = st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=8) | st.sampled_from(
    ["1e-3", "no", "null", "2024-05-01", "<<", "0x1", "a\n b"]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(_TEXT, _VALUES, max_size=4))
def test_a_spec_that_is_written_for_the_form_reads_back_the_same(values):
    assert repr(read_document(write_document(values).encode())) == repr(values)
