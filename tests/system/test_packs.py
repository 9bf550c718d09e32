"""Packs and the data cache, in real workers."""

import collections
import contextlib

import psutil
import pytest
from live import eventually

NETS = """
import contextlib, glob, os, signal, time, torch

def load(params):
    with open(params["calls"], "a") as calls:
        calls.write("loaded\\n")
    inputs = torch.randn(40, 3)
    return [torch.utils.data.TensorDataset(inputs, inputs.sum(1))] * 2

def build(params):
    print("building with", params["lr"])
    built = f"{params['calls']}-{os.getpid()}-"  # A global that changes would end the pack.
    os.makedirs(f"{built}{params['lr']}", exist_ok=True)
    if len(glob.glob(built + "*")) == 3:  # By now it holds a pack, whichever trials it was given.
        while not os.path.exists(params["calls"] + "-seen"):
            time.sleep(0.05)
        with contextlib.suppress(FileExistsError):
            os.mkdir(params["calls"] + "-killed")
            os.kill(os.getpid(), signal.SIGKILL)
    return torch.nn.Linear(3, 1)
"""


def maps_the_cache(worker):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any("rungway-data" in mapped.path for mapped in worker.memory_maps())
    return False


def test_packs_share_one_copy_of_the_data_and_survive_a_kill(live):
    live.serve()
    space = {"lr": {"type": "choice", "values": [n / 1000 for n in range(1, 25)]}}
    spec = {
        "files": {"nets.py": NETS},
        "trial": {"recipe": {"model": "nets:build", "data": "nets:load", "loss": "mse"}},
        "space": space | {"calls": str(live.folder / "calls"), "batch_size": 8},
        "sampler": "grid",
        "scheduler": "full",
        "metric": "val_loss",
        "limits": {"retries": 0},
    }
    id = live.submit(**spec, pack=6)
    eventually(lambda: any(map(maps_the_cache, live.workers())))
    (live.folder / "calls-seen").touch()
    assert live.ended(id)["counts"]["completed"] == 24
    assert (live.folder / "calls").read_text() == "loaded\n"
    records = live.get(f"/experiments/{id}/records", history=True)["items"]
    outcomes = collections.Counter(a["outcome"] for record in records for a in record["attempts"])
    assert outcomes["lost"] > 1
    for record in records:
        assert [each["step"] for each in record["history"]] == list(range(1, 10))
        assert set(live.logs(record["id"]).splitlines()) == {
            f"building with {record['params']['lr']}"
        }
    spent = [attempt["usage"] for record in records for attempt in record["attempts"]]
    total = live.experiment(id)["usage"]
    assert sum(usage["cost"] for usage in spent) == pytest.approx(total["cost"])
    assert 0 < sum(usage.get("cpu_seconds", 0) for usage in spent) < total["cpu_seconds"]
    assert "Packing: up to 6 trials" in live.cli("status").stdout
