"""`rungway doctor` on a device: its checks one by one, and then the whole command."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rungway.common import doctor
from rungway.common.storage import open_storage
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.doctor import devices, links
from rungway.trainers.doctor.node import NodeChecks
from rungway.trainers.packs import verification


def names(checks, status):
    return {check["name"] for check in checks if check["status"] == status}


@pytest.mark.slow
def test_a_nodes_checks_pass_and_record_the_pack(gpu, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if not gpu.is_real:  # Triton needs a real driver, so the device is made too old for it.
        monkeypatch.setattr(devices, "_OLDEST_FOR_TRITON", (99, 0))
    storage = open_storage(str(tmp_path))
    storage.write("d/service/sample", doctor.sample_content("service"))
    params = {"has_storage": True, "storage": storage.url, "folder": "d", "node": "a"}
    trial = SimpleNamespace(gpus=1, device="cuda", seed=1, data_seed=2, params=params)
    checks = list(NodeChecks(trial, lambda function, *arguments: function(*arguments)))
    shown = json.dumps(checks, indent=1)
    assert {"driver", "device 0", "paused trial", "pack"} <= names(checks, "passed"), shown
    assert names(checks, "skipped") == (set() if gpu.is_real else {"triton"}), shown
    assert not names(checks, "failed"), shown
    assert verification.is_recorded(Profiles(storage), torch.device("cuda"))


def test_a_device_that_computes_wrongly_or_has_no_kernels_fails(gpu, monkeypatch):
    def mm(left, right, right_one=torch.mm):
        return right_one(left, right) + int(left.is_cuda)

    monkeypatch.setattr(torch, "mm", mm)
    assert "differs from the CPU's by 1" in devices.check_device(0)["detail"]
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50"])
    check = devices.check_device(0)
    assert "has no kernels" in check["detail"] and "install a build" in check["fix"]


def test_the_links_are_checked_on_the_device_and_a_wrong_sum_is_noticed(gpu, monkeypatch):
    monkeypatch.setitem(links._MESSAGE_BYTES, "cuda", 4096)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert links.check_links(torch.device("cuda"))["status"] == "passed"
        monkeypatch.setattr(dist, "all_reduce", lambda tensor, *_: tensor.view(-1)[:1].add_(1))
        with pytest.raises(RuntimeError, match="1 wrong sums of 1024"):
            links.check_links(torch.device("cuda"))
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.real_gpu
def test_the_whole_command_passes_on_a_real_device(live):
    out, err = live.start("doctor", "--json").communicate(timeout=480)
    print(out, err)
    found = json.loads(out)
    assert found["state"] == "passed", [c for c in found["checks"] if c["status"] == "failed"]
    assert {"driver", "triton", "pack", "two-rank layout"} <= names(found["checks"], "passed")
