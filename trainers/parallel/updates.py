"""The optimizer step of a split model, with gradient clipping and optional ZeRO-1 sharding."""

from collections.abc import Container, Sequence

import torch
from torch import nn

from rungway.trainers.parallel.distributed import all_reduce, own_rank, world_group
from rungway.trainers.parallel.gradients import Reducer, ReplicatedWeights
from rungway.trainers.parallel.stepping import Stepper


def _assign_owners(replicated: ReplicatedWeights) -> dict[int, list[nn.Parameter]]:
    """Assign each weight to one rank, the largest first to the rank with the least so far.

    Weights are never cut, so the step of any optimizer stays exact.
    """
    owners: dict[int, list[nn.Parameter]] = {rank: [] for rank in replicated.ranks}
    loads = dict.fromkeys(replicated.ranks, 0)
    for weight in sorted(replicated.weights, key=lambda weight: -weight.numel()):
        rank = min(loads, key=loads.__getitem__)
        owners[rank].append(weight)
        loads[rank] += weight.numel()
    return owners


def _as_stored(weight: torch.Tensor) -> torch.Tensor:
    """Return a view of a weight, even a channels-last one, that is contiguous for a collective."""
    return weight.permute(sorted(range(weight.ndim), key=weight.stride, reverse=True))


class Updater:
    """Reduces and clips the gradients, and steps the optimizer on this rank's weights."""

    def __init__(
        self,
        replicated_weights: Sequence[ReplicatedWeights],
        is_sharded: bool,
        clip_norm: float | None,
        counted: Container[nn.Parameter],
        device: torch.device,
    ) -> None:
        """Divide the work. Only the `counted` weights add to the gradient norm here."""
        self.reducer = Reducer(replicated_weights)
        self._weights = [
            weight for replicated in replicated_weights for weight in replicated.weights
        ]
        self._owners = [
            (h, _assign_owners(h)) for h in replicated_weights if is_sharded and h.group is not None
        ]
        elsewhere = {
            weight
            for _, owners in self._owners
            for rank, weights in owners.items()
            for weight in weights
            if rank != own_rank()
        }
        self.stepped = {weight for weight in self._weights if weight not in elsewhere}
        """The weights that this rank's optimizer updates."""
        self._clip_norm = clip_norm
        first = [
            w
            for replicated in replicated_weights
            if replicated.ranks[0] == own_rank()
            for w in replicated.weights
        ]
        self._counted = [weight for weight in first if weight in counted]
        self._device = device

    def step(self, stepper: Stepper, correction: torch.Tensor | None = None) -> None:
        """Update the weights, after scaling the summed gradients by `correction`."""
        self.reducer.finish()
        stepper.unscale(self._weights)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        if correction is not None:
            for gradient in gradients:
                gradient.mul_(correction.to(gradient.dtype))
        if self._clip_norm:
            own = [weight.grad for weight in self._counted if weight.grad is not None]
            squares = torch.zeros((), dtype=torch.float64, device=self._device)
            if own:  # The norm of no gradients is on the host, and copying it would wait.
                squares += nn.utils.get_total_norm(own).double() ** 2
            norm = all_reduce(squares, world_group()).sqrt()
            nn.utils.clip_grads_with_norm_(self._weights, self._clip_norm, norm)
        stepper.step()
        self._share_updates()
        for weight in self._weights:
            weight.grad = None

    @torch.no_grad()
    def _share_updates(self) -> None:
        """Broadcast each weight from the rank whose shard of the optimizer updated it."""
        waits = [
            replicated.group.start(
                "broadcast", _as_stored(weight.data), replicated.ranks.index(rank)
            )
            for replicated, owners in self._owners
            if replicated.group
            for rank, weights in owners.items()
            for weight in weights
        ]
        for wait in waits:
            wait()
