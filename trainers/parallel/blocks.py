"""Lists a model's blocks, and runs each one to find out how it behaves."""

import contextlib
import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel.devices import FollowDevice
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.normalization import BatchNorm
from rungway.trainers.parallel.seeding import seed_at
from rungway.trainers.parallel.tracer import BlockTracer

Precision = Callable[[torch.device], contextlib.AbstractContextManager[Any]]
_T = TypeVar("_T")
_CORNER_PIXELS = 128
HOW_TO_LIST = (
    "make it an nn.Sequential, or give it a method blocks() that lists its modules in order"
)


def list_blocks(model: nn.Module) -> list[nn.Module] | None:
    """Return the model's blocks in order, or None if it does not list any."""
    listed: Any = getattr(model, "blocks", None)
    if isinstance(model, nn.Sequential) and (listed is None or isinstance(listed, nn.Module)):
        return list(model)
    if listed is None:
        return None
    blocks = list(listed if isinstance(listed, nn.Module | list | tuple) else listed())  # type: ignore[arg-type]
    if not all(isinstance(block, nn.Module) for block in blocks):
        raise LayoutError("each of the model's blocks must be an nn.Module")
    return blocks


@dataclass(frozen=True)
class ActivationSpec:
    """The shape and type of the activations that pass between two blocks."""

    shape: tuple[int, ...]  # of one sample
    dtype: torch.dtype
    needs_gradient: bool

    @property
    def size(self) -> int:
        """The size of one sample, in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3 and self.shape[1] * self.shape[2] > 1


@dataclass(frozen=True)
class BlockInspection:
    """What running one block showed about it."""

    output: ActivationSpec | None  # None unless it is one tensor, with the samples first
    seconds: float
    normalizes: bool
    mixes_samples: bool
    has_other_state: bool
    uses_foreign_weights: bool  # weights that it uses without owning them
    norm_refusal: str | None  # why its BatchNorms cannot be synchronized
    looped: frozenset[str]


def activation_spec(value: Any, samples: int) -> ActivationSpec | None:
    """Describe a value, or return None unless it is one tensor with the samples first."""
    if not isinstance(value, Tensor) or value.ndim == 0 or len(value) != samples:
        return None
    return ActivationSpec(tuple(value.shape[1:]), value.dtype, value.requires_grad)


def _fresh(value: Any) -> Any:
    """Return a copy that has no autograd graph, and that a block may change in place."""
    if isinstance(value, Tensor):
        return value.detach().requires_grad_(value.requires_grad).clone()
    if type(value) in (tuple, list):
        return type(value)(map(_fresh, value))
    return {k: _fresh(v) for k, v in value.items()} if type(value) is dict else value


def copy_sharing_weights(block: nn.Module, device: torch.device) -> nn.Module:
    """Copy a block so that running it changes no state. The copy shares the weights' memory."""
    shared: dict[int, Tensor] = {
        id(w): nn.Parameter(w.data, w.requires_grad) for w in block.parameters()
    }
    # A computed weight, such as weight_norm's, cannot be copied with its graph.
    kept = (value for module in block.modules() for value in vars(module).values())
    shared |= {id(v): v.detach() for v in kept if isinstance(v, Tensor) and not v.is_leaf}
    return copy.deepcopy(block, shared).to(device)


def _other_buffers(block: nn.Module) -> list[Tensor]:
    owners = [module for module in block.modules() if not isinstance(module, BatchNorm)]
    return [buffer.clone() for module in owners for buffer in module.buffers(recurse=False)]


def _corner(images: Tensor) -> Tensor:
    return images[..., :_CORNER_PIXELS, :_CORNER_PIXELS]


@torch.no_grad()
def _output_shape_if_croppable(block: nn.Module, value: Any) -> torch.Size | None:
    """Return a block's output shape for large images, if it can be inspected on a crop.

    That needs a block that takes images of any size and returns images. Otherwise return None.
    """
    if not isinstance(value, Tensor) or value.ndim != 4 or value.shape == _corner(value).shape:
        return None
    try:
        whole = copy.deepcopy(block).to("meta")(value.to("meta"))
        corner = copy.deepcopy(block)(_corner(value).clone())
    except (RuntimeError, ValueError, AssertionError):
        return None
    is_image = isinstance(whole, Tensor) and whole.ndim == 4
    return whole.shape if is_image and whole.shape[:2] == corner.shape[:2] else None


def on_device_if_it_fits(work: Callable[[torch.device], _T], device: torch.device) -> _T:
    """Call `work` with the device, or with the host if the device runs out of memory.

    Some kernels exist only for the device, but a block that is yet to be split may not fit on it.
    """
    try:
        return work(device)
    except Exception as error:
        if device.type == "cpu" or not is_out_of_memory(error):
            raise
    return work(torch.device("cpu"))


def _reaching_the_host(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Let a copy of a block use the original's weights, as it does through a closure."""
    return contextlib.nullcontext() if device.type == "cpu" else FollowDevice(device)


def inspect_blocks(
    blocks: list[nn.Module],
    inputs: Tensor,
    precision: Precision,
    timed: bool,
    is_tiled: bool,
    device: torch.device,
) -> list[BlockInspection]:
    """Run two or more samples through the blocks, with only one block on the device at a time."""

    def inspect(device: torch.device) -> list[BlockInspection]:
        with _reaching_the_host(device):
            return _inspect(blocks, inputs.to(device), precision, timed, is_tiled)

    return on_device_if_it_fits(inspect, device)


def _inspect(
    blocks: list[nn.Module], inputs: Tensor, precision: Precision, timed: bool, is_tiled: bool
) -> list[BlockInspection]:
    inspections, value, samples, device = [], inputs, len(inputs), inputs.device

    def run(block: nn.Module, given: Any) -> Any:
        seed_at(device, 0)
        with precision(device):
            return block(_fresh(given))

    def seconds_for(block: nn.Module) -> float:
        began = time.perf_counter()
        output = run(block, value)
        if isinstance(output, Tensor) and output.requires_grad:
            output.sum().backward()  # type: ignore[no-untyped-call]
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    for original in blocks:
        block = copy_sharing_weights(original, device).train()
        # Images are tiled because they do not fit, so run the block on a corner of them.
        shape, scale = _output_shape_if_croppable(block, value) if is_tiled else None, 1.0
        if shape:
            value, scale = _corner(value), value.numel() / _corner(value).numel()
        before = _other_buffers(block)
        # Save no activations: the model may be split because they do not fit.
        tracer = BlockTracer()
        seed_at(device, 0)
        with tracer.over(block), torch.autograd.graph.saved_tensors_hooks(lambda _: 0, torch.empty):
            output = _fresh(run(block, value))
        has_other_state = not all(map(torch.equal, before, _other_buffers(block)))
        output = output[..., :1, :1].expand(shape) if shape else output
        activation = activation_spec(output, samples)
        mixes = False
        if (
            activation
            and activation_spec(value, samples)
            and (not tracer.normalizes or _freeze(block))
        ):
            with torch.no_grad():
                alone, among = (run(block, batch)[0] for batch in (value[[0] * samples], value))
            mixes = _differ(alone, among)
        seconds = scale * min(seconds_for(block.train()) for _ in range(3)) if timed else 0
        original.zero_grad()  # A closure in the block reaches the original's weights.
        is_foreign = not tracer.weights <= {*block.parameters(), *original.parameters()}
        traits = (tracer.normalizes, mixes, has_other_state, is_foreign)
        inspections.append(
            BlockInspection(
                activation, seconds, *traits, _norm_refusal(tracer), frozenset(tracer.looped)
            )
        )
        value = output
    return inspections


def _norm_refusal(tracer: BlockTracer) -> str | None:
    if tracer.checkpoints_a_norm:
        return "has a BatchNorm under torch.utils.checkpoint; use `recompute` in its place"
    if tracer.normalizes and tracer.draws_a_branch:
        return "may skip its BatchNorm at random, and ranks would differ; drop paths by a mask"
    return None


def _freeze(block: nn.Module) -> bool:
    """Stop the block's BatchNorms from mixing samples, and return whether that worked."""
    norms = [module for module in block.eval().modules() if isinstance(module, BatchNorm)]
    return all(norm.track_running_stats and not norm.training for norm in norms)


def _differ(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors differ by more than rounding.

    NaN does not count as a difference, since it would appear under any layout.
    """
    if not one.is_floating_point():
        return not torch.equal(one, other)
    tolerance = torch.finfo(one.dtype).eps ** 0.5
    return bool(((one - other).abs() > tolerance * other.abs().max()).any())


def check_chain(
    model: nn.Module, blocks: list[nn.Module], inputs: Tensor, device: torch.device
) -> None:
    """Raise `LayoutError` unless running the blocks in turn equals the model's `forward`.

    A model's `blocks` may be only its trunk, or its `forward` may do more than call them.
    """
    has_hooks = model._forward_hooks or model._forward_pre_hooks
    if (
        type(model).forward is nn.Sequential.forward
        and blocks == list(model.children())
        and not has_hooks
    ):
        return
    both = nn.ModuleList([model, nn.Sequential(*blocks)])
    whole, chained = on_device_if_it_fits(lambda on: _outputs_of(both, inputs.to(on)), device)
    is_alike = isinstance(chained, Tensor) and chained.shape == getattr(whole, "shape", None)
    if not is_alike or _differ(whole, chained):
        raise LayoutError(
            f"the model's blocks, run in turn, do not give what its forward gives; {HOW_TO_LIST}"
        )


@torch.no_grad()
def _outputs_of(both: nn.ModuleList, inputs: Tensor) -> list[Any]:
    """Run copies of a model and of the chain of its blocks. The chain gives None if it fails."""
    device, host = inputs.device, torch.device("cpu")
    model, chain = copy_sharing_weights(both, host).train().children()

    def bring(module: nn.Module, *_: object) -> None:
        module.to(device)

    def send_back(module: nn.Module, *_: object) -> None:
        module.to(host)

    # The whole model may not fit on the device, so each part is there only while it runs.
    in_blocks = set(chain.modules())
    others = [m for m in model.modules() if m not in in_blocks and not list(m.children())]
    for part in (*chain.children(), *others):
        part.register_forward_pre_hook(bring, prepend=True)
        part.register_forward_hook(send_back)
    outputs = []
    for stand_in in (model, chain):
        seed_at(device, 0)
        try:
            with _reaching_the_host(device):
                outputs.append(stand_in(inputs.clone()))
        except (RuntimeError, TypeError, ValueError) as error:
            if not outputs or is_out_of_memory(error):
                raise
            outputs.append(None)
    return outputs
