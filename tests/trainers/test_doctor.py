"""The checks of one node, each with a planted failure."""

import os
import shutil
import sys
import sysconfig
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from rungway.common import doctor
from rungway.common.storage import open_storage
from rungway.trainers.common import randomness
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.doctor import devices, host, storage, training
from rungway.trainers.doctor.isolation import CallFailed, Isolation
from rungway.trainers.doctor.node import NodeChecks
from rungway.trainers.packs import verification

OLD = devices.Driver("535.104", (12, 2), 1)


def assert_failed(check, detail, fix=None):
    assert check["status"] == "failed" and detail in check["detail"], check
    assert fix is None or fix in check["fix"], check


@pytest.fixture
def machine(monkeypatch):
    """Set what the driver and torch say."""

    def build(driver, cuda, devices_seen=0):
        def read():
            if isinstance(driver, int):
                raise pynvml.NVMLError(driver)
            return driver

        monkeypatch.setattr(devices, "_read_driver", read)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: devices_seen > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: devices_seen)

    return build


@pytest.mark.parametrize(
    ("driver", "cuda", "seen", "detail", "fix"),
    [
        (OLD, "13.0", 0, "535.104 (up to CUDA 12.2) is too old", "580 or later"),
        (OLD, None, 0, "is a CPU build", "torch for CUDA 12"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "13.0", 0, "no driver answers", "--gpus all"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "13.0", 0, "mismatch", "reboot"),
        (OLD, "12.6", 1, "offers 2 GPUs, but torch sees 1", "--num-gpus"),
    ],
)
def test_a_driver_that_torch_cannot_use_is_explained(machine, driver, cuda, seen, detail, fix):
    machine(driver, cuda, seen)
    assert_failed(devices.check_driver(2), detail, fix)


def test_an_old_driver_that_works_passes_and_a_hidden_gpu_is_named(machine):
    machine(OLD, "12.8", 2)
    assert devices.check_driver(2) == "driver 535.104 (up to CUDA 12.2) runs torch's CUDA 12.8"
    hidden = devices.check_driver(0)
    assert hidden["status"] == "skipped" and "none of this node's 1 GPUs" in hidden["detail"]


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", False),
        ((8, 9), "sm_75 sm_80 sm_90", True),
        ((8, 0), "sm_86", False),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_90 compute_90", True),
        ((10, 3), "sm_100a", False),
        ((10, 3), "sm_100f", True),
        ((9, 4), "gfx90a gfx942", True),
    ],
)
def test_which_builds_have_kernels_for_a_device(capability, built, runs):
    assert devices.has_kernels(capability, built.split()) is runs


def test_a_missing_torch_fails_only_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    assert_failed(host.check_torch(0), "older", "torch>=2.11")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_failed(host.check_torch(1), "not installed", "pip install torch")
    assert host.check_torch(0)["status"] == "skipped"


def test_a_compiler_must_exist_and_work_and_have_headers(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "false")
    assert_failed(host.check_compiler(), "false cannot build")
    with monkeypatch.context() as patch:
        patch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
        assert_failed(host.check_compiler(), "has no Python.h")
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_failed(host.check_compiler(), "no gcc or clang")


def test_dockers_default_shared_memory_is_too_small(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    assert_failed(host.check_shared_memory(), "has 64 MiB free")


def test_a_storage_must_be_shared_with_the_service_and_the_other_nodes(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "_LAG_SECONDS", 0)
    url = str(tmp_path)
    assert_failed(storage.check_node(url, "d", "a"), "does not see what the service wrote")
    assert not list(tmp_path.iterdir())
    open_storage(url).write("d/service/sample", doctor.sample_content("service"))
    assert "each other's files" in storage.check_node(url, "d", "a")
    open_storage(url).write("d/b/sample", doctor.sample_content("b")[:-1])
    trial = SimpleNamespace(params={"storage": url, "folder": "d", "writers": ["a", "b"]})
    with pytest.raises(OSError, match="does not see what node b wrote"):
        storage.main(trial)


@pytest.mark.parametrize("loss", [1.001, "NaN"])
def test_a_loss_that_differs_is_a_failure(loss):
    plain = [{"train_loss": 2, "val_loss": 1}] * 2
    found = [plain[0], {"train_loss": 2, "val_loss": loss}]
    assert_failed(doctor.compare("n", "it", found, plain), "at step 2")
    assert_failed(doctor.compare("n", "it", plain[:1], plain), "1 steps, not 2")


@pytest.mark.slow
def test_a_pause_that_loses_the_generators_is_noticed(monkeypatch):
    monkeypatch.setattr(randomness, "restore", lambda *_: None)
    assert_failed(training.check_pause("cpu", 1, 2), "at step 2")


def test_a_wrong_pack_withdraws_the_record(monkeypatch, tmp_path):
    profiles, cpu = Profiles(open_storage(str(tmp_path))), torch.device("cpu")
    verification.record(profiles, cpu)
    monkeypatch.setattr(verification, "differences", lambda _: ["the weights differ"])
    assert_failed(training.check_packs([], str(tmp_path)), "the weights differ")
    assert not verification.is_recorded(profiles, cpu)


def test_a_crash_a_hang_and_an_error_each_cost_one_call():
    isolation = Isolation(seconds=60)
    assert isolation.call(os.getpid) == isolation.call(os.getpid) != os.getpid()
    with pytest.raises(CallFailed, match="ended by signal 6"):
        isolation.call(os.abort)
    with pytest.raises(CallFailed, match="ValueError: invalid literal"):
        isolation.call(int, "x")
    hanging = isolation.call(os.getpid)
    isolation._seconds = 0.1
    with pytest.raises(CallFailed, match="it hung"):
        isolation.call(time.sleep, 1000)
    with pytest.raises(ProcessLookupError):
        os.kill(hanging, 0)


def test_a_device_that_crashes_loses_no_check_that_can_do_without_it(monkeypatch):
    def call(_, function, *arguments):
        if (function, arguments) == ("devices:check_device", (1,)):
            raise CallFailed("its process was ended by signal 11")
        return str(arguments)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    params = {"has_storage": True, "storage": "url", "folder": "d", "node": "a"}
    trial = SimpleNamespace(gpus=3, device="cuda", seed=1, data_seed=2, params=params)
    checks = {check["name"]: check for check in NodeChecks(trial, call)}
    assert_failed(checks.pop("device 5"), "signal 11", "nvidia-smi")
    assert {check["status"] for check in checks.values()} == {"passed"}
    assert "device 6" in checks and checks["pack"]["detail"] == "([0, 2], 'url')"


def test_each_mig_slice_is_checked_in_a_process_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    params = {"has_storage": False}
    trial = SimpleNamespace(gpus=2, device="cuda", seed=1, data_seed=2, params=params)
    calls = {c["name"]: c["detail"] for c in NodeChecks(trial, lambda _, *call: str(call))}
    assert calls["driver"] == "('devices:check_driver', 1)"
    assert calls["device MIG-b"] == "('devices:check_slice', 'MIG-b')"
    monkeypatch.setattr(Isolation, "call", lambda *_: os.environ["CUDA_VISIBLE_DEVICES"])
    assert devices.check_slice("MIG-b") == "MIG-b"
