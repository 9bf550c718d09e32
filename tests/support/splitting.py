"""Small models in float64, trained split over ranks and, by a plain loop, in one process."""

import copy
import functools
from dataclasses import dataclass, field

import torch
from ranks import on_ranks
from torch import nn
from torch.nn import functional

from rungway.spec.parallel import ParallelSpec
from rungway.trainers.checkpoints.tracking import sharding_of
from rungway.trainers.parallel.hybrid import HybridTrainer, plan_for
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.task import Epoch, Loss, Task
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.supervised.optimization import build_optimizer


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.second = nn.Conv2d(outputs, outputs, 3, padding="same")
        self.norms = nn.ModuleList(nn.BatchNorm2d(outputs) for _ in range(2))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        out = functional.relu(self.norms[0](self.first(x)), inplace=True)
        out = self.norms[1](self.second(out))
        out += self.shortcut(x)
        return out.relu_()


def convnet():
    """Strides, dilation, both poolings, a residual block, and BatchNorm on images and on rows."""
    return nn.Sequential(
        *(nn.Conv2d(2, 3, (5, 3), padding=(2, 1)), nn.BatchNorm2d(3), nn.LeakyReLU(0.1, True)),
        nn.Conv2d(3, 3, 3, padding=2, dilation=2, groups=3),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        Residual(3, 4, 2),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten()),
        *(nn.Linear(16, 7), nn.Tanh(), nn.Linear(7, 6), nn.LayerNorm(6), nn.Linear(6, 5)),
    )


class Fancy(nn.Module):
    """No Sequential, and much done by functions."""

    def __init__(self, momentum=None):
        super().__init__()
        self.stem, self.place = nn.Conv2d(2, 4, 4, 2), nn.Parameter(torch.randn(4, 13, 11))
        self.gate, self.unused = nn.Linear(4, 4), nn.Linear(2, 2)
        self.mix, self.head = nn.Conv2d(6, 3, 2), nn.Linear(3, 5)
        self.norm = nn.BatchNorm1d(3, momentum=momentum, affine=False)
        self.stem.bias.requires_grad_(False)

    def forward(self, x):
        x = torch.tanh(self.stem(x)) + self.place
        x = x * self.gate(x.mean((2, 3))).sigmoid()[:, :, None, None]
        x = torch.cat([x, 1 - x[:, :2]], dim=1) / 2
        x = self.mix(functional.pad(x, (1, 0, 0, 1), value=0.5))[:, :, ::2, ::2]
        x = functional.local_response_norm(x - x.mean(1, keepdim=True), 2)
        x = functional.avg_pool2d(x, x.shape[2:])
        return self.head(self.norm(x.view(x.size(0), -1)))


def mlp():
    layers = [nn.Flatten(), nn.Linear(2 * 29 * 25, 9), nn.ReLU(True), nn.Linear(9, 8), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        layer = nn.TransformerEncoderLayer(6, 3, 7, dropout=0, batch_first=True)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))
        self.head.weight = self.embed.weight

    def blocks(self):
        return [self.embed, *self.layers, self.head, Transpose()]

    def forward(self, x):
        return self.head(self.layers[1](self.layers[0](self.embed(x)))).transpose(1, 2)


class Transpose(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


class Looping(nn.Module):
    """Calls a Sequential's layers itself, and has a weight that is computed from two others."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * 29 * 25, 6), nn.Linear(6, 6))
        self.head = nn.utils.weight_norm(nn.Linear(6, 5))

    def forward(self, x):
        for layer in self.layers:
            x = functional.normalize(layer(x.flatten(1)).relu() + 0.1)
        return self.head(x)


def segmenter():
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 5, 3, padding=1))


def language(name, **params):
    return build_model(name, {"width": 8, "depth": 3, "heads": 4} | params, (6,), 11)


MODELS = {
    "convnet": convnet,
    "fancy": Fancy,
    "fancy with momentum": lambda: Fancy(0.1),  # Without one, torch's BatchNorm reads the device.
    "mlp": mlp,
    "looping": Looping,
    "segmenter": segmenter,
    "resnet": lambda: build_model("resnet", {"depth": 8, "width": 2}, (2, 29, 25), 5),
    "alexnet": lambda: build_model("alexnet", {"width": 1, "dropout": 0}, (2, 29, 25), 5),
    "listed": Listed,
    "tied": lambda: language("transformer", tie_weights=True),
    "transformer": lambda: language("transformer"),
    "lstm": lambda: language("lstm"),
    "dropout": lambda: nn.Sequential(
        *(convnet()[:3]), nn.Dropout(0.3), *build_model("lenet", {"dropout": 0.3}, (3, 29, 25), 5)
    ),
}


@dataclass
class Case:
    model: str
    parallel: dict
    samples: int = 19  # in batches of 8, so the last is smaller
    params: dict = field(
        default_factory=lambda: {
            "optimizer": "sgd",
            "momentum": 0.9,
            "lr": 0.05,
            "weight_decay": 0.01,
        }
    )
    clip_norm: float | None = None
    is_mixed: bool = False
    device: str = "cpu"

    @property
    def layout(self):
        block = ParallelSpec(**self.parallel)
        ranks = block.data * block.tensor * sum(stage.ranks for stage in block.listed_stages)
        return Layout.of(block.model_dump(exclude_none=True), ranks)

    def build(self):
        torch.manual_seed(0)
        dtype = torch.float32 if self.is_mixed else torch.float64
        model = MODELS[self.model]().to(dtype)
        if self.model in ("listed", "tied", "transformer", "lstm"):
            inputs, targets = torch.randint(11, (2, self.samples, 6))
            targets[::3, 4:] = -100 if self.parallel.get("schedule") != "pipedream" else 0
        else:
            inputs = torch.randn(self.samples, 2, 29, 25, dtype=dtype) + 1
            shape = (29, 25) if self.model == "segmenter" else ()
            targets = torch.randint(5, (self.samples, *shape))
        epoch = Epoch(torch.arange(self.samples).split(8), lambda at: (inputs[at], targets[at]))
        make_optimizer = functools.partial(build_optimizer, params=self.params)
        loss, device = Loss(functional.cross_entropy), torch.device(self.device)
        return model, Task(loss, make_optimizer, device, self.clip_norm, self.is_mixed), epoch


def plan(model, parallel, loss=functional.cross_entropy):
    case = Case("mlp", parallel)
    _, task, epoch = case.build()
    task = Task(Loss(loss), task.make_optimizer, task.device)
    return plan_for(model.double(), case.layout, task, epoch)


def train_split(case, epochs, saved):
    model, task, epoch = case.build()
    hybrid = HybridTrainer(model, case.layout, task, epoch)
    if saved:
        hybrid.model.load_state_dict(saved["model"])
        hybrid.optimizer.load_state_dict(saved["optimizer"])
    losses = [hybrid.train(epoch).loss for _ in range(epochs)]
    losses += hybrid.validate(epoch)[:2]
    hybrid.close()
    return {
        "losses": losses,
        "model": hybrid.model.state_dict(),
        "optimizer": hybrid.optimizer.state_dict(),
        "plans": hybrid.plans,
        "weights": sum(weight.numel() for weight in hybrid.local_model.weights),
        "moments": sum(weight.numel() for weight in hybrid.optimizer.local.state),
    }


def split(case, epochs=2, saved=None):
    return on_ranks(case.layout.ranks, train_split, case, epochs, saved)


def micro_losses(model, epoch, batch, count):
    """Yield each micro-batch's share of the batch's mean loss."""
    total = (epoch.load(batch)[1] != -100).sum()
    for indices in (part for part in batch.tensor_split(count) if len(part)):
        inputs, targets = epoch.load(indices)
        yield functional.cross_entropy(model(inputs), targets, reduction="sum") / total


def plain(case, epochs=2, saved=None):
    """Train a case in one process, by a loop that uses nothing of the trainer."""
    model, task, epoch = case.build()
    optimizer = task.make_optimizer(model.parameters())
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
    losses = []
    for _ in range(epochs):
        losses.append(0)
        for batch in epoch.batches:
            optimizer.zero_grad()
            for loss in micro_losses(model, epoch, batch, case.layout.microbatches):
                loss.backward()
                losses[-1] += loss.item() * len(batch) / case.samples
            if case.clip_norm:
                norm = nn.utils.clip_grad_norm_(model.parameters(), case.clip_norm)
                assert norm > case.clip_norm, "the clipping is not tested"
            optimizer.step()
    model.eval()
    tested = sum(next(micro_losses(model, epoch, b, 1)).item() * len(b) for b in epoch.batches)
    inputs, targets = epoch.load(torch.arange(case.samples))
    return {
        "losses": [
            *losses,
            tested / case.samples,
            (model(inputs).argmax(1) == targets).sum().item(),
        ],
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
    }


def assert_same(ours, theirs):
    """SGD's momentum is a sum of the gradients, so this compares those too."""
    assert ours["optimizer"]["param_groups"] == theirs["optimizer"]["param_groups"]
    assert list(ours["model"]) == list(theirs["model"])
    for part in ("model", "optimizer"):
        one, other = (dict(run[part].get("state", run[part])) for run in (ours, theirs))
        torch.testing.assert_close(one, other, rtol=0, atol=1e-10)
    assert max(abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True)) < 1e-10


def sharded_by_torch():
    """Return the sharding that `track` finds in three sharded objects and in a whole one."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    sharded = fully_shard(nn.Linear(2, 2), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    whole = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    zero = ZeroRedundancyOptimizer(whole.parameters(), torch.optim.Adam)
    return [*map(sharding_of, (sharded, torch.optim.Adam(sharded.parameters()), zero, whole))]
