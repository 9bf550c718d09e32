"""Which GPU a worker's code gets. Torch's own `torch.cuda` runs on a model of CUDA's runtime."""

import json
import os
import subprocess
import sys

import pytest
import torch
from specs import spec

from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.process import gpu
from rungway.trainers.process.environment import trial_environment

# As the installation's own `sitecustomize`, it also shows that Rungway's does not hide that.
RUNTIME = """
import threading, torch

thread, limits = threading.local(), {}
torch.cuda._cudart, torch.cuda._queued_calls[:2] = object(), []
torch.cuda.is_available = lambda: True
torch._C._cuda_init = lambda: None
torch._C._cuda_getDeviceCount = lambda: 4
torch._C._cuda_getDevice = lambda: getattr(thread, "device", 0)
torch._C._cuda_setDevice = lambda at: (torch.cuda.init(), setattr(thread, "device", at))
torch._C._cuda_setMemoryFraction = lambda fraction, at: limits.update({at: fraction})
torch.seen = lambda: [torch.cuda.current_device(), limits.get(torch.cuda.current_device(), 1)]
"""
WORKER = """
import json, pathlib, subprocess, sys, torch
from concurrent.futures import ThreadPoolExecutor
from rungway.trainers.process import gpu

gpus = float(sys.argv[1])
gpu.claim(gpus, pathlib.Path(), ranks=4)
with gpu.loading(gpus):
    seen = {"thread": ThreadPoolExecutor().submit(torch.seen).result(), "import": torch.seen()}
child = [sys.executable, "-c", "import torch; print(torch.seen())"]
print(json.dumps(seen | {"child": json.loads(subprocess.check_output(child))}))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "devices", "index"), [(1, "4,5,6,7", 2), (0.25, "6", 0)])
def test_imports_threads_and_children_get_the_ranks_gpu_and_share(tmp_path, gpus, devices, index):
    (tmp_path / "sitecustomize.py").write_text(RUNTIME)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": devices, "LOCAL_RANK": str(index)}
    command = [sys.executable, "-c", WORKER, str(gpus)]
    seen = json.loads(subprocess.check_output(command, env=os.environ | env, cwd=tmp_path))
    assert seen == {place: [index, gpus] for place in ("thread", "import", "child")}


@pytest.mark.parametrize("code", ["pass", "raise AssertionError('not compiled with CUDA')"])
def test_code_whose_torch_sees_no_gpu_is_refused(monkeypatch, code):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("jax", "keras", "tensorflow"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(LoadError, match=r"resources\.gpus is 0\.5, but torch .* sees no GPU"):  # noqa: SIM117
        with gpu.loading(0.5):
            exec(code)


def test_code_that_takes_another_workers_gpu_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(LoadError, match="to '0', but this worker was given '3'"), gpu.loading(1):
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"


def test_the_settings_of_gpu_libraries_and_compilers_reach_a_trial():
    names = (
        *("NCCL_IB_HCA", "TORCH_NCCL_ASYNC_ERROR_HANDLING", "FI_PROVIDER", "UCX_TLS", "CC", "CXX"),
        *("CUBLAS_WORKSPACE_CONFIG", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CPATH"),
        *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDNN_LOGLEVEL_DBG", "OFI_NCCL_PROTOCOL"),
    )
    own = dict.fromkeys(names, "mine")
    env = trial_environment(WorkerSpec.of(spec(resources={"gpus": 0.5}).as_json()), own)
    assert env.items() >= (own | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).items()
    assert env["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
