"""Real workers with large, slow and damaged checkpoints, and with packages of their own."""

import time
import zipfile
from pathlib import Path

from live import eventually

# A checkpoint is synced only once the test, or a later trial, has made the file `gate`.
GATED = """
    import os
    import pathlib
    import time

    import numpy

    class Weights:
        def __init__(self, size):
            self.values = numpy.zeros(size, numpy.uint8)

        def state_dict(self):
            return {"values": self.values}

        def load_state_dict(self, state):
            self.values = state["values"]

    def fsync(descriptor, real=os.fsync):
        while os.path.isfile(descriptor) and not os.path.exists(os.environ["GATE"]):
            time.sleep(0.05)
        real(descriptor)

    os.fsync = fsync

    def main(trial):
        weights = Weights(trial.params["size"])
        trial.track(weights=weights)
        for step in trial.steps():
            pathlib.Path(f"{os.environ['GATE']}-{trial.number}-{step}").touch()
            weights.values += 1
            trial.report(loss=trial.params["x"] + 1 / step, total=weights.values.mean())
"""
UNIT = {"type": "float", "low": 0, "high": 1}
LARGE = 40_000_000


def submit(served, gate, size, **changes):
    space, env = {"x": UNIT, "size": size}, {"GATE": str(gate)}
    whole_node = {"cpus": eventually(lambda: served.get("/cluster")["nodes"])[0]["cpus"]}
    return served.submit(GATED, space=space, env=env, resources=whole_node, **changes)


def assert_whole(served, id):
    assert served.ended(id)["state"] == "finished"
    for record in served.get(f"/experiments/{id}/records", history=True)["items"]:
        assert all(each["metrics"]["total"] == each["step"] for each in record["history"])
        assert "lost" not in [attempt["outcome"] for attempt in record["attempts"]]


def test_the_next_trial_trains_while_a_rung_waits_for_its_checkpoint(served, tmp_path):
    id = submit(served, gate := tmp_path / "gate", LARGE, limits={"trials": 6})
    eventually(Path(f"{gate}-1-1").exists)
    assert [(t["state"], t["step"]) for t in served.trials(id)] == [("running", 0)] * 2
    gate.touch()
    assert_whole(served, id)
    assert served.experiment(id)["warnings"] == []


def test_training_goes_on_while_a_step_is_written(served, tmp_path):
    changes = {"scheduler": "full", "keep_best": True, "limits": {"trials": 1}}
    id = submit(served, gate := tmp_path / "gate", LARGE, **changes)
    eventually(Path(f"{gate}-0-2").exists)
    assert served.trials(id)[0]["step"] == 0
    gate.touch()
    assert_whole(served, id)


def test_a_slow_disk_costs_no_lease(served, tmp_path):
    id = submit(served, gate := tmp_path / "gate", 10, limits={"trials": 3, "retries": 0})
    eventually(lambda: "storage is slow" in (served.experiment(id)["reason"] or ""))
    waited = served.experiment(id)["seconds"]
    time.sleep(9)  # over two leases
    assert served.experiment(id)["seconds"] < waited + 2
    gate.touch()
    assert_whole(served, id)


def test_a_damaged_checkpoint_trains_again_and_is_not_handed_out(served, tmp_path):
    (gate := tmp_path / "gate").touch()
    id = submit(served, gate, 1000, limits={"trials": 3})
    assert_whole(served, id)
    winner = served.leaders(id)[0]["trial_id"]
    weights = Path(served.get(f"/trials/{winner}")["checkpoint_url"], "weights.pkl")
    weights.write_bytes(weights.read_bytes().replace(b"\x09" * 20, b"\x07" * 20))
    assert "weights.pkl has changed" in served.cli("checkpoint", winner, code=1).stderr
    served.cli("extend", id, "--max-steps", 27)
    assert_whole(served, id)
    assert served.leaders(id)[0]["step"] == 27
    assert any("was damaged" in warning for warning in served.experiment(id)["warnings"])
    served.cli("checkpoint", winner)


def wheel(folder, name, version, requires=()):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as file:
        info, needs = (
            f"{name}-{version}.dist-info",
            "".join(f"Requires-Dist: {n}\n" for n in requires),
        )
        file.writestr(f"{name}.py", f"VERSION = {version}\n")
        file.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        )
        file.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        file.writestr(f"{info}/RECORD", "")


def test_packages_are_installed_once_beside_the_workers_own(served, tmp_path):
    # NumPy is reused, and the workers' hypothesis is too old.
    wheel(tmp_path, "projectlib", 2, ["helperlib", "numpy", "hypothesis>=900"])
    wheel(tmp_path, "helperlib", 3), wheel(tmp_path, "hypothesis", 900)
    env = {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    total = "projectlib.VERSION + helperlib.VERSION + hypothesis.VERSION"
    code = f"import projectlib, helperlib, hypothesis\ndef main(trial): trial.report(loss={total})"
    common = {"env": env, "max_steps": 1, "limits": {"trials": 4}}
    id = served.submit(code, packages=["projectlib>=2", "numpy"], **common)
    assert served.ended(id)["state"] == "finished" and served.leaders(id)[0]["value"] == 905

    for file in tmp_path.glob("*.whl"):
        file.unlink()
    printing = "import projectlib; print('loss', projectlib.VERSION)"
    trial = {"command": ["python", "-c", printing], "metrics": {"loss": r"loss (\d+)"}}
    id = served.submit(packages=["projectlib>=2"], trial=trial, **common)
    assert served.ended(id)["state"] == "finished" and served.leaders(id)[0]["value"] == 2

    failed = served.ended(served.submit(code, packages=["nosuchlib"], **common))
    assert failed["state"] == "failed" and "nosuchlib was not found" in failed["reason"]
