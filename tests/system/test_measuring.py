"""Tuning, planning and widening, as a user meets them, on real Ray."""

import json

import pytest
from live import Live

NETS = """
    import os, time, torch
    from torch import nn

    class Moody(nn.Tanh):
        def forward(self, x):
            if "RANK" not in os.environ:
                time.sleep(self.params["nap"])
            elif os.environ["RANK"] == "1" and not os.path.exists(self.params["starved"]):
                os.mkdir(self.params["starved"])
                torch.empty(2**50)
            return super().forward(x)

    def load(params):
        data = torch.utils.data.TensorDataset(torch.randn(20, 6), torch.arange(20) % 3)
        return data, data

    def build(params):
        moody = Moody()
        moody.params = params
        layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 3), moody
        return nn.Sequential(*layers)
"""
RECIPE = {
    "trial": {"recipe": {"model": "train:build", "data": "train:load", "precision": "float64"}},
    "metric": "val_loss",
    "max_steps": 20,
}
PLAIN = {"lr": 0.05, "batch_size": 8, "optimizer": "sgd", "nap": 0, "starved": "/"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    made = Live(tmp_path_factory.mktemp("served"), RUNGWAY_WIDEN_SECONDS="1")
    made.serve()
    yield made
    made.close()


@pytest.fixture(scope="module")
def one_process(served):
    id = served.submit(NETS, **RECIPE, space=PLAIN)
    served.ended(id)
    return {n: pytest.approx(m, abs=1e-10) for n, m in served.metrics(f"{id}-0").items()}


def test_tuning_reports_stores_a_profile_and_leaves_no_experiment(served):
    before = served.get("/experiments")["items"]
    done = served.cli("tune-collectives", "--ranks", "2", "--largest", "1KiB")
    for part in ("Hockney", "LogGP", "PLogP", "entropy tree", "quadtree of depth 4", ". gloo"):
        assert part in done.stdout
    assert "Stored" in done.stderr
    (file,) = (served.home / "files/profiles/collectives").iterdir()
    assert json.loads(file.read_text())["findings"]["sizes"] == [64, 128, 256, 512, 1024]
    assert served.get("/experiments")["items"] == before
    assert "do not fit" in served.cli("tune-collectives", "--cpus", "999", code=2).stderr


def test_the_last_trial_widens_and_gives_the_numbers_of_one_process(served, one_process):
    resources = {"ranks": {"min": 1, "max": 2}}
    spec = served.project(NETS, **RECIPE, space=PLAIN | {"nap": 0.3}, resources=resources)
    id = served.cli("submit", spec).stdout.strip()
    served.ended(id)
    attempts = served.get(f"/trials/{id}-0")["attempts"]
    wide = next(each for each in attempts if each["worker"] != attempts[0]["worker"])
    assert 0 < wide["start_step"] < wide["end_step"]
    assert served.metrics(f"{id}-0") == one_process

    chosen = served.cli("logs", id).stdout.partition("parallel: ")[2].partition(" (")[0]
    heading, first = served.cli("plan", spec).stdout.split("  parallel\n")
    assert "on 2 ranks" in heading and first.splitlines()[0].endswith(chosen)
    assert "Not microbatches" in first


def test_a_gang_goes_on_after_one_rank_runs_out_of_memory(served, one_process, tmp_path):
    space = PLAIN | {"starved": str(tmp_path / "starved")}
    id = served.submit(
        NETS, **RECIPE, space=space, resources={"ranks": 2}, limits={"trials": 1, "retries": 0}
    )
    (warning,) = served.ended(id)["warnings"]
    assert "out of memory" in warning and served.metrics(f"{id}-0") == one_process
