"""A home that a release stored opens whole, and its searches end as they did under that release."""

import json
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from live import Live

import rungway

ARCHIVE = Path(__file__).with_name("7a58fd8.tar.xz")
KINDS = ("asha", "pbt", "league", "pack")
NAMES = [
    *(f"paused {kind}" for kind in (*KINDS, "lightning", "huggingface", "sent")),
    *(f"finished {kind}" for kind in KINDS),
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    live = Live(folder)
    live.serve()
    yield live
    live.close()


def recorded(home, when, name):
    text = (home.folder / f"{when}.json").read_text().replace("HOME/", f"{home.home}/")
    return next(each for each in json.loads(text) if each["experiment"]["name"] == name)


def assert_holds(now, then):
    """A later release may add fields, and change none."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_search_opens_whole_and_goes_on_as_under_the_release(home, tmp_path, name):
    client = rungway.Client(home.service()["url"], (home.home / "token").read_text())
    before, after = recorded(home, "before", name), recorded(home, "after", name)
    experiment = before["experiment"]
    id = experiment["id"]
    assert_holds(client.experiment(id), experiment)
    assert_holds(list(client.records(id, history=True)), before["records"])
    assert_holds(client.leaderboard(id), before["leaderboard"])
    for record in before["records"]:
        copy = client.download_checkpoint(record["id"], tmp_path / record["id"])
        stored = Path(record["checkpoint_url"])
        assert {file.name: file.read_bytes() for file in copy.iterdir()} == {
            file.name: file.read_bytes() for file in stored.iterdir()
        }

    if experiment["state"] == "paused":
        client.resume(id)
    else:
        client.amend(id, limits=after["experiment"]["spec"]["limits"])
    ended = client.wait(id, 200)
    if name == "paused sent" and sys.version_info[:2] != (3, 11):
        assert "was sent from Python 3.11" in ended["reason"]
        return
    # The release threw Lightning's own checkpoints away too, but did not say so.
    warnings = [each for each in ended["warnings"] if "thrown away" not in each]
    assert (ended["state"], warnings) == ("finished", [])
    records = list(client.records(id, history=True))
    for record, expected in zip(records, after["records"], strict=True):
        for key in ("params", "state", "step", "parent"):
            assert record[key] == expected[key]
        for report, theirs in zip(record["history"], expected["history"], strict=True):
            assert report["metrics"] == pytest.approx(theirs["metrics"], rel=1e-4)
    result = rungway.Result(id, client)
    assert result.best.trial_id == after["leaderboard"][0]["trial_id"]
    if name != "paused sent":
        folder = client.trial(result.best.trial_id)["checkpoint_url"]
        torch.testing.assert_close(torch.load(f"{folder}/model.pt"), result.state("model"))
        assert torch.load(f"{folder}/optimizer.pt")["param_groups"]
