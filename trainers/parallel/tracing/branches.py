"""Forces the branches that chance or the whole batch decides, to see the paths not taken."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from rungway.trainers.parallel.batches import Batch, tensors_of
from rungway.trainers.parallel.lines import current_line
from rungway.trainers.parallel.tracing.interception import QUERIES, Function, name_of

_HUGE = 1e30
_FROM_THE_BATCH, _COMPARED, _ANY, _ALL, _POOLED = range(5)
_COMPARISONS = ("gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__")
_ALMOST_ONE = 1 - 2**-24
_FEW_DRAWS = 256


class PooledReads(TorchFunctionMode):
    """Finds where code reads one number that sums up a batch's floats, as `x.max() > 1` does.

    A part of the batch would read another number. With `forced`, each such read is high or low.
    """

    def __init__(self, batch: Batch, forced: tuple[str, bool] | None = None) -> None:
        """`forced` is the line whose reads to replace, and whether by a high value."""
        super().__init__()
        self.lines: dict[str, None] = {}
        self._forced = forced
        self._kinds: Any = WeakIdKeyDictionary()
        for tensor in tensors_of(batch):
            self._kinds[tensor] = _FROM_THE_BATCH

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), name_of(func)
        if name in QUERIES:
            return result
        given = [tensor for tensor in tensors_of((args, kwargs)) if tensor in self._kinds]
        if not given:
            return result
        kind = max(self._kinds[tensor] for tensor in given)
        if name in ("__bool__", "item", "__float__") and kind >= _ANY:
            return self._read(kind, result)
        for tensor in tensors_of(result):
            self._kinds[tensor] = _kind_of(tensor, name, kind, given[0])
        return result

    def _read(self, kind: int, value: Any) -> Any:
        self.lines[line := current_line()] = None
        if not self._forced or self._forced[0] != line:
            return value
        if kind != _POOLED:  # More samples can only make `any` true, and `all` false.
            return kind == _ANY
        is_high = self._forced[1]
        return is_high if isinstance(value, bool) else type(value)(_HUGE if is_high else -_HUGE)


def _kind_of(result: Tensor, name: str, kind: int, source: Tensor) -> int:
    if result.ndim:
        return _COMPARED if name in _COMPARISONS and source.is_floating_point() else _FROM_THE_BATCH
    if kind == _COMPARED and name in ("any", "all"):
        return _ANY if name == "any" else _ALL
    is_pooled = kind == _POOLED or (source.is_floating_point() and result.is_floating_point())
    return _POOLED if is_pooled else _FROM_THE_BATCH


class _ExtremeDraws(TorchFunctionMode):
    def __init__(self, value: float) -> None:
        super().__init__()
        self._value = value

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_uniform = name_of(func) in ("rand", "uniform_")
        return result.fill_(self._value) if is_uniform and result.numel() < _FEW_DRAWS else result


@contextlib.contextmanager
def extreme_draws(is_high: bool) -> Iterator[None]:
    """Have the next uniform draws of torch, Python and NumPy give 0, or almost 1."""
    # The Mersenne Twister's output function maps 0 to 0, and this word to all ones.
    words = [0x12DD9BB3 if is_high else 0] * 623 + [1]  # A state of all zeros never changes.
    random.setstate((3, (*words, 0), None))
    np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), 0, 0, 0.0))
    with _ExtremeDraws(_ALMOST_ONE if is_high else 0.0):
        yield
