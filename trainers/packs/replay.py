"""Replaying a stack's step on a CPU, as a CUDA graph does on a GPU.

The kernels of one step are recorded with their tensors, and later run again into the same memory.
That spares `vmap`, autograd, every view and every allocation. A stack then need not be wide to
spread those costs, and can stay in the CPU's cache.
"""

import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rungway.trainers.packs.graphs import Step

_MOST_BYTES = 2**25  # A step that computes more has little overhead to save.
_MOST_RECORDINGS = 8
_aten = torch.ops.aten
_UNREPEATABLE = {
    *(torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape),
    torch.Tag.nondeterministic_seeded,
}


@functools.cache
def _with_out(op: Any) -> tuple[Any, list[str]] | None:
    """Find the overload that writes into given tensors, and the names of those."""
    wanted = [(each.name, str(each.type)) for each in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        arguments = (other := getattr(op.overloadpacket, name))._schema.arguments
        outs = [each.name for each in arguments if each.is_out]
        if outs and [(a.name, str(a.type)) for a in arguments if not a.is_out] == wanted:
            return other, outs
    return None


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _call_and_copy(op: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
    torch._foreach_copy_(outputs, _tensors(op(*args, **kwargs)))


class _Recording(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.arguments = [argument.clone() for argument in arguments]
        self.calls: list[Callable[[], object]] = []
        self.is_repeatable = True
        self._bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs := kwargs or {}))
        if self.is_repeatable and not op.is_view:
            self._record(op, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, results)))
        elif op is _aten.lift_fresh.default:  # a constant, which the step may go on to change
            self.calls.append(functools.partial(results.detach().copy_, results.clone()))
        if not self.is_repeatable:
            self.calls.clear()
        return results

    def _record(self, op: Any, args: Any, kwargs: Any, results: Any) -> None:
        """The tensors are aliases, whose shapes stay if the step changes those of its own."""
        outputs, inputs = _tensors(results), _tensors((args, kwargs))
        is_plain = all(each.layout == torch.strided for each in (*inputs, *outputs))
        if not is_plain or _UNREPEATABLE.intersection(op.tags):
            self.is_repeatable = False
        elif op._schema.is_mutable:
            if torch.Tag.inplace_view not in op.tags:
                self.calls.append(functools.partial(op, *args, **kwargs))
        elif outputs and _address(outputs[0]) not in map(_address, inputs):
            self._bytes += sum(each.nbytes for each in outputs)
            self.is_repeatable = self._bytes <= _MOST_BYTES
            if op is _aten.relu.default:  # Its own overload with `out` would only copy.
                op, args = _aten.clamp_min.default, (*args, 0)
            found = _with_out(op)
            if found and len(found[1]) == len(outputs) == len(tree_leaves(results)):
                outs = dict(zip(found[1], outputs, strict=True))
                self.calls.append(functools.partial(found[0], *args, **kwargs, **outs))
            else:
                self.calls.append(functools.partial(_call_and_copy, op, args, kwargs, outputs))

    def replay(self, arguments: Sequence[Tensor]) -> None:
        with torch.inference_mode():
            for fixed, argument in zip(self.arguments, arguments, strict=True):
                fixed.copy_(argument)
            for call in self.calls:
                call()


class CpuReplays:
    """The recorded steps of one stack. It has the interface of `CudaGraphs`."""

    error = None

    def __init__(self, state: Callable[[], Collection[Tensor]]) -> None:
        """`state` gives all that a step changes."""
        self._state = state
        self._calls: Counter[Hashable] = Counter()
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._refused: set[Hashable] = set()

    def run(self, name: Hashable, step: Step, arguments: Sequence[Tensor]) -> None:
        """Run a step plainly, then record it, then check the recording, and later replay it."""
        key = (name, *(argument.shape for argument in arguments))
        self._calls[key] += 1
        if self._calls[key] == 1 or key in self._refused:
            step(*arguments)
        elif self._calls[key] == 2:
            self._record(key, step, arguments)
        elif self._calls[key] > 3:
            self._recordings.move_to_end(key)
            self._recordings[key].replay(arguments)
        elif not self._agrees(self._recordings[key], step, arguments):
            self._refused.add(key)
            del self._recordings[key]

    def _record(self, key: Hashable, step: Step, arguments: Sequence[Tensor]) -> None:
        recording = _Recording(arguments)
        with recording:
            step(*recording.arguments)
        if not recording.is_repeatable:
            self._refused.add(key)
            return
        self._recordings[key] = recording
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._calls[self._recordings.popitem(last=False)[0]]

    def _agrees(self, recording: _Recording, step: Step, arguments: Sequence[Tensor]) -> bool:
        """Run the step both ways, and keep what the plain one gives."""
        state = list(self._state())
        before = [each.clone() for each in state]
        try:
            recording.replay(arguments)
        except (RuntimeError, TypeError):  # Not every operator takes the `out` that it declares.
            replayed = None
        else:
            replayed = [each.clone() for each in state]
        torch._foreach_copy_(state, before)
        step(*arguments)
        return replayed is not None and all(
            torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
            for one, other in zip(replayed, state, strict=True)
        )
