"""Ray is told that it has GPUs, so these test their assignment and no device."""

from collections import Counter

from live import eventually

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


def devices_of(live, id):
    """How many of an experiment's ranks each GPU has."""
    holders = [each for node in live.get("/cluster")["nodes"] for each in node["holders"]]
    own = [each for each in holders if each["experiment_id"] == id and not each["is_leaving"]]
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


def test_the_ranks_of_a_gang_get_a_gpu_each(live):
    live.env["CUDA_VISIBLE_DEVICES"] = ",".join(SLICES)
    live.serve()
    resources = {"gpus": 0.5, "cpus": 0.1, "ranks": 3}
    id = live.submit(trial=HOLD, resources=resources, limits={"trials": 1})
    eventually(lambda: devices_of(live, id).total() == 3)
    assert len(devices_of(live, id)) == 3
