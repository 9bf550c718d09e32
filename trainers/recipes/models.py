"""The built-in models. Each is an `nn.Sequential` that fits itself to the data's shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from rungway.trainers.recipes.language import lstm, transformer

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


def activation_named(name: str) -> type[nn.Module]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def build_model(
    name: str, params: Mapping[str, Any], shape: Sequence[int], outputs: int
) -> nn.Module:
    """Build a built-in model.

    `shape` is that of one input, such as (1, 28, 28), and `outputs` is the number of classes.
    """
    for_images = {"lenet": _lenet, "resnet": _resnet, "alexnet": _alexnet}
    for_text = {"transformer": transformer, "lstm": lstm}
    if name in for_images and len(shape) != 3:
        raise ValueError(f"{name} needs images of (channels, height, width), not {tuple(shape)}")
    if name in for_text and len(shape) != 1:
        raise ValueError(f"{name} needs rows of tokens, not samples of shape {tuple(shape)}")
    return {"mlp": _mlp, **for_images, **for_text}[name](params, shape, outputs)


def _mlp(params: Mapping[str, Any], shape: Sequence[int], outputs: int) -> nn.Module:
    activation = activation_named(params.get("activation", "relu"))
    model = nn.Sequential(nn.Flatten())
    features, width = math.prod(shape), params.get("width", 128)
    for _ in range(params.get("depth", 2)):
        model.append(nn.Linear(features, width))
        model.append(activation())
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


def _alexnet(params: Mapping[str, Any], shape: Sequence[int], outputs: int) -> nn.Module:
    """Build AlexNet, whose usual `width` is 64. Images under 64 pixels get a finer first layer."""
    channels, *sides = shape
    width, dropout = params.get("width", 64), params.get("dropout", 0.5)
    is_small = min(sides) < 64
    first = nn.Conv2d(channels, width, *((3, 1, 1) if is_small else (11, 4, 2)))
    sides = sides if is_small else [(side - 7) // 4 + 1 for side in sides]
    for _ in range(3):
        sides = [(side - 3 + 2 * is_small) // 2 + 1 for side in sides]

    def pool() -> nn.Module:
        return nn.MaxPool2d(3, 2, padding=int(is_small))

    return nn.Sequential(
        *(first, nn.ReLU(), pool()),
        *(nn.Conv2d(width, 3 * width, 5, padding=2), nn.ReLU(), pool()),
        *(nn.Conv2d(3 * width, 6 * width, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(6 * width, 4 * width, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(4 * width, 4 * width, 3, padding=1), nn.ReLU(), pool()),
        nn.Flatten(),
        *(nn.Dropout(dropout), nn.Linear(4 * width * math.prod(sides), 64 * width), nn.ReLU()),
        *(nn.Dropout(dropout), nn.Linear(64 * width, 64 * width), nn.ReLU()),
        nn.Linear(64 * width, outputs),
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
