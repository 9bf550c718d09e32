"""Names, labels, the leaderboard across experiments and the storage, through the client."""

import pytest
from harness import FakeWorker
from live import eventually
from specs import curve, document

from rungway import Client, Refused
from rungway.common import archive
from rungway.common.settings import read_settings
from rungway.service.api import overview
from rungway.service.server import Server, listen


@pytest.fixture
def server(database_url, tmp_path):
    variables = {"RUNGWAY_DATABASE_URL": database_url, "RUNGWAY_HOME": str(tmp_path)}
    with Server(read_settings(variables), "token", listen("127.0.0.1", 0)) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url, "token", patience=0) as client:
        yield client


def finished(server, client, **changes):
    worker = FakeWorker(server, client.create(document(**changes))["id"], curve)
    while worker.job or worker.ask():
        worker.train()
    return worker.experiment


def refusal(call, *arguments, **named):
    with pytest.raises(Refused) as caught:
        call(*arguments, **named)
    return caught.value.status, str(caught.value)


@pytest.mark.parametrize("name", ["mnist", "a/b c?é-1", "abc"])
def test_a_name_works_wherever_an_id_does(server, client, name):
    older, id = (finished(server, client, name=name) for _ in range(2))
    assert client.experiment(name)["id"] == id
    assert client.leaderboard(name) == client.leaderboard(id)
    assert client.trial(f"{name}-2")["id"] == f"{id}-2" and client.logs(f"{name}-2") == ""
    assert client.create(document(warm_start=name, sampler="forest"))["state"] == "running"
    assert refusal(client.delete, name)[0] == 409
    assert client.rename(name, "kept")["state"] == "finished"
    client.delete(name)
    assert refusal(client.experiment, name)[0] == refusal(client.experiment, older)[0] == 404
    assert client.experiment("kept")["id"] == id


def test_tags_and_notes_change_nothing_else(client):
    id = client.cancel(client.create(document())["id"])["id"]
    assert client.tag(id, "b", "a", "b")["tags"] == ["a", "b"]
    assert client.tag(id, "c", remove="a")["tags"] == ["b", "c"]
    assert client.note(id, "<b>one</b>\ntwo")["note"] == "<b>one</b>\ntwo"
    assert client.rename(id, "new")["state"] == "cancelled" and client.note(id, "")["note"] is None
    assert refusal(client.tag, id, "two words")[0] == 422
    assert refusal(client.tag, id, *(f"t{n}" for n in range(31)))[0] == 422


def test_the_winners_of_several_experiments_are_ranked_together(server, client):
    ids = [finished(server, client, seed=seed) for seed in range(3)]
    best = {id: client.leaderboard(id)[0]["value"] for id in ids}
    assert [each["experiment_id"] for each in client.winners()] == sorted(ids, key=best.get)
    client.tag(ids[1], "paper")
    client.create(document(metric="accuracy", mode="max"))
    assert "accuracy, loss" in refusal(client.winners)[1]
    assert [each["value"] for each in client.winners(tags=["paper"])] == [best[ids[1]]]
    assert len(client.winners(metric="loss")) == 3
    client.create(document(mode="max"))
    assert "others maximise" in refusal(client.winners, metric="loss")[1]


def test_freeing_keeps_the_winner_the_running_and_all_code_in_use(server, client, tmp_path):
    codes = []
    for number in range(3):
        (file := tmp_path / "train.py").write_text(f"version = {number}")
        codes.append(client.upload_code(archive.pack({"train.py": file}))["id"])
    id = finished(server, client, code=codes[0])
    client.amend(id, code=codes[1])
    running = FakeWorker(server, client.create(document())["id"], curve)
    running.ask()
    for _ in range(2):
        running.train()
    # The checkpoints that later ones replaced go in the background, and nine stay.
    eventually(lambda: client.storage(id)["experiments"][0]["checkpoint_bytes"] == 900)
    assert client.storage()["unused_code"] == {}  # Its experiment may be on the way.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overview, "_UPLOAD_SECONDS", 0)
        use, freed = client.storage(), client.free_storage()
    assert use["database_bytes"] > 0 and freed["unused_code"] == {codes[2]: 10240}
    assert [each["spare_checkpoints"] for each in use["experiments"]] == [0, 8]
    assert freed["experiments"] == use["experiments"][1:]
    assert use["experiments"][1]["code_bytes"] == 2 * 10240
    saved = [each["id"] for each in client.records(id) if each["checkpoint_url"]]
    assert saved == [client.leaderboard(id)[0]["trial_id"]]
    assert sorted(server.storage.names("code")) == sorted(codes[:2])
    assert b"version = 0" in client.download_code(id, version=1)
    assert client.free_storage() == {"experiments": [], "unused_code": {}}
