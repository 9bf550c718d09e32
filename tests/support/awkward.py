"""Hand-written models and losses that do what a tracer is likeliest to get wrong."""

import dataclasses
import functools
import random
import threading

import torch
from architectures import CLASSES, SIZES, Architecture
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

FEATURES, WIDTH = 4, 6


def sequences(pad=-100, side="right", sizes=SIZES):
    """Return inputs, labels and lengths. Only the first batch has no padding."""
    batches = []
    for number, size in enumerate(sizes):
        length = 5 + number
        lengths = torch.randint(2, length + 1, (size,)) if number else torch.full((size,), length)
        if number == 2:
            lengths[:2] = 0  # A whole micro-batch has no labels.
        is_padding = torch.arange(length) >= lengths[:, None]
        labels = torch.randint(1, CLASSES, (size, length))
        labels[is_padding.flip(1) if side == "left" else is_padding] = pad
        batches.append((torch.randn(size, length, FEATURES).double(), labels, lengths))
    return batches


def token_loss(outputs, batch, **options):
    return functional.cross_entropy(outputs.mT, batch[1], **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Plain(nn.Module):
    block = Block

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = nn.ModuleList(self.block() for _ in range(4))

    def forward(self, x):
        return self.head(self.trunk(self.embed(x)))

    def trunk(self, x):
        for layer in self.layers:
            x = self.around(layer, x)
        return x

    def around(self, layer, x):
        return layer(x)


class HookedFeatures(Plain):
    """The hook is a closure, so a copy of the model would write into the original."""

    def __init__(self):
        super().__init__()
        self.kept = {}
        self.layers[0].register_forward_hook(lambda _, __, out: self.kept.update(early=out))

    def trunk(self, x):
        return super().trunk(x) * self.kept["early"]


class KeepingBlock(Block):
    def forward(self, x):
        self.kept = self.linear(x)
        return x + self.kept.tanh()


class KeptInABlock(Plain):
    block = KeepingBlock

    def trunk(self, x):
        return super().trunk(x) + self.layers[0].kept


_latest = {}


class KeptForTheLoss(Plain):
    def __init__(self):
        super().__init__()
        _latest["model"] = self

    def trunk(self, x):
        self.early = self.layers[0](x)
        return super().trunk(self.early)


def loss_of_kept(outputs, batch):
    return outputs.square().mean() + _latest["model"].early.square().mean()


def loss_of_weights(outputs, batch):
    return token_loss(outputs, batch) + sum(w.square().sum() for w in _latest["model"].parameters())


class InPlace(Plain):
    def around(self, layer, x):
        x = layer(x) * 1
        x[..., 0] = 0
        x += 1
        x[:, 1:].mul_(2)
        return x


class FillsATensor(Plain):
    def trunk(self, x):
        every = torch.zeros(4, *x.shape, dtype=x.dtype)
        for at, layer in enumerate(self.layers):
            every[at] = x = layer(x)
        return every.mean(0)


class StaleView(Plain):
    def trunk(self, x):
        first = x[..., :1]
        hidden = super().trunk(x * 1)
        x.mul_(2)
        return hidden + first


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class CustomFunction(Plain):
    def around(self, layer, x):
        return Reverse.apply(layer(x)) if layer is self.layers[1] else layer(x)


class PartlyFrozen(Plain):
    def trunk(self, x):
        with torch.no_grad():
            target = self.layers[1](self.layers[0](x))
        return self.layers[3](self.layers[2](x).detach() + x) * target


class Checkpointed(Plain):
    def around(self, layer, x):
        return checkpoint(lambda given: 2 * layer(given).sin(), x, use_reentrant=False)


class DropsOutInACheckpoint(Plain):
    """Its last layer fails if the checkpoint's second run draws another mask."""

    def around(self, layer, x):
        masks = []

        def dropping(given):
            masks.append((dropped := functional.dropout(layer(given), 0.5)) == 0)
            assert masks[0].equal(masks[-1])
            return dropped.sin()

        return checkpoint(dropping, x, use_reentrant=False) if layer is self.layers[3] else layer(x)


@dataclasses.dataclass
class Outputs:
    logits: torch.Tensor
    early: torch.Tensor


class GivesADataclass(Plain):
    def forward(self, x):
        early = self.embed(x)
        return Outputs(self.head(self.trunk(early)), early)


def loss_of_dataclass(outputs, batch):
    return outputs.logits.square().mean() + outputs.early.abs().mean()


class TimeFirstInside(Plain):
    def trunk(self, x):
        return super().trunk(x.transpose(0, 1)).cumsum(0).transpose(0, 1)


class TimeFirstBatches(Plain):
    """It takes the batch's first dimension for time, and no step depends on a later one."""

    def trunk(self, x):
        return super().trunk(x).cumsum(0)


class SharedBlock(Plain):
    def trunk(self, x):
        return self.layers[0](super().trunk(x)) @ self.layers[1].linear.weight


class ListsOnlyItsTrunk(Plain):
    def blocks(self):
        return [self.embed, *self.layers, self.head]

    def forward(self, x):
        return 2 * super().forward(x)


class PairedBlock(Block):
    def forward(self, pair):
        return super().forward(pair[0]) + pair[1], pair[0]


class PassesPairs(Plain):
    block = PairedBlock

    def trunk(self, x):
        return super().trunk((x, x))[0]


class HoldsALock(Plain):
    def __init__(self):
        super().__init__()
        self.lock, self.layers[0].stream = threading.Lock(), (n for n in range(3))


class BranchesOnTheBatch(Plain):
    def trunk(self, x):
        if x.abs().max() > 2.5:
            x = x / 2
        return super().trunk(x)


class SkipsOnTheInput(Plain):
    def forward(self, x):
        hidden = self.embed(x)
        if x.mean().item() > 10:
            hidden = self.layers[0](hidden)
        return self.head(self.trunk(hidden))


class GuardedBlock(Block):
    def forward(self, x):
        assert x.isfinite().all()
        if x.abs().max() > 1e4:
            x = x.clamp(-1e4, 1e4)
        self.size = x.norm().item()
        return super().forward(x)


class Guarded(Plain):
    block = GuardedBlock


class Routed(Plain):
    """A layer runs only if some sample of the batch has chosen it."""

    def forward(self, x):
        hidden, choices = self.embed(x), x[:, :1].argmax(2, keepdim=True)
        for number, layer in enumerate(self.layers):
            if (chosen := choices == number).any():
                hidden = torch.where(chosen, layer(hidden), hidden)
        return self.head(hidden)


class DropsLayers(Plain):
    def around(self, layer, x):
        return x if self.training and torch.rand(()) < 0.001 else layer(x)


class DropsLayersOnTheHost(Plain):
    def around(self, layer, x):
        return x if self.training and random.random() < 0.001 else layer(x)


class NeverDropsLayers(Plain):
    def around(self, layer, x):
        return x if torch.rand(()) < 0.0 else layer(x)


def _model(build, loss=token_loss, batches=sequences):
    return Architecture(build, batches, loss)


_one_sample_first = functools.partial(sequences, sizes=(1, 6, 5))
MODELS = {
    kind.__name__: _model(kind)
    for kind in (
        *(HookedFeatures, KeptInABlock, InPlace, FillsATensor, StaleView, CustomFunction),
        *(PartlyFrozen, Checkpointed, TimeFirstInside, TimeFirstBatches, SharedBlock, HoldsALock),
        *(BranchesOnTheBatch, SkipsOnTheInput, Guarded, DropsLayers, DropsLayersOnTheHost),
        *(NeverDropsLayers, ListsOnlyItsTrunk, PassesPairs, Routed),
    )
} | {
    "KeptForTheLoss": _model(KeptForTheLoss, loss_of_kept),
    "WeightsInTheLoss": _model(KeptForTheLoss, loss_of_weights),
    "GivesADataclass": _model(GivesADataclass, loss_of_dataclass),
    "OneSampleFirst": _model(Plain, batches=_one_sample_first),
}


def _each(outputs, batch):
    return functional.cross_entropy(outputs.mT, batch[1].clamp(min=0), reduction="none")


def masked_mean(outputs, batch):
    mask = batch[1] != 0
    return (_each(outputs, batch) * mask).sum() / mask.sum()


def selected_mean(outputs, batch):
    return _each(outputs, batch)[batch[1] >= 0].mean()


def mean_by_lengths(outputs, batch):
    return (_each(outputs, batch) * (batch[1] >= 0)).sum() / batch[2].sum().clamp(min=1)


def mean_of_sequences(outputs, batch):
    return ((_each(outputs, batch) * (batch[1] >= 0)).sum(1) / batch[2].clamp(min=1)).mean()


def shifted(outputs, batch):
    return functional.cross_entropy(outputs[:, :-1].mT, batch[1][:, 1:])


def weighted_classes(outputs, batch):
    weights = torch.arange(1.0, CLASSES + 1).to(outputs)
    return token_loss(outputs, batch, weight=weights, label_smoothing=0.1)


def ignoring_zero(outputs, batch):
    return nn.CrossEntropyLoss(ignore_index=0)(outputs.flatten(0, 1), batch[1].flatten())


def sum_and_count(outputs, batch):
    return token_loss(outputs, batch, reduction="sum"), (batch[1] >= 0).sum()


def summed(outputs, batch):
    return token_loss(outputs, batch, reduction="sum")


def random_sum(outputs, batch):
    return summed(outputs + 0.1 * torch.randn_like(outputs), batch)


def root_of_a_mean(outputs, batch):
    return outputs.square().mean().sqrt()


def with_a_faint_product(outputs, batch):
    """The small term is a product of two means, as a mixture of experts' balancing loss is."""
    return token_loss(outputs, batch) + 1e-6 * outputs.mean((0, 1)).square().sum()


def mixed_means(outputs, batch):
    return token_loss(outputs, batch) + 1e-4 * outputs.square().mean()


def _loss(loss, **padding):
    return _model(Plain, loss, functools.partial(sequences, **padding))


LOSSES = {
    loss.__name__: _loss(loss)
    for loss in (
        *(selected_mean, mean_by_lengths, mean_of_sequences, shifted, weighted_classes),
        *(sum_and_count, summed, random_sum, root_of_a_mean, with_a_faint_product, mixed_means),
    )
} | {
    "MixesAfterOneSample": _model(TimeFirstBatches, sum_and_count, _one_sample_first),
    "masked_mean": _loss(masked_mean, pad=0),
    "ignoring_zero": _loss(ignoring_zero, pad=0),
    "shifted_left": _loss(shifted, side="left"),
}
