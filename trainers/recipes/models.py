"""The built-in models. Each is an `nn.Sequential` that fits itself to the data's shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


def build_model(
    name: str, params: Mapping[str, Any], shape: Sequence[int], outputs: int
) -> nn.Module:
    """`shape` is that of one input, such as (1, 28, 28); `outputs` is the number of classes."""
    if name != "mlp" and len(shape) != 3:
        raise ValueError(f"{name} needs images of (channels, height, width), not {tuple(shape)}")
    return {"mlp": _mlp, "lenet": _lenet, "resnet": _resnet}[name](params, shape, outputs)


def _mlp(params: Mapping[str, Any], shape: Sequence[int], outputs: int) -> nn.Module:
    activation = params.get("activation", "relu")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation {activation!r} is not one of {', '.join(_ACTIVATIONS)}")
    model = nn.Sequential(nn.Flatten())
    features, width = math.prod(shape), params.get("width", 128)
    for _ in range(params.get("depth", 2)):
        model.append(nn.Linear(features, width))
        model.append(_ACTIVATIONS[activation]())
        model.append(nn.Dropout(params.get("dropout", 0.0)))
        features = width
    return model.append(nn.Linear(features, outputs))


def _lenet(params: Mapping[str, Any], shape: Sequence[int], outputs: int) -> nn.Module:
    channels, rows, columns = shape
    width = params.get("width", 120)
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *(nn.Linear(16 * (rows // 4) * (columns // 4), width), nn.ReLU()),
        nn.Dropout(params.get("dropout", 0.0)),
        *(nn.Linear(width, 84), nn.ReLU()),
        nn.Linear(84, outputs),
    )


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            _convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.relu(self.body(images) + self.shortcut(images))


def _resnet(params: Mapping[str, Any], shape: Sequence[int], outputs: int) -> nn.Module:
    depth, width = params.get("depth", 20), params.get("width", 16)
    if depth < 8 or depth % 6 != 2:
        raise ValueError(f"a resnet's depth is 6n + 2, such as 8, 14, 20 or 32; got {depth}")
    model = nn.Sequential(_convolution(shape[0], width, 3, 1), nn.ReLU())
    for stage in range(3):
        for block in range(depth // 6):
            stride = 2 if stage and not block else 1
            model.append(_ResidualBlock(width, width * stride, stride))
            width *= stride
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, outputs)])
