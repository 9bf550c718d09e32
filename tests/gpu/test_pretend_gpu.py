"""The pretend device catches planted faults. Where there is a real one, it must agree with it."""

import copy
import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pretend_gpu
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

MIXED = {
    "sum": lambda there, here: there + here,
    "product": lambda there, here: there @ here,
    "stack": lambda there, here: torch.stack([there.sum(), here.sum()]),
    "layer": lambda there, here: nn.Conv1d(4, 1, 1)(there),
    "class weights": lambda there, here: functional.cross_entropy(there, there.argmax(1), here[0]),
    "indices": lambda there, here: here[there.argmax(1)],
    "total on the host": lambda there, here: here.sum().add_(there.sum()),
    "new tensor": lambda there, here: there + torch.zeros(4, dtype=there.dtype),
    "generator": lambda there, here: there.normal_(generator=torch.Generator()),
    "numpy": lambda there, here: there.numpy(),
}
WAITS = {
    "item": lambda there, here: there.sum().item(),
    "bool": lambda there, here: bool(there.sum() > 0),
    "tolist": lambda there, here: there.tolist(),
    "cpu": lambda there, here: there.cpu(),
    "to": lambda there, here: here.to("cuda"),
    "copy_": lambda there, here: there.copy_(here),
    "literal": lambda there, here: torch.tensor([1.0], device="cuda"),
    "nonzero": lambda there, here: there.nonzero(),
    "mask": lambda there, here: there[there > 0],
    "stream": lambda there, here: torch.cuda.current_stream().synchronize(),
}


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("fault", MIXED)
def test_mixing_devices_raises(gpu, fault):
    with pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
        MIXED[fault](torch.ones(4, 4, device="cuda"), torch.ones(4, 4))


@pytest.mark.parametrize("fault", WAITS)
def test_a_wait_raises(gpu, fault):
    there, here = torch.ones(4, device="cuda"), torch.ones(4)
    with pytest.raises(RuntimeError, match=r"waited|synchronizing"), gpu.no_waits():
        WAITS[fault](there, here)


def test_faults_are_caught_in_threads_and_when_their_error_is_swallowed():
    with pretend_gpu.pretend() as gpu, ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="same device"):
            in_a_thread(lambda: torch.ones(2, device="cuda") + torch.ones(2))
        with pytest.raises(pretend_gpu.HostWaitError, match="not pinned"), gpu.no_waits():
            pool.submit(lambda: torch.ones(2).to("cuda", non_blocking=True)).exception()
    assert not torch.ones(1).is_cuda and "device" not in vars(torch.Tensor)


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["foreach", "fused"])
def test_a_sound_batch_makes_no_wait(gpu, options):
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cuda", init_scale=4.0, enabled=bool(options))
    rows = [(torch.randn(1, 4, 4), row % 3) for row in range(8)]
    first, second = DataLoader(rows, batch_size=4, pin_memory=True)

    def train(batch):
        inputs, labels = (tensor.to("cuda", non_blocking=True) for tensor in batch)
        with torch.autocast("cuda"):
            outputs = checkpoint(model, inputs, use_reentrant=False)
        errors = outputs.float() - functional.one_hot(labels, 3)
        scaler.scale(errors[:, 1:].square().mean() + errors.max(1).values.std()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return outputs

    train(first)
    before = model[0].weight.clone()
    with gpu.no_waits():
        outputs = train(second)
    assert outputs.dtype == torch.float16 and not torch.equal(model[0].weight, before)
    assert all(weight.grad.is_cuda for weight in model.parameters())


def test_a_module_follows_a_tensor_to_its_device(gpu):
    assert nn.Linear(1, 1).to(torch.ones(1, device="cuda")).weight.is_cuda


def test_a_gradient_returns_to_the_host(gpu):
    weight = torch.ones(2, requires_grad=True)
    weight.cuda().sum().backward()
    assert weight.grad.is_cpu and weight.grad.tolist() == [1, 1]


def test_copies_and_files_keep_the_device(gpu):
    there, file, places = torch.arange(3.0, device="cuda"), io.BytesIO(), []
    torch.save(there, file)

    def load(**options):
        return torch.load(io.BytesIO(file.getvalue()), **options)

    for same in (load(), copy.deepcopy(there), pickle.loads(pickle.dumps(there))):
        assert same.device == torch.device("cuda:0") and torch.equal(same, there)
    assert load(map_location=lambda storage, place: places.append(place) or storage).is_cpu
    assert places == ["cuda:0"]


def test_a_device_draws_from_its_own_generator(gpu):
    def draws():
        ones = torch.ones(64, device="cuda")
        made = torch.rand(64, device="cuda"), torch.randn_like(ones), functional.dropout(ones)
        return torch.stack([*made, torch.randint(9, (64,), device="cuda"), torch.poisson(ones)])

    torch.manual_seed(1)
    host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = draws(), draws()
    torch.cuda.set_rng_state(device)
    assert torch.equal(draws(), first) and (first != second).any(1).all()
    assert torch.equal(torch.get_rng_state(), host)
    own = torch.Generator("cuda").manual_seed(1)
    assert torch.equal(torch.rand(64, device="cuda", generator=own), first[0])


def test_a_graph_replays_its_kernels_and_a_capture_runs_none(gpu):
    total, step = torch.zeros(2, device="cuda"), torch.ones(2, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = total.add_(step) * 2
    assert total.tolist() == [0, 0]
    step.fill_(3)
    graph.replay()
    graph.replay()
    assert doubled.tolist() == [12, 12]


def test_each_thread_has_its_own_current_device():
    with pretend_gpu.pretend(devices=2):
        torch.cuda.set_device(1)
        mine, other = torch.ones(2).cuda(), in_a_thread(lambda: torch.ones(2, device="cuda"))
        with pytest.raises(RuntimeError, match="cuda:1 and cuda:0"):
            mine + other


def test_memory_is_counted_cached_and_limited():
    with pretend_gpu.pretend(memory=4000):
        torch.cuda.set_per_process_memory_fraction(0.5)
        held = torch.ones(400, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            held.clone()
        del held
        assert (torch.cuda.memory_allocated(), torch.cuda.mem_get_info()) == (0, (2400, 4000))
        torch.cuda.empty_cache()
        assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()) == (0, 1600)


@pytest.mark.slow
def test_another_process_gets_the_devices_that_are_visible_to_it():
    code = "import torch; print(torch.cuda.device_count(), torch.ones(1).to('cuda:1').device)"
    variables = os.environ | pretend_gpu.environment() | {"CUDA_VISIBLE_DEVICES": "2,5"}
    said = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert said.split() == ["2", "cuda:1"]
