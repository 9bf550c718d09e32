"""Random changes to images, made to a whole batch at once on its device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def draw_augmentations(samples: int, generator: torch.Generator) -> Tensor:
    """Draw one number for each sample, which fixes its augmentation in any batch, rank or pack."""
    return torch.randint(2**30, (samples,), generator=generator)


def augment(images: Tensor, draws: Tensor, kinds: Sequence[str]) -> Tensor:
    """Flip or crop a batch.

    `crop` shifts an image by up to an eighth of its side, and pads with 0.
    """
    if images.ndim != 4:
        shape = tuple(images.shape[1:])
        raise ValueError(f"`augment` needs images of (channels, height, width), not {shape}")
    if "flip" in kinds:
        images = torch.where((draws % 2 == 1).view(-1, 1, 1, 1), images.flip(3), images)
    if "crop" in kinds:
        height, width = images.shape[2:]
        reach = max(1, round(min(height, width) / 8))
        places = 2 * reach + 1
        padded = nn.functional.pad(images, [reach] * 4)
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        each = torch.arange(len(images), device=images.device)
        images = windows[each, :, draws // 2 % places, draws // (2 * places) % places]
    return images
