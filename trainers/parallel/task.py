"""What is to be trained, whatever the layout."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

IGNORED = -100  # cross_entropy's mark for padding
LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": nn.functional.cross_entropy,
    # Left to broadcast, outputs of (n, 1) against targets of (n,) would give a wrong loss.
    "mse": lambda out, target: nn.functional.mse_loss(out.reshape_as(target), target.to(out.dtype)),
    "l1": lambda out, target: nn.functional.l1_loss(out.reshape_as(target), target.to(out.dtype)),
}


@dataclass(frozen=True)
class Loss:
    """A mean over a batch."""

    function: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.function(
            outputs.float() if outputs.dtype == torch.bfloat16 else outputs, targets
        )

    @property
    def is_built_in(self) -> bool:
        return self.function in LOSSES.values()

    def has_labels(self, targets: Tensor) -> bool:
        return self.function is nn.functional.cross_entropy and not targets.is_floating_point()

    def may_ignore(self, targets: Tensor) -> bool:
        """Sequences and maps of labels may be padded."""
        return self.has_labels(targets) and targets.ndim > 1

    def counted_share(self, targets: Tensor) -> float:
        if not self.has_labels(targets):
            return 1
        return int((targets != IGNORED).sum()) / targets.numel()

    @staticmethod
    def hits(outputs: Tensor, targets: Tensor) -> Tensor:
        """How many class labels are right, and how many there are."""
        if targets.is_floating_point() or outputs.ndim != targets.ndim + 1:
            return outputs.new_zeros(2, dtype=torch.int64)
        return torch.stack([(outputs.argmax(1) == targets).sum(), (targets != IGNORED).sum()])


@dataclass(frozen=True)
class Task:
    loss: Loss
    make_optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    device: torch.device
    clip_norm: float | None = None
    is_mixed: bool = False

    def precision(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        return (
            torch.autocast(device.type, torch.bfloat16)
            if self.is_mixed
            else contextlib.nullcontext()
        )


@dataclass(frozen=True)
class Epoch:
    batches: Sequence[Tensor]
    """The indices of each batch's samples."""
    load: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From indices to inputs and targets, on the host, and the same on every rank."""
    seed: tuple[int, ...] = ()
    before_update: Callable[[int], None] = lambda batch: None
    stream: Callable[[torch.device], Iterator[tuple[Tensor, Tensor]]] | None = None
    """A quicker way than `load` to get all the batches in turn."""

    @property
    def samples(self) -> int:
        return sum(map(len, self.batches))

    def on(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        if self.stream:
            return self.stream(device)
        return ((x.to(device), y.to(device)) for x, y in map(self.load, self.batches))


class Totals(NamedTuple):
    loss: float
    hits: float = 0
    labels: float = 0
