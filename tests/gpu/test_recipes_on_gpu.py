import copy
import gc
import threading

import gpu_recipes
import pretend_gpu
import pytest
import torch
from gpu_recipes import (
    Recipe,
    forbid_waits,
    gang_beside_one_process,
    setup_of,
    two_epochs,
    write_files,
)
from ranks import on_ranks
from torch import nn
from torch.utils.data import TensorDataset

from rungway.trainers.parallel.hybrid import plan_for
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.ranking import Ranker
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.task import LOSSES, Epoch, Loss, Task
from rungway.trainers.recipes.supervised import sources
from rungway.trainers.recipes.supervised.batches import Batches
from rungway.trainers.recipes.supervised.sources import source_of

pytestmark = pytest.mark.slow

CUDA = torch.device("cuda")
SGD = {"optimizer": "sgd", "lr": 0.02, "momentum": 0.9, "samples": 40}
TEXT = {"context": 8, "depth": 1, "heads": 2}
IMAGES = {"image_size": 8, "batch_size": 6}
AUGMENTED = {"augment": ["flip", "crop"]}
KINDS = {
    "mlp": ({"model": "mlp"}, {"clip_norm": 0.1}),
    "lenet": (AUGMENTED, {}),
    "resnet": ({"model": "resnet"}, {"depth": 8, "width": 2}),
    "alexnet": ({"model": "alexnet"}, {"width": 1, "dropout": 0}),
    "transformer": ({"model": "transformer", "data": "text"}, TEXT),
    "lstm": ({"model": "lstm", "data": "text"}, TEXT),
    "images": ({"data": "image-folder"} | AUGMENTED, IMAGES),
    "samples": ({"data": "gpu_recipes:one_by_one"} | AUGMENTED, {}),
    "loaders": ({"data": "gpu_recipes:one_by_one"} | AUGMENTED, {"loader_workers": 1}),
}


def with_files(folder, keys):
    return keys | write_files(folder).get(keys.get("data"), {})


@pytest.mark.parametrize("kind", KINDS)
def test_every_model_and_kind_of_data_trains_as_on_the_cpu(gpu, tmp_path, monkeypatch, kind):
    keys, params = with_files(tmp_path, KINDS[kind][0]), SGD | KINDS[kind][1]
    on_cpu = Recipe(tmp_path / "cpu", params, gpus=0, **keys).losses(2)
    forbid_waits(monkeypatch, gpu)
    assert Recipe(tmp_path / "gpu", params, **keys).losses(2) == pytest.approx(on_cpu, rel=2e-3)


@pytest.mark.parametrize(
    ("keys", "optimizer"),
    [
        ({"precision": "tf32", "cudnn_benchmark": True}, "adam"),
        ({"precision": "bfloat16"}, "adam"),
        *(({"precision": "float16"}, name) for name in ("sgd", "adamw", "rmsprop", "adagrad")),
        *(({"channels_last": True, "fused_optimizer": True}, name) for name in ("sgd", "adam")),
    ],
    ids=str,
)
def test_a_setting_changes_only_rounding_and_never_waits(
    gpu, tmp_path, monkeypatch, keys, optimizer
):
    rate = {"sgd": 0.02, "rmsprop": 1e-4}.get(optimizer, 1e-3)
    params = {"optimizer": optimizer, "lr": rate, "momentum": 0.5, "clip_norm": 1, "samples": 40}
    plain = Recipe(tmp_path / "plain", params, gpus=0).losses(3)
    forbid_waits(monkeypatch, gpu)
    local = Recipe(tmp_path / "own", params, **keys)
    assert local.losses(1, 3) == pytest.approx(plain, rel=0.02)
    assert ("loss_scale" in local.load("optimizer")["param_groups"][0]) == (
        keys.get("precision") == "float16"
    )


@pytest.mark.real_gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_compiled_model_trains_as_a_plain_one(tmp_path):
    params = SGD | {"samples": 48, "depth": 1}
    plain = Recipe(tmp_path / "plain", params, model="mlp").losses(2)
    compiled = Recipe(tmp_path / "own", params, model="mlp", compile=True).losses(2)
    assert compiled == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("saves_fast", [True, False])
def test_a_checkpoint_loads_under_other_settings(gpu, tmp_path, optimizer, saves_fast):
    def setup_with(is_fast):
        keys = {"channels_last": is_fast, "fused_optimizer": is_fast}
        setup = setup_of(tmp_path, SGD | {"optimizer": optimizer, "lr": 1e-4}, "cuda", keys)
        return SingleProcessLearner(setup.model, setup.task), setup

    first, second = setup_with(saves_fast), setup_with(not saves_fast)
    two_epochs(*first)
    second[0].model.load_state_dict(first[0].model.state_dict())
    second[0].optimizer.load_state_dict(copy.deepcopy(first[0].optimizer.state_dict()))
    for (learner, setup), is_fast in ((first, saves_fast), (second, not saves_fast)):
        two_epochs(learner, setup)
        assert bool(learner.optimizer.param_groups[0]["fused"]) == is_fast
        assert learner.model[0].weight.is_contiguous() != is_fast
    # Moments that were read with the wrong strides would be far apart.
    moment = {"sgd": "momentum_buffer", "adam": "exp_avg"}[optimizer]
    one, other = (own.optimizer.state[own.model[0].weight][moment] for own, _ in (first, second))
    assert float((one - other).norm() / one.norm()) < 0.02


def flags():
    cudnn = torch.backends.cudnn
    return torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [({}, (False, False, False)), ({"precision": "tf32", "cudnn_benchmark": True}, (True,) * 3)],
)
def test_global_flags_last_only_for_the_trial(gpu, tmp_path, keys, wanted):
    before, seen = flags(), set()
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.add(flags())):
        Recipe(tmp_path, **keys).losses(1)
    assert seen == {wanted} and flags() == before


@pytest.mark.parametrize("form", ["module", "partial", "by_hand", "anew"])
def test_class_weights_follow_the_model(gpu, tmp_path, monkeypatch, form):
    keys = {"model": "mlp", "loss": f"gpu_recipes:weighted_{form}"}
    on_cpu = Recipe(tmp_path / "cpu", SGD, gpus=0, precision="float64", **keys).losses(2)
    forbid_waits(monkeypatch, gpu)
    assert Recipe(tmp_path / "gpu", SGD, **keys).losses(2) == pytest.approx(on_cpu, rel=1e-4)
    assert not gpu_recipes.weighted_module.weight.is_cuda


def test_a_loss_sees_its_weights_change_and_may_keep_them_on_either_device(gpu):
    outputs, targets = torch.randn(6, 3), torch.arange(6) % 3
    for home, device in (("cpu", "cuda"), ("cuda", "cpu")):
        module = nn.CrossEntropyLoss(torch.ones(3, device=home))
        loss = Loss(module)
        for _ in range(2):
            module.weight[0] += 3
            wanted = nn.functional.cross_entropy(outputs, targets, module.weight.cpu())
            assert float(loss(outputs.to(device), targets.to(device))) == pytest.approx(
                float(wanted), rel=1e-5
            )


def test_planning_runs_a_kernel_that_exists_only_on_the_device(gpu, tmp_path):
    keys = {"model": "gpu_recipes:Kernelled", "loss": "gpu_recipes:weighted_mean"}
    model, task, training, *_ = setup_of(tmp_path, {}, "cuda", keys)
    epoch, generator = training.in_order(), torch.cuda.get_rng_state()
    layout = Layout.of({"layer": 2, "tensor": 2, "data": 2}, 8)
    assert output_shape(plan_for(model, layout, task, epoch)) == (3,)
    assert generator.equal(torch.cuda.get_rng_state())
    ranking = Ranker(model, task, epoch, 2, CommunicationCost(), 2**30).rank()
    assert any(each["parallel"].get("layer") == 2 for each in ranking["layouts"]), ranking
    assert not any(weight.is_cuda for weight in model.parameters())


def output_shape(plans):
    trace = plans[-1].trace
    return trace.activations[trace.outputs[0]].shape[1:]


class Tall(nn.Module):
    def __init__(self, *last):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6)), *last)

    def forward(self, inputs):
        return self.blocks(inputs)


@pytest.mark.parametrize(("memory", "last"), [(2**20, [gpu_recipes.OnlyOnGpu()]), (2**16, [])])
def test_planning_needs_room_for_one_block_and_otherwise_uses_the_host(memory, last):
    model, epoch = Tall(*last), Epoch.of((torch.randn(2, 256), torch.randn(2, 256)))
    task = Task(Loss(LOSSES["mse"]), torch.optim.SGD, CUDA)
    with pretend_gpu.pretend(memory=memory):
        plans = plan_for(model, Layout.of({"layer": 2}, 2), task, epoch)
    assert output_shape(plans) == (256,)


def test_data_on_the_device_is_held_to_a_third_of_the_share(gpu):
    total, data = torch.cuda.mem_get_info()[1], TensorDataset(torch.ones(100, 9), torch.ones(100))
    gc.collect()
    held = sum(source._bytes for source in sources._on_device)
    first, second = (source_of(data, None, 0, 3 * (held + 6000) / total) for _ in range(2))
    assert first.on(CUDA).device.type == "cuda" and second.on(CUDA) is second
    first.close()
    second.close()
    assert second.on(CUDA).device.type == "cuda"


def test_a_worker_keeps_only_its_last_data_on_the_device(gpu, tmp_path):
    local, used = Recipe(tmp_path, {"batch_size": 2048}, model="mlp"), []
    for samples in (4000, 40):
        local.forget()
        local.params["samples"] = samples
        local.losses(1)
        gc.collect()
        used.append(torch.cuda.memory_allocated())
    assert used[0] - used[1] > 3900 * 3 * 8 * 8 * 4


def test_data_that_stays_on_the_host_is_gathered_by_another_thread(gpu):
    threads = set()

    def noting(tensor):
        threads.add(threading.current_thread())
        return tensor

    data = TensorDataset(torch.randn(50, 1, 8, 8), torch.arange(50))
    batches = Batches(source_of(data, (noting, noting), 0), 4, torch.float32, ["flip", "crop"])
    epoch = batches.shuffled(1, 1)
    with gpu.no_waits():
        found = list(epoch.read(epoch.batches, CUDA, may_keep=False))
    assert threads and not any(thread.is_alive() for thread in threads)
    for (inputs, targets), indices in zip(found, epoch.batches, strict=True):
        assert inputs.is_cuda and inputs.cpu().equal(epoch.load(indices)[0])
        assert targets.cpu().equal(indices)


def test_a_gang_never_waits_inside_a_batch_and_agrees_with_one_process(tmp_path):
    data, stages = {"data": 2}, {"layer": 2, "microbatches": 2}
    layouts = {"lenet": {"spatial": 2}, "mlp": {"tensor": 2}, "resnet": data, "images": data}
    cases = [
        (layouts.get(kind, stages), with_files(tmp_path, keys), SGD | params)
        for kind, (keys, params) in KINDS.items()
    ]
    fast = {"channels_last": True, "fused_optimizer": True}
    cases += [
        ({"data": 2}, {"loss": "gpu_recipes:weighted_module"}, SGD),
        (data | {"shard_optimizer": True}, fast, {}),
        ({"spatial": 2}, fast, SGD),
        (data, {"loss": "gpu_recipes:weighted_mean"}, SGD),
        (stages, {"precision": "bfloat16"}, SGD),
        (stages, {"precision": "float16"}, {"clip_norm": 1}),
        (data, {"precision": "float16"}, {"optimizer": "rmsprop", "lr": 1e-4}),
    ]
    for results in on_ranks(2, gang_beside_one_process, tmp_path, cases):
        for case, (split, whole) in zip(cases, results, strict=True):
            tolerance = 0.01 if "precision" in case[1] else 1e-4
            assert split[0] == pytest.approx(whole[0], rel=tolerance), case
            assert split[1] == whole[1], case


def test_padded_dicts_and_the_users_metrics_agree_with_the_cpu(gpu, tmp_path):
    names = {"model": "Tagger", "data": "sentences", "collate": "padded", "metrics": "whole_set"}
    keys = {key: f"text_recipes:{name}" for key, name in names.items()} | {"precision": "float64"}
    on_gpu, on_cpu = (Recipe(tmp_path / str(gpus), gpus=gpus, **keys) for gpus in (1, 0))
    assert on_gpu.losses(1, 2) == pytest.approx(on_cpu.losses(2), rel=1e-9)
    assert on_gpu.metrics[2] == pytest.approx(on_cpu.metrics[2], rel=1e-9)
