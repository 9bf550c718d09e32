"""Computes a loss on a few samples, and notes its terms and how it counted them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from rungway.trainers.common import randomness
from rungway.trainers.parallel.lines import current_line

_OPPOSITES = {"ne": "eq", "eq": "ne", "gt": "le", "le": "gt", "ge": "lt", "lt": "ge"}
_DIVISIONS = ("div", "truediv", "itruediv", "true_divide")


class Probed(NamedTuple):
    """A loss on a few samples."""

    terms: tuple[float, ...]
    """The numbers that were added to give it. A (sum, count) has none."""
    line: str  # where the last two were added
    precision: float
    is_random: bool
    divisors: tuple[float, ...]
    ignored: int | None  # by its first cross entropy
    class_weights: tuple[float, ...] | None
    counts_by_hand: bool
    """Whether it divides by a count of its own, or takes the mean of what a mask selects."""
    tests: tuple[tuple[str, float], ...]
    """The comparisons with a constant from which it may have made that mask."""


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()


class _Observer(TorchFunctionMode):
    """Turns dropout off, and notes what `Probed` tells."""

    def __init__(self) -> None:
        super().__init__()
        self.line, self.precision, self.counts_by_hand = "", 0.0, False
        self.divisors: list[float] = []
        self.ignored: int | None = None
        self.class_weights: tuple[float, ...] | None = None
        self.tests: dict[tuple[str, float], None] = {}
        self._terms: Any = WeakIdKeyDictionary()

    def terms_of(self, number: Tensor) -> tuple[float, ...]:
        version, terms = self._terms.get(number, (None, ()))
        return terms if version == number._version else (float(number.detach()),)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if func is functional.dropout:
            return args[0]
        adds = name in ("add", "iadd") and len(args) == 2 and all(map(_is_number, args))
        terms = self.terms_of(args[0]) + self.terms_of(args[1]) if adds and not kwargs else None
        result = func(*args, **kwargs)
        if terms:
            self._terms[result], self.line = (result._version, terms), current_line() or self.line
        if isinstance(result, Tensor):
            if result.is_floating_point() and (result.requires_grad or result.ndim == 0):
                self.precision = max(self.precision, torch.finfo(result.dtype).eps)
            if func in (functional.cross_entropy, functional.nll_loss):
                self._note_cross_entropy(args[1], kwargs)
            elif args and isinstance(args[0], Tensor):
                self._note_counting(name, args, result)
        return result

    def _note_cross_entropy(self, labels: Tensor, options: Mapping[str, Any]) -> None:
        if labels.is_floating_point():
            return
        weights, counted = options["weight"], labels[labels != options["ignore_index"]]
        if options["reduction"] == "mean":
            total = len(counted) if weights is None else weights[counted].sum()
            self.divisors.append(float(total))
        if self.ignored is None:
            self.ignored = options["ignore_index"]
            self.class_weights = None if weights is None else tuple(weights.tolist())

    def _note_counting(self, name: str, args: Sequence[Any], result: Tensor) -> None:
        first, second = args[0], args[1] if len(args) > 1 else None
        if name in _OPPOSITES and isinstance(second, int | float) and not first.requires_grad:
            self.tests |= {(name, second): None, (_OPPOSITES[name], second): None}
        elif name in ("isnan", "isfinite"):
            self.tests["isfinite", 0] = None
        elif name in _DIVISIONS and _is_number(result) and second is not None:
            self.counts_by_hand = True
            self.divisors.append(float(second.detach() if isinstance(second, Tensor) else second))
        elif name in ("getitem", "masked_select") and first.requires_grad:
            self.counts_by_hand |= isinstance(second, Tensor) and second.dtype == torch.bool


def probe(compute: Callable[[], Any]) -> Probed:
    """Call `compute`, which runs a model and its loss, with dropout off, and note what it did."""
    with randomness.seeded(0), _Observer() as seen:
        before = randomness.positions()
        result = compute()
        is_random = before != randomness.positions()
    terms: tuple[float, ...] = ()
    if not isinstance(result, tuple | list):
        if not isinstance(result, Tensor) or result.numel() != 1:
            got = (
                f"a tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else result
            )
            raise TypeError(f"the loss must be one number in a tensor, or (sum, count); got {got}")
        terms = seen.terms_of(result)
        if is_random:  # A draw may decide nothing, as under a layer drop of 0.
            with randomness.seeded(1), _Observer():
                is_random = not torch.allclose(compute(), result, 0, 0, equal_nan=True)
    return Probed(
        *(terms, seen.line, seen.precision, is_random, tuple(seen.divisors), seen.ignored),
        *(seen.class_weights, seen.counts_by_hand, tuple(seen.tests)),
    )
