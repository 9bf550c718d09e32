"""More convolutional architectures for tiles, in a form that can be sent to ranks."""

import functools

import transformers as hf
from architectures import CLASSES, Architecture, UNet, image_batches, map_batches, pixel_loss
from torch import nn
from torch.nn import functional
from transformers.modeling_outputs import SemanticSegmenterOutput


def _batches_of_two_sizes():
    return [*map_batches(22, 19)[:2], *map_batches(17, 27)[2:]]


def _convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [4, 6], "depths": [1, 1], "patch_size": 2}
    return hf.ConvNextV2ForImageClassification(hf.ConvNextV2Config(num_labels=CLASSES, **sizes))


class Segmenter(nn.Module):
    """Computes its own loss, on logits that it has resized to the labels."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 3, 3, 2, 1, padding_mode="reflect")
        self.trunk = UNet()

    def forward(self, images, labels):
        logits = self.trunk(self.stem(images))
        logits = functional.interpolate(logits, labels.shape[-2:], mode="bicubic")
        loss = functional.cross_entropy(logits, labels)
        return SemanticSegmenterOutput(loss=loss, logits=logits)


def _labelled_maps():
    return [{"images": images, "labels": labels} for images, labels in map_batches(25, 19)]


def _unet(norm, up):
    return Architecture(functools.partial(UNet, norm, up), _batches_of_two_sizes, pixel_loss)


BILINEAR_UNET = _unet(nn.BatchNorm2d, "bilinear")
NEAREST_UNET = _unet(functools.partial(nn.InstanceNorm2d, affine=True), "nearest")
SEGMENTER = Architecture(Segmenter, _labelled_maps)
CONVNEXT = Architecture(_convnext, functools.partial(image_batches, 29))
