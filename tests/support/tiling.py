"""Seeded operations on images, and a comparison of each on tiles with the whole."""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rungway.trainers.parallel.boxes import whole, within
from rungway.trainers.parallel.distributed import LayoutGroups
from rungway.trainers.parallel.halos import Grid, Patch, gather
from rungway.trainers.parallel.tiles import Tile, across_a_cut

CHANNELS = 4


class Do(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def pair(draw, low, high):
    return draw.randint(low, high), draw.randint(low, high)


def transposed(draw):
    stride = pair(draw, 1, 4)
    extra = tuple(draw.randrange(step) for step in stride)
    options = {"groups": draw.choice([1, 2, 4]), "dilation": pair(draw, 1, 3)}
    layer = nn.ConvTranspose2d(4, 4, pair(draw, 1, 5), stride, pair(draw, 0, 3), extra, **options)
    if draw.random() < 0.3:
        return Do(lambda x, up: up(x, output_size=up(x).shape[-2:]), layer)
    return layer


def interpolation(draw):
    mode = draw.choice(["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
    options = {"mode": mode, "size": pair(draw, 4, 90)}
    if draw.random() < 0.5:
        scale = draw.choice([2, 3, 0.5, 1.5, 0.3, (2.0, 0.7), 1.37])
        options = {"mode": mode, "scale_factor": scale}
        options["recompute_scale_factor"] = draw.choice([None, True])
    if mode.startswith("bi"):
        options |= {"align_corners": draw.random() < 0.5, "antialias": draw.random() < 0.25}
    return Do(lambda x: F.interpolate(x, **options))


def padding(draw):
    mode = draw.choice(["constant", "constant", "reflect", "replicate", "circular"])
    margins = [draw.randint(0 if mode == "circular" else -4, 9) for _ in range(4)]
    return Do(lambda x: F.pad(x, margins, mode, 1.5 if mode == "constant" else None))


def crop(draw):
    rows, columns = (
        slice(draw.randint(0, 8), draw.choice([None, -1, -5, 15]), draw.randint(1, 2)) for _ in "rc"
    )
    return Do(lambda x: x[..., rows, columns])


def last(x):
    return x.permute(0, 2, 3, 1)


def first(x):
    return x.permute(0, 3, 1, 2)


def shuffle_channels(x):
    n, _, rows, columns = x.size()
    return x.view(n, 2, 2, rows, columns).transpose(1, 2).contiguous().view(n, -1, rows, columns)


def drop_path(x):
    return x * x.new_empty((len(x), 1, 1, 1)).bernoulli_(0.7).div_(0.7)


def in_place(x):
    y = first(last(x * 2)).neg_()
    y += x.tanh()
    y.to(x.dtype).mul_(3).clamp_(min=-1)
    y /= 2
    return F.silu(y, inplace=True)


def classes(x):
    return torch.arange(x[:, 0].numel()).view(len(x), *x.shape[-2:]) % 5 - 1


def doing(function, *makers):
    return lambda _: Do(function, *(make() for make in makers))


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


STAY_TILED = {
    "transposed": transposed,
    "interpolation": interpolation,
    "padding": padding,
    "crop": crop,
    "group norm": lambda draw: nn.GroupNorm(draw.choice([1, 2, 4]), 4, affine=draw.random() < 0.7),
    "instance norm": lambda draw: nn.InstanceNorm2d(
        4, affine=draw.random() < 0.5, track_running_stats=draw.random() < 0.5
    ).train(draw.random() < 0.7),
    "reflected conv": lambda _: nn.Conv2d(4, 4, 3, 2, 1, padding_mode="reflect"),
    "pixel shuffle": doing(lambda x: F.pixel_shuffle(x, 2).repeat(1, 4, 1, 1)),
    "pixel unshuffle": doing(lambda x: F.pixel_unshuffle(x[:, :1, :16, :16], 2)),
    "no padding": doing(lambda x: F.pad(x, (0, 0, 0, 0))),
    "pad channels last": doing(lambda x: first(F.pad(last(x[:, :3]), (1, 0, 2, 0, -1, 3)))),
    "convnext": doing(
        lambda x, norm, linear: x + first(linear(F.gelu(norm(last(x))))),
        lambda: nn.LayerNorm(4),
        lambda: nn.Linear(4, 4),
    ),
    "response norm": doing(lambda x: first(last(x) * last(x).norm(2, (1, 2), keepdim=True)) / 9),
    "whole layer norm": doing(
        lambda x: F.layer_norm(x, x.shape[1:], torch.rand(x.shape[1:]).double())
    ),
    "by hand": doing(lambda x: (x - x.mean(1, keepdim=True)) / x.std((2, 3), keepdim=True)),
    "excite": doing(
        lambda x, fc: x * fc(F.adaptive_avg_pool2d(x, 1).flatten(1))[..., None, None].expand_as(x),
        lambda: nn.Linear(4, 4),
    ),
    "strips": doing(lambda x: x * x.mean(3, keepdim=True) + x.sum(2).unsqueeze(2) / 9),
    "pyramid": doing(lambda x: x + F.interpolate(F.adaptive_avg_pool2d(x, (3, 5)), x.shape[2:])),
    "gate": doing(lambda x: x * torch.max(x, dim=1)[0].unsqueeze(1) + x[:, 0][:, None]),
    "stack": doing(lambda x: torch.stack([x, x.tanh()], 1).softmax(1).unbind(1)[0]),
    "stack last": doing(lambda x: torch.stack([x, 1 - x], -1).prod(-1)),
    "halves": doing(lambda x: torch.cat(tensors=x.chunk(2, dim=1)[::-1], axis=1)),
    "keywords": doing(lambda x, c: torch.conv2d(input=x, weight=c.weight, padding="same"), conv),
    "masks": doing(lambda x: torch.where((x > 0) & ~(x > 1), x, 2 / (1 + x**2)).type_as(x)),
    "expand": doing(lambda x: x.narrow(1, 1, 1).narrow(-1, 2, 12).expand(-1, 4, -1, -1)),
    "shuffle": doing(shuffle_channels),
    "drop path": doing(drop_path),
    "in place": doing(in_place),
    "checkpoint": doing(lambda x, c: checkpoint(lambda y: c(c(y)), x, use_reentrant=False), conv),
}
END_WHOLE = {
    "cross entropy": doing(lambda x: F.cross_entropy(x, classes(x), ignore_index=-1)),
    "squared error": doing(lambda x: F.mse_loss(target=x.detach().flatten(), input=-x.flatten())),
    "dice": doing(lambda x: (x.softmax(1) * (classes(x) > 0)[:, None]).sum() / x.abs().sum()),
    "patches": doing(lambda x: x.flatten(2).transpose(1, 2)),
    "moments": doing(lambda x: torch.cat(torch.var_mean(x, (1, 2, 3), correction=0))),
    "maximum": doing(lambda x: x.amax((2, 3)) + F.adaptive_max_pool2d(x, 1)[..., 0, 0]),
    "row": doing(lambda x: x[:, :, 3]),
    "sent": doing(lambda x: across_a_cut(last(x))),
}


def tile_of(images, grid):
    size = tuple(images.shape[2:])
    own = images[within(grid.owned(size)[grid.index], whole(size))]
    return Tile(Patch(own, size, grid.owned(size), grid))


def outcome(name, seed, grid):
    """Return the outputs, the gradients and the buffers of an operation between convolutions."""
    draw = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    operation = (STAY_TILED | END_WHOLE)[name](draw)
    after = [nn.Conv2d(4, 2, 3, padding=1)] * (name in STAY_TILED)
    model = nn.Sequential(conv(), operation, *after).double()
    for weight in operation.parameters():
        nn.init.uniform_(weight, -0.5, 0.5)
    images = torch.randn(2, CHANNELS, *pair(draw, 17, 30)).double().requires_grad_()
    outputs = model(tile_of(images, grid) if grid else images)
    if grid:
        assert isinstance(outputs, Tile) == (name in STAY_TILED)
        outputs = gather(outputs.patch) if name in STAY_TILED else outputs
    loss = (outputs * torch.randn(outputs.shape).double()).sum() / (len(grid.ranks) if grid else 1)
    gradients = torch.autograd.grad(loss, [images, *model.parameters()], materialize_grads=True)
    gradients = torch.cat([gradient.flatten() for gradient in gradients])
    if grid:
        dist.all_reduce(gradients)
    return outputs, gradients, list(model.buffers())


def compare_all(rounds):
    ranks, groups, faults = tuple(range(dist.get_world_size())), LayoutGroups(), {}
    group = groups.make("tiles", [ranks])[ranks]
    groups.connect(torch.device("cpu"))
    shapes = [(n, len(ranks) // n) for n in range(1, len(ranks) + 1) if len(ranks) % n == 0]
    for name in STAY_TILED | END_WHOLE:
        is_drawn = name in ("transposed", "interpolation", "padding", "crop")
        for seed in range(rounds * (6 if is_drawn else 1)):
            shape, fused = shapes[seed % len(shapes)], (1, 3)[seed % 2]
            found = outcome(name, seed, Grid(shape, dist.get_rank(), fused, ranks, group))
            try:
                torch.testing.assert_close(found, outcome(name, seed, None), rtol=0, atol=1e-10)
            except AssertionError as error:
                faults[name, seed] = str(error)
    return faults
