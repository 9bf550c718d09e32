"""Operations on tiles keep to the device, and never make the host wait."""

import random

import pytest
import torch
from tiling import STAY_TILED, tile_of

from rungway.trainers.parallel.halos import Grid, gather


@pytest.mark.parametrize(
    "name", ["transposed", "interpolation", "reflected conv", "group norm", "pyramid", "convnext"]
)
def test_an_operation_on_a_tile_is_exact_and_makes_no_wait(gpu, name):
    operation = STAY_TILED[name](random.Random(0)).to("cuda", torch.float64)
    images = torch.randn(2, 4, 21, 18, dtype=torch.float64, device="cuda", requires_grad=True)
    with gpu.no_waits():
        outputs = gather(operation(tile_of(images, Grid((1, 1), 0))).patch)
        found = outputs, torch.autograd.grad(outputs.sin().sum(), images)
    outputs = operation(images)
    torch.testing.assert_close(found, (outputs, torch.autograd.grad(outputs.sin().sum(), images)))
