"""Models that are hard to shard, and what the tests of `shard_weights` run on each rank."""

import contextlib
import dataclasses
import gc
import weakref

import nccl_model
import pretend_gpu
import torch
from architectures import (
    CLASSES,
    SIZES,
    WORDS,
    Architecture,
    Training,
    map_batches,
    pixel_loss,
    sgd,
    text_batches,
)
from grouping import live_groups
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rungway.trainers.parallel.task import BatchLoss, Task
from rungway.trainers.parallel.trainer import FixedLayout, ParallelTrainer

WIDTH = 5


def layer():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(3, WIDTH))

    def forward(self):
        return self.table[1]


class Penalized(nn.Linear):
    """Leaves a second result in an attribute, and returns a view."""

    def forward(self, x):
        outputs = super().forward(x)
        self.penalty = functional.linear(x, self.weight).square()
        return outputs.view(-1, WIDTH)


class Awkward(nn.Module):
    """Has scalar, frozen, unused and tied weights, and a weight with fewer rows than ranks."""

    def __init__(self):
        super().__init__()
        self.scale, self.positions = nn.Parameter(torch.tensor(0.7)), Positions()
        self.layers = nn.ModuleList([layer() for _ in range(4)])
        self.penalized, self.unused = Penalized(WIDTH, WIDTH), layer()
        self.head = nn.Linear(WIDTH, 1)
        self.layers[1].requires_grad_(False)
        self.layers[2].spare = nn.Identity()
        self.layers[2].spare.weight = nn.Parameter(torch.ones(2, 2))
        self.layers[3][0].weight = self.layers[0][0].weight

    def forward(self, x):
        x = x * self.positions()
        for each in self.layers:
            x = each(x)
        x = self.penalized(x)
        x += self.penalized.penalty
        return self.head(x) * self.scale


class Routed(nn.Module):
    """In training, calls only the experts that have a sample, and some of them twice."""

    def __init__(self):
        super().__init__()
        self.first, self.head = layer(), nn.Linear(WIDTH, 1)
        self.experts = nn.ModuleList([layer() for _ in range(WIDTH)])

    def forward(self, x):
        hidden = self.first(x)
        for routes in (x.argmax(1), x.argmin(1)):
            for number, expert in enumerate(self.experts):
                if (chosen := routes[:, None] == number).any() or not self.training:
                    hidden = torch.where(chosen, expert(hidden), hidden)
        return self.head(hidden)


class Checkpointed(nn.Module):
    """Recomputes two blocks at once by itself, and runs twice in evaluation."""

    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList([layer() for _ in range(4)]), nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.once(x) if self.training else self.once(x) + self.once(-x)

    def once(self, x):
        first, second, third, last = self.layers
        x = checkpoint(lambda x: third(second(x)), first(x), use_reentrant=False)
        return self.head(last(x))


class Words(nn.Module):
    """Reads no value on the host, unlike Hugging Face's masks."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList([layer() for _ in range(4)])
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, attention_mask, labels):
        x = self.embedding(input_ids)
        for each in self.layers:
            x = x + each(x).cumsum(1) * attention_mask[..., None]
        return self.head(x)


def word_batches():
    return text_batches("words")


def summed_loss(outputs, batch):
    labels = batch["labels"]
    return functional.cross_entropy(outputs.mT, labels, reduction="sum"), (labels >= 0).sum()


def convolutions():
    first = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh())
    return nn.Sequential(first, nn.Conv2d(3, CLASSES, 3, padding=1))


WORD_MODEL = Architecture(Words, word_batches, summed_loss)
IMAGE_MODEL = Architecture(convolutions, map_batches, pixel_loss)


def vector_batches():
    return [(torch.randn(n, WIDTH).double(), torch.randn(n, 1).double()) for n in SIZES]


def squared_error(outputs, batch):
    return functional.mse_loss(outputs, batch[1])


def sharded(model, data=2, **parallel):
    if isinstance(model, type):
        model = Architecture(model, vector_batches, squared_error)
    return Training(model, {"data": data, "shard_weights": True, **parallel})


def on_the_pretend_device(trainings):
    found = []
    with pretend_gpu.pretend() as gpu:
        for training in trainings:
            model, batches = training.build()
            trainer = dataclasses.replace(training, device="cuda").trainer(model)
            with nccl_model.recording() as calls, contextlib.closing(trainer):
                schedule = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.8)
                losses = []
                for batch in batches:
                    losses.append(trainer.step(batch))
                    schedule.step()
                    if len(losses) == 1:  # The first batch has also traced the model.
                        gpu.waits.clear()
                waits = [wait for wait in gpu.waits if "rungway/trainers" in wait]
                found.append((list(map(float, losses)), waits, calls))
    return found


def trainer_of(model, parallel, **settings):
    task = Task(BatchLoss(squared_error), sgd, torch.device("cpu"), 0.5, **settings)
    return contextlib.closing(ParallelTrainer(model, task, FixedLayout(parallel), lambda: (0,)))


def mixed_losses(parallel, dtype):
    torch.manual_seed(0)
    with trainer_of(Awkward(), parallel, is_mixed=True, mixed_dtype=dtype) as trainer:
        return [float(trainer.step((x.float(), y.float()))) for x, y in vector_batches() * 2]


def bytes_in_each_block():
    """Return the bytes of whole weights at the start of each block, and what the rank keeps."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64, bias=False)) for _ in range(8)))
    wholes, gathered = set(), []

    def note(linear, _):
        if linear.weight.untyped_storage().nbytes() and any(linear is b[0] for b in model):
            wholes.add(linear.weight)
            gathered.append(sum(weight.untyped_storage().nbytes() for weight in wholes))

    with trainer_of(model, {"data": 2, "shard_weights": True, "microbatches": 2}) as trainer:
        trainer.step(batch := (torch.ones(4, 64), torch.ones(4, 64)))
        for block in model:
            block[0].register_forward_pre_hook(note)
        trainer.step(batch)
        weights = trainer.optimizer.param_groups[0]["params"]
        momenta = [trainer.optimizer.state[weight]["momentum_buffer"] for weight in weights]
        assert all(isinstance(weight, DTensor) for weight in model.parameters())
        kept = [*weights, *momenta, *wholes]
        return gathered, sum(tensor.untyped_storage().nbytes() for tensor in kept)


def left_by_each_trial():
    """Return the groups and the live models after trials, between which the groups are remade."""
    found, models = [], weakref.WeakSet()
    gc.freeze()  # Or each collection would walk all of torch's objects.
    for _ in range(3):
        for training in (sharded(Awkward), Training(sharded(Awkward).parts, {"data": 2})):
            model, batches = training.build()
            models.add(model.head)
            with contextlib.closing(training.trainer(model)) as trainer:
                losses = [float(trainer.step(batch)) for batch in batches]
            del model, trainer
            gc.collect()
            found.append((len(live_groups()), len(models), losses))
    return found


def in_one_gang():
    plain = {"data": 2, "microbatches": 2}
    mixed = [
        [mixed_losses(parallel, dtype) for parallel in (plain, plain | {"shard_weights": True})]
        for dtype in (torch.bfloat16, torch.float16)
    ]
    return {"mixed": mixed, "bytes": bytes_in_each_block(), "trials": left_by_each_trial()}
