"""A worker's share of a GPU, and what one trial leaves there for the next."""

import gc
import json

import pretend_gpu
import pytest
import torch
from live import Live

from rungway.trainers.common.device_errors import out_of_memory_facts
from rungway.trainers.common.memory import device_share, is_out_of_memory
from rungway.trainers.process import gpu as workers_gpu
from rungway.trainers.process import gpu_binding
from rungway.trainers.process.energy import EnergyShare
from rungway.trainers.process.meter import Meter

MIB = 2**20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_a_fraction_is_held_to_its_share(gpu, tmp_path, monkeypatch):
    for name in ("PYTHONPATH", gpu_binding.VARIABLE):  # They are put back after the test.
        monkeypatch.setenv(name, "")
    try:
        workers_gpu.claim(0.02, tmp_path, ranks=1)
        with workers_gpu.loading(0.02):
            share = device_share(0.02)
        gc.collect(), workers_gpu.release()  # What earlier tests left counts against the share.
        allocate(share // 8)
        with pytest.raises(torch.OutOfMemoryError) as raised:
            allocate(share + 64 * MIB)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    facts = out_of_memory_facts(raised.value, 0.02)
    assert is_out_of_memory(raised.value)
    assert facts.get("share_bytes") == pytest.approx(share, rel=0.01), (facts, raised.value)
    if gpu.is_real:  # Only the real allocator's message has the figures.
        assert facts.get("is_over_share"), (facts, raised.value)


def test_a_trial_finds_the_last_ones_memory_freed_and_has_its_own_peak(gpu, tmp_path):
    torch.cuda.init()
    gc.collect()
    assert workers_gpu.release() is None
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    meter = Meter(EnergyShare([], tmp_path))
    meter.begin(0), meter.hand_gpu_to(0)
    held = allocate(256 * MIB)
    meter.begin(0)  # It is promoted in place.
    assert meter.take_usage()["peak_gpu_memory"] >= 256 * MIB
    meter.begin(1)
    meter.add_usage({"peak_gpu_memory": 256 * MIB}, 0)  # Another rank is unwinding too.
    assert "peak_gpu_memory" not in meter.take_usage()
    del held
    assert workers_gpu.release() is None
    assert torch.cuda.memory_reserved() <= reserved
    meter.hand_gpu_to(1)
    allocate(MIB)
    assert meter.take_usage()["peak_gpu_memory"] == pytest.approx(allocated + MIB, abs=MIB // 2)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    made = Live(
        tmp_path_factory.mktemp("served"),
        RAY_OVERRIDE_RESOURCES=json.dumps({"CPU": 2, "GPU": 2}),
        **pretend_gpu.environment(),
    )
    made.env.pop("CUDA_VISIBLE_DEVICES", None)
    made.serve()
    yield made
    made.close()


def trials_of(served, code, count, **changes):
    limits = {"trials": count, "concurrent": 1}
    id = served.submit(code, scheduler="full", max_steps=1, limits=limits, **changes)
    experiment, trials = served.ended(id), served.trials(id)
    assert [(each["state"], each["reason"]) for each in trials] == [("completed", None)] * count
    return experiment, [served.metrics(trial["id"])[1] for trial in trials]


@pytest.mark.slow
def test_a_warm_worker_keeps_its_share_and_none_of_its_largest_trial(served):
    code = """
    import os, torch

    def main(trial):
        cached, share = torch.cuda.memory_reserved(), torch.cuda.get_per_process_memory_fraction()
        torch.cuda.set_per_process_memory_fraction(1.0)
        cycle = [torch.empty(2**20 if trial.number else 2**26, dtype=torch.uint8, device="cuda")]
        cycle.append(cycle)
        for _ in trial.steps():
            trial.report(loss=cached, share=share, pid=os.getpid())
    """
    _, metrics = trials_of(served, code, 3, resources={"gpus": 0.25}, measure=["peak_gpu_memory"])
    assert {(m["loss"], m["share"], m["pid"]) for m in metrics} == {(0, 0.25, metrics[0]["pid"])}
    assert [m["peak_gpu_memory"] for m in metrics] == [2**26, 2**20, 2**20]


@pytest.mark.slow
def test_each_rank_of_a_warm_gang_stays_on_its_gpu_and_groups_do_not_pile_up(served):
    code = """
    import os, torch
    from concurrent.futures import ThreadPoolExecutor

    def device():
        return torch.zeros(1, device="cuda").device.index

    at_import = device()

    def main(trial):
        own = int(os.environ["LOCAL_RANK"])
        assert (trial.device, own) == ("cuda", trial.rank)
        assert at_import == device() == ThreadPoolExecutor().submit(device).result() == own
        torch.cuda.set_device(1 - own)
        torch.distributed.new_group([0, 1])
        trial.report(loss=1, pid=os.getpid())
    """
    experiment, metrics = trials_of(served, code, 3, resources={"gpus": 1, "ranks": 2})
    assert metrics[0]["pid"] == metrics[1]["pid"] != metrics[2]["pid"]
    assert any("a process group open" in warning for warning in experiment["warnings"])
