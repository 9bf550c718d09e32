"""Stores a home of finished and paused searches, with what the release itself makes of it.

Run it under Python 3.11, with the release on the path:

    git worktree add ../release COMMIT
    PYTHONPATH=../release/src:tests/support python tests/release/store_home.py COMMIT.tar.xz
"""

import json
import shutil
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from live import Live

import rungway

PROJECT = Path(__file__).with_name("project")
BASE = {
    "metric": "loss",
    "max_steps": 9,
    "space": {"lr": {"type": "float", "low": 0.01, "high": 0.2}},
    "sampler": "random",
    "env": {"PYTHONWARNINGS": "ignore"},
    "trial": {"function": "plain:main"},
    "limits": {"trials": 6, "concurrent": 1},
}
POPULATION = {"population": 3, "interval": 3, "mutate": "lr"}
SEARCHES = {
    "asha": {"keep_best": True},
    "pbt": {"scheduler": POPULATION | {"name": "pbt"}, "limits": {"concurrent": 1}},
    "league": {
        "metric": None,
        "trial": {"function": "plain:member"},
        "scheduler": POPULATION | {"name": "league"},
        "limits": {"concurrent": 1},
    },
    "pack": {
        "metric": "val_loss",
        "max_steps": 27,
        "space": BASE["space"] | {"width": 4, "depth": 1, "optimizer": "sgd", "batch_size": 8},
        "trial": {"recipe": {"model": "mlp", "data": "digits", "precision": "float64"}},
        "scheduler": "full",
        "pack": 3,
        "limits": {"trials": 6},
    },
    "lightning": {"trial": {"function": "lit:main"}},
    "huggingface": {"trial": {"function": "hugging:main"}, "metric": "eval_loss"},
    "sent": {},
}


class Tally:
    total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def sent(trial):
    trial.track(tally=(tally := Tally()))
    for _ in trial.steps():
        time.sleep(0.05)
        tally.total -= trial.params["lr"]
        trial.report(loss=tally.total)


def submit(client, kind, state):
    spec = BASE | SEARCHES[kind] | {"name": f"{state} {kind}"}
    id = client.submit(spec, sent if kind == "sent" else None, folder=PROJECT)["id"]
    if state == "paused":
        while client.experiment(id)["steps"] < (5 if kind != "pbt" else 14):
            time.sleep(0.01)
        client.pause(id)
        while client.experiment(id)["counts"]["running"]:
            time.sleep(0.05)
    else:
        client.wait(id)
    assert client.experiment(id)["state"] == state
    return id


def shown(client, id):
    return {
        "experiment": client.experiment(id),
        "records": list(client.records(id, history=True)),
        "leaderboard": client.leaderboard(id),
    }


def go_on(client, experiment):
    if experiment["state"] == "paused":
        client.resume(experiment["id"])
    else:
        limits = {"steps": 999} if "population" in experiment["spec"]["scheduler"] else {}
        client.amend(experiment["id"], limits=limits or {"trials": 9})
    return client.wait(experiment["id"], 200)


def main(folder, target):
    live = Live(folder)
    live.serve()
    client = rungway.Client(live.service()["url"], (live.home / "token").read_text())
    ids = [submit(client, kind, "paused") for kind in SEARCHES]
    ids += [submit(client, kind, "finished") for kind in ("asha", "pbt", "league", "pack")]
    before = [shown(client, id) for id in ids]
    live.close()
    stored = folder / "stored"
    left_out = shutil.ignore_patterns("*.log", "ray", "scratch", "token", "profiles")
    shutil.copytree(live.home, stored / "home", ignore=left_out)

    live.serve()
    client = rungway.Client(live.service()["url"], (live.home / "token").read_text())
    after = [shown(client, go_on(client, each["experiment"])["id"]) for each in before]
    live.close()
    for name, content in {"before": before, "after": after}.items():
        text = json.dumps(content).replace(str(live.home), "HOME")
        (stored / f"{name}.json").write_text(text)
    with tarfile.open(target, "w:xz") as archive:
        for path in stored.iterdir():
            archive.add(path, path.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        main(Path(scratch), sys.argv[1])
