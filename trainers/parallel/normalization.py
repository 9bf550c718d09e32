"""Synchronized BatchNorm, whose statistics span the tiles and the data replicas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rungway.trainers.parallel.boxes import within
from rungway.trainers.parallel.distributed import Group, all_reduce
from rungway.trainers.parallel.halos import refusal
from rungway.trainers.parallel.tiles import Tile

BatchNorm = nn.modules.batchnorm._BatchNorm


def _channelwise(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.ndim - 2))


class _Normalize(torch.autograd.Function):
    """Normalizes the whole input, of which only the `owned` part counts in the statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: tuple[Tensor, Tensor, Tensor],
        eps: float,
        owned: Any,
        group: Group,
    ) -> Tensor:
        mean, variance, ctx.count = statistics
        ctx.eps, ctx.owned, ctx.group, ctx.has_bias = eps, owned, group, bias is not None
        ctx.save_for_backward(input, weight, mean, variance)
        return functional.batch_norm(input, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        gain = torch.ones_like(mean) if weight is None else weight
        # First take the gradients with the statistics fixed. Then subtract what flows through the
        # statistics, summed over all ranks.
        scale = torch.rsqrt(variance + ctx.eps)
        to_input, to_weight, to_bias = torch.ops.aten.native_batch_norm_backward(
            gradients[0], input, gain, mean, variance, mean, scale, False, ctx.eps, [True] * 3
        )
        shift, stretch = all_reduce(torch.stack([to_bias, to_weight]), ctx.group) / ctx.count
        slope = gain * scale * scale * stretch
        offset = gain * scale * shift - slope * mean
        own = to_input[ctx.owned]
        own.addcmul_(input[ctx.owned], _channelwise(slope, own).to(own.dtype), value=-1)
        own.sub_(_channelwise(offset, own).to(own.dtype))
        to_affine = (None if weight is None else to_weight, to_bias if ctx.has_bias else None)
        return to_input, *to_affine, None, None, None, None


@torch.no_grad()
def _statistics(owned: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, variance and count of each channel over all ranks of the group."""
    dtype = torch.promote_types(owned.dtype, torch.float32)
    moments = owned.new_zeros((3, owned.shape[1]), dtype=torch.float64)
    if count := owned.numel() // owned.shape[1]:
        # On a CPU, `var_mean` takes three times as long.
        found = torch.batch_norm_update_stats(owned.to(dtype).contiguous(), None, None, 0.0)
        mean, variance = (part.double() for part in found)
        moments = count * torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
    counts, sums, squares = all_reduce(moments, group)
    mean = sums / counts
    return mean.to(dtype), (squares / counts - mean * mean).clamp(min=0).to(dtype), counts.to(dtype)


class SyncBatchNormMode(TorchFunctionMode):
    """Makes `batch_norm` take its statistics from all the ranks that share a micro-batch."""

    def __init__(
        self, of_tiles: Group, of_samples: Group, owns_samples: bool, samples: int
    ) -> None:
        """Pass `owns_samples=False` for a rank whose only sample is a dummy that must not count.

        `samples` is the size of the micro-batch over all ranks.
        """
        super().__init__()
        self._of_tiles = of_tiles
        self._of_samples = of_samples
        self._has_one_sample = samples == 1
        self._samples = slice(None if owns_samples else 0)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return (self._batch_norm if func is functional.batch_norm else func)(*args, **kwargs or {})

    def _batch_norm(
        self,
        input: Any,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        patch = input.patch if isinstance(input, Tile) else None
        if not training or (patch is None and self._of_samples is None):
            return functional.batch_norm(
                input, running_mean, running_var, weight, bias, training, momentum, eps
            )
        local, group, owned = input, self._of_samples, (self._samples,)
        if patch:
            if not patch.is_image:
                raise refusal("`batch_norm` of a reshaped image")
            at = patch.grid.index
            tile = within(patch.grid.owned(patch.size)[at], patch.regions[at])
            local, group, owned = patch.local, self._of_tiles, (self._samples, *tile)  # type: ignore[assignment]
        # The shapes tell this, whereas reading the summed count would stall a GPU.
        elif self._has_one_sample and input.numel() < 2 * input.shape[1]:
            raise ValueError("BatchNorm got one value a channel; use fewer microbatches")
        mean, variance, count = statistics = _statistics(local[owned], group)
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        output = _Normalize.apply(local, weight, bias, statistics, eps, owned, group)  # type: ignore[no-untyped-call]
        return Tile(patch._replace(local=output)) if patch else output


class MirroredRunningStats:
    """Merges the running statistics of a bidirectional pipeline's two replicas.

    The result is as if one replica had seen all micro-batches in order. The update is linear, so
    each micro-batch's contribution is computed from zero and then decayed by the later ones.
    """

    def __init__(self, chunk: nn.Module, holders: Group, copies: int) -> None:
        """Find the chunk's BatchNorms. `copies` is how many `holders` see each micro-batch."""
        self._norms = [
            m for m in chunk.modules() if isinstance(m, BatchNorm) and m.track_running_stats
        ]
        self._holders = holders
        self._copies = copies
        self._before: list[tuple[Tensor, ...]] = []
        self._shares: list[Tensor] = []

    def _active(self) -> list[tuple[float, list[Tensor]]]:
        return [
            (1 - (norm.momentum or 0), list(norm.buffers(recurse=False)))
            for norm in self._norms
            if norm.training
        ]

    def begin(self) -> None:
        """Save the running statistics and zero them, before a batch."""
        self._before = [tuple(b.clone() for b in buffers) for _, buffers in self._active()]
        self._shares = [mean.new_zeros(3, len(mean)).double() for mean, *_ in self._before]
        self._clear()

    def _clear(self) -> None:
        for _, buffers in self._active():
            for buffer in buffers:
                buffer.data.zero_()

    def collect(self, later_microbatches: int) -> None:
        """Record the contribution of the micro-batch that has just run."""
        for share, (keep, (mean, variance, calls)) in zip(
            self._shares, self._active(), strict=True
        ):
            share[:2] += torch.stack([mean, variance]) * keep ** (
                calls.double() * later_microbatches
            )
            share[2] += calls
        self._clear()

    def end(self) -> None:
        """Sum the contributions of all ranks, and write the merged statistics back."""
        if not self._shares:
            return
        totals = all_reduce(torch.cat(self._shares, 1), self._holders) / self._copies
        parts = torch.split(totals, [share.shape[1] for share in self._shares], 1)
        for total, before, (keep, buffers) in zip(parts, self._before, self._active(), strict=True):
            calls = total[2, 0].round()
            for row in range(2):
                buffers[row].data.copy_(before[row] * keep**calls + total[row])
            buffers[2].data.copy_(before[2] + calls)
