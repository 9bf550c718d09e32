"""Sees what a forward pass changes besides its results: generators, buffers and weights."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rungway.trainers.parallel.normalization import BatchNorm
from rungway.trainers.parallel.seeding import generator_of


def frozen_batch_norm(
    input: Tensor, mean: Tensor | None, variance: Tensor | None, *args: Any, **kwargs: Any
) -> Tensor:
    """Stand in for BatchNorm without mixing samples or changing the statistics."""
    affine = dict(zip(("weight", "bias"), args, strict=False)) | kwargs
    if mean is None or variance is None:
        mean, variance = input.new_zeros(input.shape[1]), input.new_ones(input.shape[1])
    return functional.batch_norm(input, mean, variance, affine.get("weight"), affine.get("bias"))


def host_generators() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def is_in_a_custom_function() -> bool:
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())


def other_buffers(module: nn.Module) -> list[Tensor]:
    """Return copies of the buffers that are not a BatchNorm's."""
    owners = [each for each in module.modules() if not isinstance(each, BatchNorm)]
    return [buffer.clone() for each in owners for buffer in each.buffers(recurse=False)]


def has_buffers(module: nn.Module, before: list[Tensor]) -> bool:
    return all(map(torch.equal, before, other_buffers(module)))


def torch_generators(device: torch.device) -> bytes:
    generators = (torch.default_generator, generator_of(device))
    return b"".join(generator.get_state().numpy().tobytes() for generator in generators)


def writes_a_weight(name: str, args: Any, kwargs: Any) -> bool:
    if name in ("embedding", "embedding_bag"):
        return kwargs.get("max_norm") is not None
    return is_in_place(name) and bool(args) and isinstance(args[0], nn.Parameter)


def is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
