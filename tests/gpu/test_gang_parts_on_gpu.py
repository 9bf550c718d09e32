"""The parts of a gang that one device can run: the planner, a pipeline, and a process group."""

import contextlib
import math
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from splitting import Case, assert_same, plain, split, train_split
from torch import nn

from rungway.trainers.parallel.collectives.communicator import Communicator, timeout_of
from rungway.trainers.parallel.gradients import Reducer, ReplicatedWeights
from rungway.trainers.parallel.halos import Grid, Patch
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.ranking import Ranker
from rungway.trainers.parallel.normalization import SyncBatchNormMode
from rungway.trainers.parallel.state import _as_region
from rungway.trainers.parallel.task import full_precision
from rungway.trainers.parallel.tensor import Shard
from rungway.trainers.parallel.tiles import Tile
from rungway.trainers.parallel.tracing.analysis import run_traced
from rungway.trainers.parallel.tracing.skeleton import Skeleton


class CudaOnly(nn.Module):
    def forward(self, x):
        if x.device.type != "cuda":
            raise NotImplementedError("this kernel has only a CUDA version")
        return x.relu()


@pytest.mark.slow
def test_auto_runs_the_model_on_the_device(gpu):
    _, task, epoch = Case("mlp", {}, device="cuda").build()
    model = nn.Sequential(
        *(nn.Conv2d(2, 2, 3), CudaOnly(), nn.BatchNorm2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 5)),
    ).double()
    ranking = Ranker(model, task, epoch, 2, CommunicationCost(), math.inf).rank()
    degrees = {key for each in ranking["layouts"] for key in each["parallel"]}
    assert degrees >= {"data", "layer", "spatial", "tensor"}, ranking["refusals"]
    assert all(weight.is_cpu for weight in model.parameters())


@pytest.mark.parametrize("read", [bool, float, torch.Tensor.tolist])
def test_a_branch_that_is_drawn_on_the_device_is_noticed(gpu, read):
    def traced(number):
        model = nn.Sequential(nn.Identity())
        model.register_forward_pre_hook(lambda _, given: [read(number(*given)), None][-1])
        skeleton = Skeleton(model, torch.device("cuda"))
        return run_traced(skeleton, ["0"], torch.ones(2), None, full_precision)[0].trace

    assert not traced(torch.sum).draws_a_branch
    assert traced(lambda _: torch.rand((), device="cuda")).draws_a_branch


@pytest.mark.slow
def test_micro_batches_on_the_device_give_the_numbers_of_a_plain_loop(gpu):
    case = Case("convnet", {"microbatches": 2, "recompute": True}, samples=12, device="cuda")
    assert_same(train_split(case, 1, None), plain(case, epochs=1))


def test_a_checkpoint_on_the_device_loads_into_shards(gpu):
    whole = torch.arange(4, device="cuda")
    region = _as_region(Shard(0, torch.tensor([1, 3]), whole.shape))
    assert region.of(whole, whole.device).tolist() == [1, 3]


def test_the_mean_of_a_tile_does_not_overflow_float16(gpu):
    images, grid = torch.full((1, 1, 64, 64), 100, dtype=torch.half, device="cuda"), Grid((1, 1), 0)
    tile = Tile(Patch(images, (64, 64), grid.owned((64, 64)), grid))
    torch.testing.assert_close(tile.mean((2, 3)), images.mean((2, 3)))


@pytest.fixture
def group(gpu, monkeypatch):
    """A subgroup of one rank, under the back ends of a gang with whole GPUs."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    timeout = timedelta(seconds=40)
    dist.init_process_group("cpu:gloo,cuda:nccl", None, timeout, 1, 0, dist.HashStore())
    try:
        assert timeout_of(dist.group.WORLD) == timeout
        communicator = Communicator(dist.new_group([0], timeout=timeout))
        communicator.all_reduce(torch.zeros(1, device="cuda"))
        yield communicator
        communicator.destroy()
    finally:
        dist.destroy_process_group()


def test_gradients_keep_their_strides_and_an_unused_weight_makes_no_wait(gpu, group):
    used = nn.Conv2d(2, 3, 3).to("cuda", memory_format=torch.channels_last)
    unused = nn.Parameter(torch.ones(2, device="cuda"))
    reducer = Reducer([ReplicatedWeights((0,), group, [*used.parameters(), unused], None)])
    used(torch.randn(2, 2, 5, 5, device="cuda")).sum().backward()
    before = used.weight.grad.clone()
    with gpu.no_waits():
        reducer.finish()
    assert unused.grad is None
    assert used.weight.grad.stride() == used.weight.stride()
    assert torch.equal(used.weight.grad, before)


def test_batch_norm_over_ranks_is_exact_and_makes_no_wait(gpu, group):
    inputs = torch.randn(4, 3, 5, dtype=torch.float64, device="cuda", requires_grad=True)
    found = []
    for mode in (contextlib.nullcontext(), SyncBatchNormMode(group, group, True, 4)):
        norm = nn.BatchNorm1d(3).to("cuda", torch.float64)
        with gpu.no_waits():
            with mode:
                outputs = norm(inputs)
            gradients = torch.autograd.grad(outputs.sin().sum(), [inputs, *norm.parameters()])
        found.append([outputs, *gradients, *norm.buffers()])
    torch.testing.assert_close(*found)


def test_batch_norm_refuses_a_single_value_without_a_wait(gpu, group):
    norm, inputs = nn.BatchNorm1d(3).cuda(), torch.ones(1, 3, device="cuda")
    mode = SyncBatchNormMode(group, group, True, 1)
    with gpu.no_waits(), pytest.raises(ValueError, match="one value a channel"), mode:
        norm(inputs)


@pytest.mark.slow
@pytest.mark.real_gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_stages_and_tiles_that_share_a_real_gpu():
    parallel = {"stages": [{"ranks": 2, "split": "image"}, {}], "microbatches": 2, "cuts": [6]}
    case = Case("convnet", parallel, samples=12, device="cuda")
    assert_same(split(case, epochs=1)[0], plain(case, epochs=1))
