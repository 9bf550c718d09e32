"""Checkpoints and inputs in a real S3 server."""

import json

import pytest
from s3_server import ENDPOINT, bucket, s3_server
from sample_tables import customers

TRAIN = """
    def main(trial):
        trial.track(state={"seen": 1})
        for step in trial.steps():
            trial.report(loss=float(open("data").read()) + trial.params["x"] / 100)
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as admin:
        yield admin


def test_keys_of_a_prefix_keep_checkpoints_and_inputs_have_their_own(s3, live):
    keys = {"AWS_ACCESS_KEY_ID": "admin", "AWS_SECRET_ACCESS_KEY": "admin"}
    live.env |= keys | {"AWS_ENDPOINT_URL": ENDPOINT}
    s3.makedirs("datasets", exist_ok=True), s3.pipe_file("datasets/number", b"5")
    spec = live.project(TRAIN, inputs={"data": "s3://datasets/number"}, limits={"trials": 3})
    for variables in ({}, bucket("shared") | {"RUNGWAY_STORAGE_URL": "s3://shared/team"}):
        winner = json.loads(live.cli("run", spec, "--json", **variables).stdout)["items"][0]
        assert 5 < winner["value"] < 5.01 and winner["checkpoint_step"] == 9
    live.cli("checkpoint", winner["trial_id"], "-o", "best", **variables)
    assert (live.folder / "best/state.pkl").exists()

    (stored,) = s3.glob(f"shared/team/checkpoints/*/trial{winner['number']}-*step9/state.pkl")
    s3.pipe_file(stored, s3.cat_file(stored)[::-1])
    refused = live.cli("checkpoint", winner["trial_id"], "-o", "bad", code=1, **variables)
    assert "state.pkl has changed" in refused.stderr


def test_wrong_keys_and_a_mistyped_bucket_are_errors_of_the_settings(s3, live):
    for url, variables, cause in [
        ("s3://shared/team", bucket("shared", secret="wrong"), "refused access"),
        ("s3://shared/others", bucket("shared"), "refused access"),
        ("s3://shraed/team", bucket("shraed"), "s3://shraed/team"),
    ]:
        assert (
            cause
            in live.cli("serve", "--no-ray", code=1, RUNGWAY_STORAGE_URL=url, **variables).stderr
        )
    assert not s3.exists("shraed")


def test_a_table_a_prepared_input_and_a_replay_memory_live_in_buckets(s3, live):
    live.env |= {"AWS_ACCESS_KEY_ID": "admin", "AWS_SECRET_ACCESS_KEY": "admin"}
    live.env |= {"AWS_ENDPOINT_URL": ENDPOINT, "RUNGWAY_STORAGE_URL": "s3://shared/team"}
    live.env |= bucket("shared")
    s3.makedirs("datasets", exist_ok=True)
    for part in range(2):
        s3.pipe_file(f"datasets/t/{part}.parquet", customers(100, part).to_parquet())
    live.serve()
    recipe = {"model": "mlp", "data": "table", "data_file": "s3://datasets/t", "target": "churned"}
    common = {"max_steps": 3, "limits": {"trials": 1}, "mode": "max"}
    table = live.submit(
        "import pandas\ndef held(params): return pandas.read_parquet('raw/0.parquet')",
        trial={"recipe": recipe | {"validation_file": "held"}},
        inputs={"raw": "s3://datasets/t", "held": {"function": "train:held"}},
        **common | {"metric": "val_accuracy", "space": {"lr": 0.03}},
    )
    agent = live.submit(
        trial={"recipe": {"name": "apex", "env": "CartPole-v1", "frames": 2000, "episodes": 1}},
        **common | {"metric": "return", "space": {"samples_per_insert": 0.1, "replay_size": 9000}},
    )
    assert live.ended(table)["state"] == "finished" and live.leaders(table)[0]["value"] > 0.8
    assert live.ended(agent)["state"] == "finished"
    live.cli("extend", agent, "--max-steps", 4, "--wait")
    (folder,) = s3.glob(f"shared/team/checkpoints/{agent}/*step4")
    assert [each["outcome"] for each in live.get(f"/trials/{agent}-0")["attempts"]][
        -1
    ] == "completed"
    sizes = json.loads(s3.cat_file(f"{folder}/.rungway-checksums.json"))
    assert len(s3.ls(f"{folder}/.rungway-segments")) > 10
    assert all(s3.size(f"{folder}/{name}") == size for name, (size, _) in sizes.items())
    live.cli("checkpoint", f"{agent}-0", "-o", "best")
    assert not (live.folder / "best/.rungway-segments").exists()


def test_each_server_that_one_process_starts_is_reached_in_its_own_network(s3, tmp_path):
    with s3_server(tmp_path) as second:
        second.pipe_file("shared/second", b"2")
        assert second.exists("shared/second") and not s3.exists("shared/second")
        assert list(tmp_path.glob("*.sock"))
