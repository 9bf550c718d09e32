"""The meter, the energy counters and the cores, against real processes and stand-in devices."""

import contextlib
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st
from local import Local
from powercap import Powercap

from rungway.trainers.common.spec import ResourcesView
from rungway.trainers.process.energy import EnergyCounter, EnergyShare, counters_for, rapl_counters
from rungway.trainers.process.meter import Meter
from rungway.trainers.worker.cores import Cores, NoSuchCores, pool_for

BURN = "import time\nblock = b'x' * 2**28\nwhile time.process_time() < 0.5: pass\nprint()\ninput()"


@pytest.fixture(scope="module")
def pids():
    with contextlib.ExitStack() as cleanup:
        waiters = (subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in range(3))
        yield [cleanup.enter_context(waiter).pid for waiter in waiters]


def test_a_childs_time_and_memory_count_once_while_it_lives_and_after(tmp_path):
    meter = Meter(EnergyShare([], tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    meter.begin()
    before, own = meter.take_usage(), time.process_time()
    with subprocess.Popen([sys.executable, "-c", BURN], **pipes) as child:
        child.stdout.readline()
        readings = [meter.take_usage()]
        while readings[-1]["peak_memory"] < before["peak_memory"] + 2**27:  # until its next scan
            time.sleep(0.05)
            readings.append(meter.take_usage())
        child.communicate(b"\n")
    readings.append(meter.take_usage())
    of_child = sum(take_usage["cpu_seconds"] for take_usage in readings) - (
        time.process_time() - own
    )
    assert 0.45 < of_child < 0.9 and "energy" not in readings[-1]


def test_a_job_does_not_inherit_the_peak_of_the_one_before(tmp_path):
    meter = Meter(EnergyShare([], tmp_path))
    meter.begin()
    assert len(b"x" * 2**28)
    peak = meter.take_usage()["peak_memory"]
    meter.begin()
    assert meter.take_usage()["peak_memory"] < peak - 2**27


@given(turns=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 99)), max_size=20))
def test_the_parts_of_a_device_add_up_to_the_whole(tmp_path_factory, pids, turns):
    folder, device = tmp_path_factory.mktemp("node"), SimpleNamespace(joules=0)
    shares = [
        EnergyShare([EnergyCounter("d", lambda: device.joules % 100, 1, 100, share)], folder, pid)
        for share, pid in zip((0.25, 0.25, 0.5), pids, strict=True)
    ]
    parts = [share.take(stays_busy=True) for share in shares]
    for who, joules in turns:
        device.joules += joules
        parts[who] += shares[who].take(stays_busy=True)
    parts = [part + share.take(stays_busy=False) for part, share in zip(parts, shares, strict=True)]
    assert parts == pytest.approx([device.joules / 4, device.joules / 4, device.joules / 2])


def test_rapl_counts_packages_and_memory_once_and_a_dead_holder_gets_nothing(tmp_path):
    zones = Powercap(tmp_path / "powercap")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        EnergyShare(rapl_counters(zones.folder, 1), tmp_path, other.pid).take(stays_busy=True)
    share = EnergyShare(rapl_counters(zones.folder, 1), tmp_path)
    assert share.take(stays_busy=True) == 0
    zones.set(package=10, core=7, dram=2, psys=50)
    assert share.take(stays_busy=True) == pytest.approx(12)
    (zones.folder / "intel-rapl:0/energy_uj").unlink()
    assert share.take(stays_busy=True) is None
    assert rapl_counters(zones.folder, 1) == []


def test_a_gpu_that_cannot_be_read_leaves_energy_absent(tmp_path, monkeypatch):
    launch, resources = {"devices": "99"}, ResourcesView(cpus=1, gpus=0.5)
    launch["powercap_dir"] = str(Powercap(tmp_path / "powercap").folder)
    assert counters_for(launch, resources) == []
    millijoules = iter([0, 1000, 4500])
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", "GPU-{}".format)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: next(millijoules))
    share = EnergyShare(counters_for(launch, resources), tmp_path)
    assert [share.take(stays_busy=True) for _ in range(2)] == [0, 3.5]


def test_exclusive_cores_are_taken_from_the_others_and_given_back(tmp_path, pids):
    pool = set(sorted(os.sched_getaffinity(0))[:2])
    if len(pool) < 2:
        pytest.skip("needs two cores")
    plain, timed, wide = (Cores(tmp_path, pid, pool, n) for n, pid in enumerate(pids))
    assert plain.take() and timed.take() and not wide.take()
    assert sorted(core for pid in pids[:2] for core in os.sched_getaffinity(pid)) == sorted(pool)
    timed.leave()
    assert os.sched_getaffinity(pids[0]) == pool
    assert wide.take()


def test_an_affinity_is_a_list_or_a_numa_node():
    first = min(os.sched_getaffinity(0))
    assert pool_for(f"{first}-{first},9999", 1) == {first}
    for affinity, needed in ((str(first), 2), ("numa:9999", 1)):
        with pytest.raises(NoSuchCores, match=f"affinity {affinity} has"):
            pool_for(affinity, needed)


def test_measuring_a_recipes_model_does_not_change_its_training(tmp_path):
    def trained(name, **changes):
        (tmp_path / name).mkdir()
        params = {"width": 8, "depth": 1, "dropout": 0.3, "batch_size": 512}
        recipe = {"trial": {"recipe": {"model": "mlp", "data": "digits"}}, "metric": "val_loss"}
        return Local(tmp_path / name, params=params, **recipe, **changes).train(1, 2)[2]

    plain = trained("plain")
    timed = trained("timed", measure=["latency_ms", "throughput", "model_bytes"])
    assert timed.items() > plain.items()
    assert timed["model_bytes"] == 4 * (64 * 8 + 8 + 8 * 10 + 10)
    assert timed["latency_ms"] > 0 and timed["throughput"] > 0
