"""An optimizer's steps under a task's settings: fused kernels, and float16's loss scaling."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.parallel.distributed import Group, all_reduce
from rungway.trainers.parallel.task import Task

_HAVE_FUSED_KERNELS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
# These are the defaults of torch's GradScaler.
_FIRST_SCALE, _GROWTH, _BACKOFF, _GROWTH_INTERVAL = 2.0**16, 2.0, 0.5, 2000


def _laid_out_like(weight: Tensor, tensor: Tensor) -> Tensor:
    """Return the tensor with the weight's strides, since fused kernels walk both as flat memory."""
    if tensor.is_sparse or tensor.stride() != weight.stride():
        return torch.empty_like(weight).copy_(tensor.to_dense())
    return tensor


class Stepper:
    """Steps an optimizer through one epoch, and never waits for the device before `finish`.

    torch's GradScaler waits at every step of an optimizer that is not fused, and knows nothing of
    other ranks. Between epochs the scale is kept in the optimizer's first group, as `loss_scale`,
    so that it is saved, cloned and moved between layouts with the optimizer.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, task: Task, ranks: Group = None) -> None:
        """Take over the optimizer, whose state may have been saved under other settings."""
        self._optimizer, self._ranks = optimizer, ranks
        self._is_fused = False
        if isinstance(optimizer, _HAVE_FUSED_KERNELS):
            # Only a fused kernel can skip Adam's count of steps without asking the host.
            self._fuse(task.fused_optimizer or task.scales_loss or optimizer.defaults["fused"])
        self._scale: Tensor | None = None
        if task.scales_loss:
            scale, good_steps = optimizer.param_groups[0].get("loss_scale", (_FIRST_SCALE, 0))
            self._scale = torch.full((), scale, dtype=torch.float32, device=task.device)
            self._good_steps = torch.full((), good_steps, dtype=torch.int32, device=task.device)
            self._overflowed = torch.zeros_like(self._scale)

    def _fuse(self, fused: bool | None) -> None:
        self._is_fused = bool(fused)
        for group in self._optimizer.param_groups:
            group["fused"] = fused
        for weight, state in self._optimizer.state.items():
            for name, value in state.items():
                if name == "step":
                    state[name] = value.to(weight.device if fused else "cpu")
                elif fused and value is not None:
                    state[name] = _laid_out_like(weight, value)

    def scaled(self, loss: Tensor) -> Tensor:
        """Return what to run the backward pass from."""
        return loss if self._scale is None else loss * self._scale

    @torch.no_grad()
    def unscale(self, weights: Iterable[nn.Parameter]) -> None:
        """Give the gradients their true size, and agree with all ranks on any overflow."""
        if self._scale is None:
            return
        gradients = []
        for weight in weights:
            if weight.grad is not None:
                weight.grad = weight.grad.to_dense()
                gradients.append(weight.grad)
        self._overflowed.zero_()
        if gradients:
            torch._amp_foreach_non_finite_check_and_unscale_(
                gradients, self._overflowed, self._scale.reciprocal()
            )
        all_reduce(self._overflowed, self._ranks).clamp_(max=1)

    def step(self) -> None:
        """Update the weights, unless a gradient overflowed."""
        optimizer: Any = self._optimizer
        if self._is_fused:
            self._prepare_fused_step()
        if self._scale is None:
            optimizer.step()
            return
        if self._is_fused:
            optimizer.found_inf = self._overflowed
            optimizer.step()
            del optimizer.found_inf
        else:
            self._step_or_undo()
        torch._amp_update_scale_(
            self._scale, self._good_steps, self._overflowed, _GROWTH, _BACKOFF, _GROWTH_INTERVAL
        )

    @torch.no_grad()
    def _prepare_fused_step(self) -> None:
        for group in self._optimizer.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight.grad = _laid_out_like(weight, weight.grad)
                # Fused SGD leaves a new buffer uninitialized if it skips its first step.
                if group.get("momentum") and "momentum_buffer" not in self._optimizer.state[weight]:
                    self._optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def _step_or_undo(self) -> None:
        """Step, and after an overflow put back the weights and moments. New moments start at 0."""
        before = {tensor: tensor.clone() for tensor in self._weights_and_moments()}
        self._optimizer.step()
        overflowed, zero = self._overflowed.bool(), torch.zeros_like(self._overflowed)
        for tensor in self._weights_and_moments():
            tensor.copy_(torch.where(overflowed, before.get(tensor, zero), tensor))

    def _weights_and_moments(self) -> list[Tensor]:
        weights = [w for group in self._optimizer.param_groups for w in group["params"]]
        weights = [weight for weight in weights if weight.grad is not None]
        states = (self._optimizer.state.get(weight, {}) for weight in weights)
        return weights + [v for state in states for name, v in state.items() if name != "step"]

    def finish(self) -> None:
        """Store the loss scale with the optimizer. This waits for the device."""
        if self._scale is not None:
            scale = (float(self._scale), int(self._good_steps))
            self._optimizer.param_groups[0]["loss_scale"] = scale
