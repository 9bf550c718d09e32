"""Ray is told that it has GPUs, so these test their assignment and no device."""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from live import eventually
from postgres import free_port

from rungway.common.settings import read_settings
from rungway.service.cluster.cluster import driver_environment

SLICES = ["MIG-d", "MIG-a", "MIG-c", "MIG-b"]
HOLD = {"command": ["sleep", "600"]}
PAUSABLE = """
    import time
    def main(trial):
        (trial.checkpoint_dir / "state").touch()
        for step in trial.steps():
            time.sleep(0.2)
            trial.report(loss=1)
"""


def holders_of(live, id):
    nodes = live.get("/cluster")["nodes"]
    holders = [(node["id"], each) for node in nodes for each in node["holders"]]
    return [(node, each) for node, each in holders if each["experiment_id"] == id]


def devices_of(live, id):
    """How many of an experiment's ranks each GPU has."""
    own = [each for _, each in holders_of(live, id) if not each["is_leaving"]]
    return Counter(device for each in own for device in each["devices"])


def test_fractions_are_spread_over_mig_slices_and_packed_while_whole_ones_are_wanted(live):
    live.env["CUDA_VISIBLE_DEVICES"] = ",".join(SLICES)
    live.serve()
    fractions = live.submit(
        PAUSABLE,
        resources={"gpus": 0.25, "cpus": 0.1},
        scheduler="full",
        max_steps=10_000,
        limits={"trials": 4},
    )
    eventually(lambda: devices_of(live, fractions).total() == 4)
    assert devices_of(live, fractions) == Counter(SLICES)
    eventually(lambda: len(live.workers()) == 4)
    seen = [each.environ()["CUDA_VISIBLE_DEVICES"] for each in live.workers()]
    assert sorted(seen) == sorted(SLICES)

    whole = live.submit(trial=HOLD, resources={"gpus": 1, "cpus": 0.1}, limits={"trials": 2})
    eventually(
        lambda: (len(devices_of(live, whole)), devices_of(live, fractions).total()) == (2, 4)
    )
    assert not devices_of(live, whole) & devices_of(live, fractions)

    live.cli("cancel", whole)
    eventually(lambda: devices_of(live, fractions) == Counter(SLICES))


def test_a_trial_that_another_program_crowds_out_is_tried_again_on_another_gpu(live):
    live.env["CUDA_VISIBLE_DEVICES"] = ",".join(SLICES)
    live.serve()
    code = """
        import os
        def main(trial):
            if os.environ["CUDA_VISIBLE_DEVICES"] == "MIG-d":
                raise RuntimeError(
                    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
                    "16.00 GiB of which 1.00 GiB is free. Process 7 has 14.00 GiB memory in use. "
                    "Process 8 has 1.00 GiB memory in use. Of the allocated memory 512.00 MiB is "
                    "allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
                )
            trial.report(loss=1)
    """
    id = live.submit(code, resources={"gpus": 1}, limits={"trials": 1, "retries": 0})
    assert live.ended(id)["state"] == "finished"
    attempts = live.get(f"/trials/{id}-0")["attempts"]
    assert [each["outcome"] for each in attempts] == ["interrupted", "completed"]


def test_a_gang_on_an_outside_ray_is_spread_leaves_the_rest_free_and_is_adopted(live):
    port = free_port()
    home = {"RUNGWAY_HOME": str(live.folder / "head")}
    env = driver_environment(read_settings(home), live.env) | {"RAY_AUTH_TOKEN": "a" * 32}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        start = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=1", "--num-gpus=4"]
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        subprocess.run([*start, *head], env=env, check=True, start_new_session=True)
        live.env |= {name: value for name, value in env.items() if name.startswith("RAY_")}
        live.env["RAY_ADDRESS"] = env["RAY_ADDRESS"] = f"127.0.0.1:{port}"
        service = live.serve()
        resources = {"gpus": 0.5, "cpus": 0.1, "ranks": 3}
        id = live.submit(trial=HOLD, resources=resources, limits={"trials": 1})
        eventually(lambda: len(live.processes(named="sleep")) == 3)
        before = holders_of(live, id)
        assert len({(node, *holder["devices"]) for node, holder in before}) == 3

        # The placeholders are gone, so the fourth GPU is free for others, and only that one.
        other = (
            "import ray; ray.init(); "
            "groups = [ray.util.placement_group([{'GPU': 1}]) for _ in range(2)]; "
            "ray.wait([group.ready() for group in groups], timeout=60); "
            "assert sum(group.wait(1) for group in groups) == 1"
        )
        subprocess.run([sys.executable, "-c", other], env=env, check=True)

        service.kill()
        service.wait()
        live.serve()
        assert eventually(lambda: holders_of(live, id)) == before
        live.close()
