"""Small supervised recipes of every kind, and the parts that a user might bring to one."""

import functools
import math
from types import SimpleNamespace

import nccl_model
import pretend_gpu
import torch
from local import Local, cache
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from rungway.spec.parallel import ParallelSpec
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.parallel.distributed import own_rank, world_group
from rungway.trainers.parallel.epoch_run import EpochRun
from rungway.trainers.parallel.hybrid import HybridTrainer
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.stepping import Stepper
from rungway.trainers.parallel.task import LOSSES, Loss, Task
from rungway.trainers.recipes.supervised.optimization import build_optimizer
from rungway.trainers.recipes.supervised.training import SupervisedTrainer


def pictures(params):
    """Three classes of noisy 8 by 8 pictures. The last training batch is short."""
    labels = torch.arange(params.get("samples", 56)) % 3
    images = torch.randn(len(labels), 3, 8, 8) + nn.functional.one_hot(labels)[..., None, None]
    return TensorDataset(images[16:], labels[16:]), TensorDataset(images[:16], labels[:16])


def one_by_one(params):
    return [list(zip(*part.tensors, strict=True)) for part in pictures(params)]


CLASS_WEIGHTS = [1.0, 2.0, 5.0]
weighted_module = nn.CrossEntropyLoss(torch.tensor(CLASS_WEIGHTS))
weighted_partial = functools.partial(nn.functional.cross_entropy, weight=weighted_module.weight)


def weighted_by_hand(outputs, targets):
    weights = weighted_module.weight[targets]
    losses = nn.functional.cross_entropy(outputs, targets, reduction="none")
    return (weights * losses).sum() / weights.sum()


def weighted_anew(outputs, targets):
    weights = torch.tensor(CLASS_WEIGHTS, dtype=outputs.dtype)
    return nn.functional.cross_entropy(outputs, targets, weights)


def weighted_mean(outputs, targets):
    """Class weights in a form that can be split over ranks."""
    losses = nn.functional.cross_entropy(outputs, targets, weighted_module.weight, reduction="none")
    return losses.mean()


def steep(outputs, targets):
    """A loss whose gradients overflow float16 under the first scale."""
    return 4 * nn.functional.cross_entropy(outputs, targets)


class OnlyOnGpu(nn.Module):
    def forward(self, inputs):
        if not inputs.is_cuda:
            raise RuntimeError("this kernel needs a CUDA tensor")
        return inputs.relu()


class Kernelled(nn.Module):
    def __init__(self, params=None):
        super().__init__()
        self.blocks = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), OnlyOnGpu(), nn.Linear(8, 3))

    def forward(self, inputs):
        return self.blocks(inputs)


def write_files(folder):
    """Write a text and a folder of images, and return the recipe's keys for each."""
    (folder / "text").write_text("the quick brown fox jumps over the lazy dog. " * 8)
    for number in range(20):
        (kind := folder / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), (number % 2 * 200, number * 9, 0)).save(kind / f"{number}.png")
    return {
        "text": {"data": "text", "data_file": str(folder / "text")},
        "image-folder": {"data": "image-folder", "data_dir": str(folder / "images")},
    }


class Recipe(Local):
    """A small recipe whose jobs get a share of a GPU, or with `gpus=0` the CPU."""

    def __init__(self, folder, params=(), gpus=1, parallel=None, **keys):
        recipe = {"model": "lenet", "data": "gpu_recipes:pictures"} | keys
        self.gpus = gpus
        super().__init__(
            folder,
            params={"batch_size": 16, "width": 8} | dict(params),
            trial={"recipe": recipe},
            metric="val_loss",
            max_steps=3,
            resources={"gpus": gpus},
            parallel=parallel,
        )

    def job(self, stop_step):
        return super().job(stop_step) | {"resources": {"cpus": 1, "gpus": self.gpus}}

    def losses(self, *stop_steps):
        metrics = self.train(*stop_steps)
        assert "failed" not in self.outcomes, self.error
        found = [step[name] for step in metrics.values() for name in ("train_loss", "val_loss")]
        assert found and all(map(math.isfinite, found)), metrics
        return found

    def load(self, name):
        return torch.load(self.checkpoint / f"{name}.pt")


def forbid_waits(monkeypatch, gpu):
    """Fail on a host wait inside any training batch of one process, after a trial's first epoch.

    The first copies the data to the device.
    """
    updates, warm = SingleProcessLearner.updates, set()

    def guarded(learner, epoch):
        batches = updates(learner, epoch)
        if learner in warm:
            with gpu.no_waits():
                totals = [next(batches) for _ in epoch.batches]
            yield from totals
        warm.add(learner)
        yield from batches

    monkeypatch.setattr(SingleProcessLearner, "updates", guarded)


def setup_of(folder, params, device, keys):
    """Return what the recipe builds for a trial."""
    local = Recipe(folder, params, **keys)
    trainer = SupervisedTrainer(WorkerSpec.of(local.spec), cache(folder))
    trial = SimpleNamespace(number=0, seed=1, data_seed=2, params=local.params, device=device)
    return trainer.setup(trial)


def two_epochs(learner, setup):
    totals = [learner.train(setup.training.shuffled(1, epoch)).loss for epoch in (1, 2)]
    totals.append(learner.validate(setup.validation.in_order()).loss)
    for held in (learner, setup.training.source, setup.validation.source):
        held.close()
    return totals, learner.optimizer.param_groups[0].get("loss_scale")


def gang_beside_one_process(folder, cases):
    """Train each case split, on a pretend device with waits forbidden, and whole on the CPU."""
    folder, results = folder / str(own_rank()), []
    pass_through = EpochRun._pass_through

    def guarded(*arguments):
        with gpu.no_waits():
            pass_through(*arguments)

    EpochRun._pass_through = guarded
    for number, (parallel, keys, params) in enumerate(cases):
        with pretend_gpu.pretend() as gpu, nccl_model.recording():
            setup = setup_of(folder / str(number), params, "cuda", keys)
            block = ParallelSpec(**parallel).model_dump(exclude_none=True)
            layout, epoch = Layout.of(block, 2), setup.training.in_order()
            split = two_epochs(HybridTrainer(setup.model, layout, setup.task, epoch), setup)
        setup = setup_of(folder / str(number), params, "cpu", keys)
        results.append((split, two_epochs(SingleProcessLearner(setup.model, setup.task), setup)))
    return results


FLOAT16 = Task(Loss(LOSSES["mse"]), None, torch.device("cpu"), None, True, torch.float16)


def stepped(optimizer, gradients, task=FLOAT16):
    """Step a weight with the true gradients given, and return it with the stored loss scale."""
    weight = nn.Parameter(torch.ones(3))
    params = {"optimizer": optimizer, "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    optimizer = build_optimizer([weight], params)
    stepper = Stepper(optimizer, task, world_group())
    for gradient in gradients:
        weight.grad = None
        stepper.scaled((weight * gradient).sum()).backward()
        stepper.unscale([weight])
        stepper.step()
    stepper.finish()
    return weight.tolist(), optimizer.param_groups[0].get("loss_scale")


def overflow_on_some_ranks():
    return stepped("adam", [torch.inf, torch.inf if own_rank() else 1.0, 1.0])
