"""A real league on two Ray nodes, with PostgreSQL and S3. Ray is only told that it has GPUs."""

import contextlib
import json
import re
import tarfile

import pytest
from live import eventually
from pages import TABS, button, listed, names, rows, settled
from playwright.sync_api import expect
from postgres import Postgres
from ray_nodes import serving_on_nodes
from s3_server import bucket, s3_server
from specs import EXAMPLES, example


@pytest.fixture(scope="module", autouse=True)
def s3(tmp_path_factory):
    """It comes first, so that the browser starts in its network too."""
    with s3_server(tmp_path_factory.mktemp("s3")):
        yield


@pytest.fixture
def cluster(live):
    with contextlib.closing(Postgres()) as postgres:
        live.env |= bucket("shared") | {"RUNGWAY_STORAGE_URL": "s3://shared/team"}
        live.env["RUNGWAY_DATABASE_URL"] = postgres.new_database()
        with serving_on_nodes(live, [("0,1", {}), ("2", {})]):
            yield live


def test_a_league_from_the_form_and_who_holds_the_gpus(page, cluster):
    def visit(path):
        page.goto(f"{cluster.service()['url']}/#{path}")
        settled(page)

    visit(f"/new?pass={cluster.api.post('/passes').json()['token']}")
    spec = example("rps") | {"max_steps": 3, "resources": {"cpus": 2}}
    page.get_by_label("Spec, in YAML or JSON").fill(json.dumps(spec))
    page.get_by_label("Or its whole folder").set_input_files(EXAMPLES / "rps")
    button(page, "Start").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("rps finished", timeout=300_000)
    id = cluster.get("/experiments")["items"][0]["id"]
    leaders, league = cluster.leaders(id), cluster.get(f"/experiments/{id}/league")
    expect(listed(page).first).to_have_text(names(leaders)[0])
    for tab in TABS:
        visit(f"/experiments/{id}/{tab}")
        expect(page.locator(".tiles")).to_contain_text(names(leaders)[0])
    visit(f"/experiments/{id}/league")
    mains = [each for each in league["snapshots"] if each["role"] == "main"]
    expect(rows(page, "Snapshots")).to_have_count(len(mains))
    visit(f"/trials/{leaders[0]['trial_id']}")
    expect(rows(page, "Checkpoints").first).to_contain_text("s3://shared/team/")
    with page.expect_download() as download:
        button(page, "Download the latest").click()
    with tarfile.open(download.value.path()) as saved:
        assert {*rows(page, "Files").locator(".wraps").all_inner_texts()} & {*saved.getnames()}

    hold = {"trial": {"command": ["sleep", "600"]}, "resources": {"gpus": 1, "cpus": 0.1}}
    cluster.submit(**hold, name="greedy", limits={"trials": 4})
    eventually(lambda: len(cluster.processes(named="sleep")) == 3)
    visit("/cluster")
    meters = page.get_by_role("progressbar", name="GPUs")
    expect(meters).to_have_count(2)
    for meter in meters.all():
        expect(meter).to_have_attribute("aria-valuenow", "100")
    expect(page.get_by_text(re.compile("^1 on GPU [012]$"))).to_have_count(3)
    expect(rows(page, "Waiting")).to_contain_text(re.compile("greedy.*3 of 4"))
