"""Tries an optimizer on small stand-ins, to see whether it can step parts of a model apart."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn, optim

from rungway.trainers.common import randomness
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.lines import definition_of

_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad)
_SIDE, _STEPS, _RATE = 4, 3, 0.1


def check_optimizer(optimizer: optim.Optimizer, layout: Layout, device: torch.device) -> None:
    """Raise `LayoutError` if the optimizer would step a rank's part otherwise than the whole."""
    cutters = {"tensor": layout.tensor > 1, "shard_weights": layout.shard_weights}
    dividers = {"layer": len(layout.stages) > 1, "shard_optimizer": layout.shard_optimizer}
    cut, divided = ([key for key, is_on in keys.items() if is_on] for keys in (cutters, dividers))
    if type(optimizer) in _ELEMENTWISE or not (cut or divided):
        return
    name, line = type(optimizer).__name__, definition_of(type(optimizer).step)
    where = f". See {line}" if line else ""
    updates = functools.partial(_updates, optimizer, device)
    generators = randomness.capture()
    try:
        whole = updates(_SIDE, every=1)
        couples = _differ(whole, updates(_SIDE, every=2))
        mixes = bool(cut) and _differ(whole, updates(_SIDE // 2, every=1))
    except Exception as error:
        raise LayoutError(
            f"the optimizer {name} could not be tried on a part of the weights, which "
            f"`{(cut or divided)[0]}` needs ({error}); use only `data`{where}"
        ) from error
    finally:
        randomness.restore(generators)
    if couples:
        raise LayoutError(
            f"the optimizer {name} updates each weight with regard to the others, which "
            f"`{(cut or divided)[0]}` leaves to other ranks; use only `data`{where}"
        )
    if mixes:
        raise LayoutError(
            f"the optimizer {name} updates each weight as a whole, and `{cut[0]}` gives a rank "
            f"only a part of it; use `layer`, or `data` with `shard_optimizer`{where}"
        )


def _corner(tensor: Tensor, side: int) -> Tensor:
    return tensor[(slice(side),) * tensor.ndim]


def _differ(whole: dict[int, Tensor], parts: dict[int, Tensor]) -> bool:
    return any(
        not torch.allclose(whole[at][tuple(map(slice, part.shape))], part, 1e-4, 1e-6)
        for at, part in parts.items()
    )


def _updates(
    optimizer: optim.Optimizer, device: torch.device, side: int, every: int
) -> dict[int, Tensor]:
    """Step a copy on a corner of every n-th weight, and return each one's change by its number."""
    generator = torch.Generator().manual_seed(0)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]

    def drawn(weight: Tensor) -> Tensor:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        values = torch.randn(_corner(weight, _SIDE).shape, generator=generator, dtype=dtype)
        return _corner(values, side).to(device, copy=True).contiguous()

    small = [nn.Parameter(drawn(weight)) for weight in weights]
    copies: dict[int, Any] = dict(zip(map(id, weights), small, strict=True))
    for weight, own in zip(weights, small, strict=True):
        for value in optimizer.state.get(weight, {}).values():
            if isinstance(value, Tensor) and value.ndim and value.shape == weight.shape:
                copies[id(value)] = torch.zeros_like(own)
    # Copying the optimizer itself would drop its attributes. A schedule has wrapped its `step`.
    tried = copies[id(optimizer)] = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key != "step":
            is_hooks = key.endswith("_hooks")
            vars(tried)[key] = {} if is_hooks else copy.deepcopy(value, copies)
    stepped = {at: own for at, own in enumerate(small) if at % every == 0}
    for group in tried.param_groups:
        if group.get("lr") is not None:  # A warm-up starts at 0.
            group["lr"] = _RATE
    before = [own.detach().clone() for own in small]
    for step in range(_STEPS):
        for at, weight in enumerate(weights):
            gradient = drawn(weight) * 4**step  # It grows, to meet any clipping.
            small[at].grad = gradient if at in stepped else None
        tried.step()
    return {at: own.detach() - before[at] for at, own in stepped.items()}
