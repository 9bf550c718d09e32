"""The optimizer's step on a split model."""

from collections.abc import Callable, Container, Iterable, Sequence

import torch
from torch import nn

from rungway.trainers.parallel.gradients import Holding, Reducer
from rungway.trainers.parallel.network import everyone, own_rank, summed

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def _deal(holding: Holding) -> dict[int, list[nn.Parameter]]:
    """Whole weights, the largest first to whoever has least; so any optimizer stays exact."""
    dealt: dict[int, list[nn.Parameter]] = {rank: [] for rank in holding.ranks}
    loads = dict.fromkeys(holding.ranks, 0)
    for weight in sorted(holding.weights, key=lambda weight: -weight.numel()):
        rank = min(loads, key=loads.__getitem__)
        dealt[rank].append(weight)
        loads[rank] += weight.numel()
    return dealt


class Updater:
    def __init__(
        self,
        holdings: Sequence[Holding],
        make_optimizer: MakeOptimizer,
        is_sharded: bool,
        clip_norm: float | None,
        counted: Container[nn.Parameter],
        device: torch.device,
    ) -> None:
        """`counted` are the weights whose gradients this lane adds to the norm."""
        self.reducer = Reducer(holdings)
        self._weights = [weight for holding in holdings for weight in holding.weights]
        self._dealt = [(h, _deal(h)) for h in holdings if is_sharded and h.group is not None]
        elsewhere = {
            weight
            for _, dealt in self._dealt
            for rank, weights in dealt.items()
            for weight in weights
            if rank != own_rank()
        }
        self.optimizer = make_optimizer(w for w in self._weights if w not in elsewhere)
        self._clip_norm = clip_norm
        first = [
            w for holding in holdings if holding.ranks[0] == own_rank() for w in holding.weights
        ]
        self._counted = [weight for weight in first if weight in counted]
        self._device = device

    def step(self, correction: torch.Tensor | None = None) -> None:
        """`correction` scales the summed gradients."""
        self.reducer.finish()
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        if correction is not None:
            for gradient in gradients:
                gradient.mul_(correction.to(gradient.dtype))
        if self._clip_norm:
            own = [weight.grad for weight in self._counted if weight.grad is not None]
            squares = nn.utils.get_total_norm(own).to(self._device, torch.float64) ** 2
            norm = summed(squares, everyone()).sqrt()
            nn.utils.clip_grads_with_norm_(self._weights, self._clip_norm, norm)
        self.optimizer.step()
        self._share_updates()
        for weight in self._weights:
            weight.grad = None

    @torch.no_grad()
    def _share_updates(self) -> None:
        waits = [
            holding.group.start("broadcast", weight.data, holding.ranks.index(rank))
            for holding, dealt in self._dealt
            if holding.group
            for rank, weights in dealt.items()
            for weight in weights
        ]
        for wait in waits:
            wait()
