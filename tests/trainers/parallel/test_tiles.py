"""Each operation on tiles gives torch's values and gradients, or is refused."""

import random

import pytest
import torch
from ranks import on_ranks
from tiling import END_WHOLE, STAY_TILED, compare_all, last, tile_of
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from rungway.trainers.parallel.halos import Grid
from rungway.trainers.parallel.layout import LayoutError


@pytest.mark.slow
def test_operations_give_torchs_values_and_gradients_on_every_grid():
    assert on_ranks(4, compare_all, 3) == [{}] * 4


def dry_tile():
    return tile_of(torch.randn(2, 4, 9, 8, requires_grad=True) * 1, Grid((2, 2), 0))


def test_a_tile_passes_a_models_own_checks():
    tile = dry_tile()
    assert isinstance(tile, torch.Tensor)
    assert torch.is_tensor(tile)
    assert (tile.shape[-2:], tile.size(), tile.size(-1)) == ((9, 8), (2, 4, 9, 8), 8)
    assert (tile.ndim, len(tile), tile.numel(), last(tile).shape) == (4, 2, 576, (2, 9, 8, 4))
    assert tile.requires_grad
    assert not tile.detach().requires_grad
    assert (tile._version, tile.relu_()._version) == (0, 1)
    assert f"{tile}" == "Tile(shape=(2, 4, 9, 8), dtype=torch.float32)"


def test_nearest_interpolation_gives_the_gradient_to_the_pixels_that_it_read():
    # At these sizes torch's own backward pass picks other pixels than its forward pass.
    images = torch.arange(40 * 13.0).double().view(1, 1, 40, 13).requires_grad_()
    options = {"size": (46, 85), "mode": "nearest-exact"}
    read = F.interpolate(images.detach(), **options).long().flatten()
    F.interpolate(tile_of(images * 1, Grid((1, 1), 0)), **options).sum().backward()
    assert images.grad.flatten().tolist() == read.bincount().tolist()


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", [*STAY_TILED, *sorted(set(END_WHOLE) - {"sent"})])
def test_function_modes_see_the_same_calls_as_for_a_tensor(name):
    operation = (STAY_TILED | END_WHOLE)[name](random.Random(0)).double()
    images, seen = torch.randn(2, 4, 20, 20).double(), []
    for given in (images, tile_of(images, Grid((2, 1), 0))):
        with Calls() as calls:
            operation(given)
        seen.append([name for name in calls.names if name != "__get__"])
    assert seen[0] == seen[1]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def write_under_no_grad(x):
    with torch.no_grad():
        x.clamp_(0, 1)


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (lambda x: x.flip(2), "`flip` cannot"),
        (lambda x: x.softmax(-1), "along the rows or columns, `softmax`"),
        (lambda x: torch.cat([x, x], 2), "along the rows or columns, `cat`"),
        (lambda x: x[x > 0], "`indexing` by a tensor"),
        (lambda x: bool(x), "`bool`"),
        (lambda x: x.__setitem__(0, 1), "`setitem`"),
        (lambda x: F.linear(x, torch.ones(3, 8)), "`linear`"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True), "`max_pool2d_with_indices`"),
        (lambda x: F.max_pool2d(last(x), 2), "of a reshaped image"),
        (lambda x: x[..., :8, :] + x[..., :8, :].transpose(2, 3), "in different orders"),
        (lambda x: torch.ones(x.shape).add_(x), "in place on a whole tensor"),
        (lambda x: (x[:, :1].sigmoid_(), x + 1), "on a slice or view at test_tiles.py"),
        (lambda x: (view := last(x), x.relu_(), view + 1), "on a slice or view"),
        (lambda x: (x.flatten(1).relu_(), x + 1), "on a slice or view"),
        (lambda x: (x.flatten(2).mT, x.relu_()), "has a flattened view"),
        (write_under_no_grad, "under no_grad"),
        (Doubled.apply, "an autograd.Function"),
        (lambda x: torch.add(x, 1, out=x), "with `out`"),
    ],
)
def test_an_operation_without_a_rule_is_refused(operation, cause):
    with pytest.raises(LayoutError, match=cause):
        operation(dry_tile())
