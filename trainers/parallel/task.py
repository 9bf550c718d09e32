"""The loss, optimizer and batches of a training, which are the same under every layout."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from rungway.trainers.parallel.backends import cuda_flags
from rungway.trainers.parallel.batches import Batch, count_samples, take, tensors_of
from rungway.trainers.parallel.counting import IGNORED, Count
from rungway.trainers.parallel.devices import FollowDevice, upload_batch

Pairs = Generator[Batch, None, None]
Precision = Callable[[torch.device], contextlib.AbstractContextManager[Any]]
_SAMPLES, _SAMPLE_BYTES = 64, 2**26
LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": nn.functional.cross_entropy,
    # Left to broadcast, outputs of (n, 1) against targets of (n,) would give a wrong loss.
    "mse": lambda out, target: nn.functional.mse_loss(out.reshape_as(target), target.to(out.dtype)),
    "l1": lambda out, target: nn.functional.l1_loss(out.reshape_as(target), target.to(out.dtype)),
}


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


@dataclass(frozen=True)
class Loss:
    """A loss function of the outputs and the targets, which returns the mean over a batch.

    Tensors that a user's function holds, such as class weights, follow the outputs to their device.
    """

    function: Callable[[Any, Any], Any]
    _copies: WeakTensorKeyDictionary = field(
        default_factory=WeakTensorKeyDictionary, init=False, repr=False, compare=False
    )

    def __call__(self, outputs: Tensor, targets: Tensor) -> Any:
        is_half = outputs.dtype in (torch.bfloat16, torch.float16)
        outputs = outputs.float() if is_half else outputs
        if self.is_built_in or not (torch.cuda.is_available() or outputs.dtype == torch.float64):
            return self.function(outputs, targets)
        with FollowDevice(outputs.device, self._copies):
            return self.function(outputs, targets)

    @property
    def is_built_in(self) -> bool:
        return self.function in LOSSES.values()

    def has_labels(self, targets: Tensor) -> bool:
        """Return whether the targets are class labels for the built-in cross entropy."""
        return self.function is nn.functional.cross_entropy and not targets.is_floating_point()

    def of_batch(self, outputs: Any, batch: Batch) -> Any:
        """Return a batch's mean loss, or the pair of a sum and a count."""
        return self(outputs, batch[1])

    def exactly(self, outputs: Any, batch: Batch) -> Any:
        """Return what `of_batch` does, without mixed precision."""
        return self.of_batch(outputs, batch)

    def count_for(self, batch: Batch) -> Count:
        """Return what a built-in loss is the mean of."""
        return Count(1) if self.has_labels(batch[1]) else Count()

    def hits_in(self, outputs: Any, batch: Batch) -> Tensor | None:
        return self.hits(outputs, batch[1])

    @staticmethod
    def hits(outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the number of correct predictions and the number of class labels."""
        if targets.is_floating_point() or outputs.ndim != targets.ndim + 1:
            return outputs.new_zeros(2, dtype=torch.int64)
        return torch.stack([(outputs.argmax(1) == targets).sum(), (targets != IGNORED).sum()])


@dataclass(frozen=True)
class BatchLoss(Loss):
    """A loss function of the outputs and the whole batch."""

    precision: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    @property
    def is_built_in(self) -> bool:
        return False

    def of_batch(self, outputs: Any, batch: Batch) -> Any:
        with self.precision():
            return self.function(outputs, batch)

    def exactly(self, outputs: Any, batch: Batch) -> Any:
        return self.function(outputs, batch)

    def hits_in(self, outputs: Any, batch: Batch) -> Tensor | None:
        return None


@dataclass(frozen=True)
class Task:
    """How to train a model: its loss, optimizer, device, gradient clipping and precision."""

    loss: Loss
    make_optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    device: torch.device
    clip_norm: float | None = None
    is_mixed: bool = False
    mixed_dtype: torch.dtype = torch.bfloat16
    """The type in which autocast computes, if `is_mixed`."""
    allows_tf32: bool = False
    channels_last: bool = False
    fused_optimizer: bool = False
    compile: bool = False
    cudnn_benchmark: bool | None = None
    """None leaves the switch as the user's code has set it."""

    @property
    def scales_loss(self) -> bool:
        """Whether the loss must be scaled, so that float16 gradients do not underflow."""
        return self.is_mixed and self.mixed_dtype == torch.float16

    @property
    def puts_channels_last(self) -> bool:
        """Whether `channels_last` applies, which it does only on a GPU.

        On a CPU, torch 2.13 can corrupt memory in the backward pass of a strided 1x1 convolution.
        """
        return self.channels_last and self.device.type == "cuda"

    def backend_flags(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which all of the training runs, backward passes included."""
        if self.device.type != "cuda":
            return contextlib.nullcontext()
        return cuda_flags(self.allows_tf32, self.cudnn_benchmark)

    def precision(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which forward passes run: autocast, under mixed precision."""
        return (
            torch.autocast(device.type, self.mixed_dtype)
            if self.is_mixed
            else contextlib.nullcontext()
        )


@dataclass(frozen=True)
class Epoch:
    """One pass over a data set, as batches that any rank can load."""

    batches: Sequence[Tensor]
    """The indices of each batch's samples."""
    load: Callable[[Tensor], Batch]
    """Loads the samples of some indices on the host. All ranks get the same ones."""
    seed: tuple[int, ...] = ()
    before_update: Callable[[int], None] = lambda batch: None
    stream: Callable[[Sequence[Tensor], torch.device, bool], Pairs] | None = None
    """Does the work of `read`, faster than `load` would."""
    whole: Batch | None = None
    """The epoch's one batch, if every rank has all of it already."""
    counts: Tensor | None = None
    """How many terms each sample of `whole` adds to the mean loss. A (sum, count) has none."""

    @classmethod
    def of(cls, batch: Batch, seed: tuple[int, ...] = (), counts: Tensor | None = None) -> "Epoch":
        """Return an epoch of just this batch."""
        indices = torch.arange(count_samples(batch))
        return cls([indices], functools.partial(take, batch), seed, whole=batch, counts=counts)

    def sample(self) -> Batch:
        """Return a few samples on the host, from all over the data, which may be sorted."""
        if self.whole is not None:
            return self.whole
        indices = torch.cat(list(self.batches))
        size = sum(tensor.nbytes for tensor in tensors_of(self.load(indices[:1])))
        order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
        return self.load(indices[order[: min(max(_SAMPLE_BYTES // size, 2), _SAMPLES)]])

    @property
    def samples(self) -> int:
        return sum(map(len, self.batches))

    def on(self, device: torch.device) -> Pairs:
        """Yield the inputs and targets of each batch on `device`."""
        return self.read(self.batches, device, may_keep=True)

    def read(self, parts: Sequence[Tensor], device: torch.device, may_keep: bool) -> Pairs:
        """Yield the inputs and targets of each part's indices on `device`, and never wait for it.

        With `may_keep`, the whole data set may first be copied to the device, and stay there.
        """
        if self.stream:
            return self.stream(parts, device, may_keep)
        return (upload_batch(self.load(part), device) for part in parts)


class Totals(NamedTuple):
    """The mean loss of an epoch, with its numbers of correct predictions and of labels."""

    loss: float
    hits: float = 0
    labels: float = 0
