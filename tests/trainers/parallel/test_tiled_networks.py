"""Unchanged convolutional networks train exactly on tiles, and in less memory."""

import pytest
import torch
from architectures import Training, UNet, train_together
from tiled_networks import BILINEAR_UNET, CONVNEXT, NEAREST_UNET, SEGMENTER
from tiling import tile_of

from rungway.trainers.common.memory import tracing
from rungway.trainers.parallel.halos import Grid

pytestmark = pytest.mark.slow

TRAININGS = {
    "fused halos": Training("unet", {"spatial": 4, "halo": "fused"}),
    "skips cross a cut": Training("unet", {"spatial": 2, "layer": 2, "microbatches": 2}),
    "statistics stay in a replica": Training(NEAREST_UNET, {"spatial": 2, "data": 2}),
    "recomputed": Training(BILINEAR_UNET, {"spatial": 2, "layer": 2, "recompute": True}),
    "model outputs": Training("resnet", {"spatial": 2, "layer": 2}),
    "channels last": Training(CONVNEXT, {"spatial": 2, "layer": 2}),
    "own loss": Training(SEGMENTER, {"spatial": 2, "data": 2, "shard_weights": True}),
    "patch embedding": Training("vit", {"spatial": 4}),
}


@pytest.fixture(scope="module")
def results():
    return dict(zip(TRAININGS, train_together(list(TRAININGS.values())), strict=True))


@pytest.mark.parametrize("name", TRAININGS)
def test_a_network_on_tiles_trains_as_in_one_process(name, results):
    TRAININGS[name].assert_exact(results[name])


@pytest.mark.parametrize("up", ["transposed", "bilinear"])
def test_the_peak_memory_of_a_unets_trunk_falls_with_the_tiles(up):
    model, images = UNet(up=up), torch.randn(1, 3, 203, 197)

    def peak(grid):
        with tracing(images.device) as use:
            outputs = model(tile_of(images, grid)).patch.local if grid else model(images)
            outputs.square().sum().backward()
        return use.peak

    whole = peak(None)
    assert peak(Grid((2, 2), 3)) < 1.5 * whole / 4
    assert peak(Grid((4, 4), 5)) < 1.5 * whole / 16
