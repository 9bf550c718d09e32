"""The loss, optimizer and batches of a training, which are the same under every layout."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from rungway.trainers.parallel.backends import cuda_flags
from rungway.trainers.parallel.batches import Batch, count_samples, map_tensors, take, tensors_of
from rungway.trainers.parallel.counting import IGNORED, Count
from rungway.trainers.parallel.devices import FollowDevice, upload_batch

Pairs = Generator[Batch, None, None]
Precision = Callable[[torch.device], contextlib.AbstractContextManager[Any]]
_SAMPLES, _SAMPLE_BYTES, _SAMPLED_BATCHES = 64, 2**26, 1024
LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": nn.functional.cross_entropy,
    # Left to broadcast, outputs of (n, 1) against targets of (n,) would give a wrong loss.
    "mse": lambda out, target: nn.functional.mse_loss(out.reshape_as(target), target.to(out.dtype)),
    "l1": lambda out, target: nn.functional.l1_loss(out.reshape_as(target), target.to(out.dtype)),
}


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def output_named(outputs: Any, name: str) -> Any:
    """Return an entry or an attribute of a model's outputs, or None."""
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def logits_of(outputs: Any) -> Tensor | None:
    """Return the outputs if they are a tensor, or else their `logits`."""
    logits = outputs if isinstance(outputs, Tensor) else output_named(outputs, "logits")
    return logits if isinstance(logits, Tensor) else None


def are_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def class_dims(logits: Sequence[int], labels: Sequence[int]) -> list[int]:
    """Return the dimensions, of 1 and -1, that may hold the classes, given the two shapes."""
    if len(logits) != len(labels) + 1 or len(logits) < 3:
        return []
    others = {1: logits[2:], -1: logits[1:-1]}
    return [dim for dim, shape in others.items() if shape == labels[1:]]


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


@dataclass(frozen=True)
class Loss:
    """A loss function of the outputs and the targets, which returns the mean over a batch.

    Tensors that a user's function holds, such as class weights, follow the outputs to their device.
    """

    function: Callable[[Any, Any], Any]
    class_dim: int | None = field(default=None, kw_only=True)
    """The logits' dimension of classes, 1 or -1. With None, their shape and the labels' tell."""
    refuses_ties: bool = field(default=False, kw_only=True)
    """Whether it is an error if both would fit the shapes. Otherwise it is then 1."""
    _copies: WeakTensorKeyDictionary = field(
        default_factory=WeakTensorKeyDictionary, init=False, repr=False, compare=False
    )

    def __call__(self, outputs: Any, targets: Any) -> Any:
        if self.function in LOSSES.values():
            return self._built_in(outputs, targets)
        outputs = widened(outputs) if isinstance(outputs, Tensor) else map_tensors(widened, outputs)
        tensors = [outputs] if isinstance(outputs, Tensor) else tensors_of(outputs)
        is_wide = any(tensor.dtype == torch.float64 for tensor in tensors)
        if not (tensors and (is_wide or torch.cuda.is_available())):
            return self.function(outputs, targets)
        with FollowDevice(tensors[0].device, self._copies):
            return self.function(outputs, targets)

    def _built_in(self, outputs: Any, targets: Tensor) -> Any:
        if (logits := logits_of(outputs)) is None:
            raise TypeError(
                f"the model returned a {type(outputs).__name__} with no `logits`; return a "
                "tensor, or give the recipe a `loss` of your own"
            )
        if self.function is nn.functional.cross_entropy:
            logits, targets = self.classes_second(logits, targets)
        return self.function(widened(logits), targets)

    def has_classes_last(self, logits: Sequence[int], labels: Sequence[int]) -> bool:
        """Return whether logits of this shape are (batch, time, ..., classes)."""
        if self.class_dim is not None or len(logits) < 3:
            return self.class_dim == -1 and len(logits) > 2
        dims = class_dims(logits, labels)
        if len(dims) == 2 and self.refuses_ties:
            raise ValueError(
                f"logits of shape {tuple(logits)} may have their classes second or last; set the "
                "recipe's `class_dim` to 1 or -1"
            )
        return dims == [-1]

    def classes_second(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the targets as torch's cross entropy takes them."""
        if not self.has_classes_last(logits.shape, targets.shape):
            return logits, targets
        if targets.shape[: logits.ndim - 1] != logits.shape[:-1]:
            raise ValueError(
                f"logits of shape {tuple(logits.shape)}, with their classes last, do not fit "
                f"labels of shape {tuple(targets.shape)}"
            )
        return logits.flatten(0, -2), targets.flatten(0, logits.ndim - 2)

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

    def hits(self, outputs: Any, targets: Any) -> Tensor | None:
        """Return the numbers of correct predictions and of class labels, if there are labels."""
        if (logits := logits_of(outputs)) is None or not are_labels(targets):
            return None
        fits = class_dims(logits.shape, targets.shape) or (logits.ndim, targets.ndim) == (2, 1)
        if not fits:
            return None
        logits, targets = self.classes_second(logits, targets)
        return torch.stack([(logits.argmax(1) == targets).sum(), (targets != IGNORED).sum()])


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
        indices = torch.cat(list(self.batches[:: -(-len(self.batches) // _SAMPLED_BATCHES)]))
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
