"""torch's optimizers for a stack: each member has a row of weights and its own settings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class OptimizerSettings(NamedTuple):
    """The settings of one update. Each is a column with a row for each member."""

    rate: Tensor
    decay: Tensor
    momentum: Tensor
    clip_norm: Tensor
    correction: Tensor
    """Adam's bias correction for its second moment."""


class FusedOptimizer:
    """Updates all rows of a stack.

    Only `lr`, `weight_decay` and `momentum` differ between members.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, clips: bool) -> None:
        self._kind = type(optimizer).__name__
        self._defaults: Mapping[str, Any] = optimizer.defaults
        self._clips = clips
        self.moments = {
            "SGD": ("momentum_buffer",),
            "Adam": ("exp_avg", "exp_avg_sq"),
            "AdamW": ("exp_avg", "exp_avg_sq"),
            "RMSprop": ("square_avg", "momentum_buffer"),
            "Adagrad": ("sum",),
        }[self._kind]
        self.counts_updates = self._kind != "SGD"

    def schedule(
        self, rates: Tensor, updates: Sequence[int], constants: Sequence[Sequence[float]]
    ) -> Tensor:
        """Return the `OptimizerSettings` of a whole epoch, as (batch, setting, member, 1).

        `rates` are by member and batch. `constants` are each member's decay, momentum and clip
        norm.
        """
        decay, momentum, clip_norm = torch.tensor(constants, dtype=rates.dtype).T[:, :, None]
        correction = torch.ones((), dtype=rates.dtype)
        if self._kind == "AdamW":
            decay = 1 - rates * decay
        if "betas" in self._defaults:
            count = (torch.tensor(updates)[:, None] + torch.arange(rates.shape[1]) + 1).double()
            first, second = (1 - beta**count for beta in self._defaults["betas"])
            rates, correction = rates / first, second.sqrt()
        columns = [c.expand(rates.shape) for c in (rates, decay, momentum, clip_norm, correction)]
        return torch.stack(columns).permute(2, 0, 1)[..., None].contiguous()

    def update(
        self, weights: Tensor, grads: Tensor, moments: Sequence[Tensor], own: OptimizerSettings
    ) -> None:
        """Update the weights and moments in place. This overwrites `grads`."""
        if self._clips:
            norms = torch.linalg.vector_norm(grads, dim=1, keepdim=True)
            grads.mul_((own.clip_norm / (norms + 1e-6)).clamp(max=1))
        if self._kind == "AdamW":
            weights.mul_(own.decay)
        else:
            grads.addcmul_(weights, own.decay)
        weights.addcmul_(self._direction(grads, moments, own), own.rate, value=-1)

    def _direction(
        self, grads: Tensor, moments: Sequence[Tensor], own: OptimizerSettings
    ) -> Tensor:
        if self._kind == "SGD":
            return torch.addcmul(grads, moments[0], own.momentum, out=moments[0])
        eps = self._defaults["eps"]
        if self._kind == "Adagrad":
            return grads.div_(moments[0].addcmul_(grads, grads).sqrt().add_(eps))
        if self._kind == "RMSprop":
            alpha, (squares, velocity) = self._defaults["alpha"], moments
            squares.mul_(alpha).addcmul_(grads, grads, value=1 - alpha)
            return velocity.mul_(own.momentum).addcdiv_(grads, squares.sqrt().add_(eps))
        (first, second), (means, squares) = self._defaults["betas"], moments
        means.lerp_(grads, 1 - first)
        squares.mul_(second).addcmul_(grads, grads, value=1 - second)
        spread = torch.sqrt(squares, out=grads).div_(own.correction).add_(eps)
        return torch.div(means, spread, out=grads)
