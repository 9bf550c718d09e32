"""More convolutional architectures for tiles, in a form that can be sent to ranks."""

import functools

import transformers as hf
from architectures import CLASSES, Architecture, UNet, image_batches, map_batches, pixel_loss
from torch import nn


def _batches_of_two_sizes():
    return [*map_batches(22, 19)[:2], *map_batches(17, 27)[2:]]


def _convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [4, 6], "depths": [1, 1], "patch_size": 2}
    return hf.ConvNextV2ForImageClassification(hf.ConvNextV2Config(num_labels=CLASSES, **sizes))


def _unet(norm, up):
    return Architecture(functools.partial(UNet, norm, up), _batches_of_two_sizes, pixel_loss)


BILINEAR_UNET = _unet(nn.BatchNorm2d, "bilinear")
NEAREST_UNET = _unet(functools.partial(nn.InstanceNorm2d, affine=True), "nearest")
CONVNEXT = Architecture(_convnext, functools.partial(image_batches, 29))
