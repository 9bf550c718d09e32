"""The functions of a search space. Each gives an entry of Rungway's space, and how to read it.

Stored experiments have pickled these classes, so their names and their fields must stay.
"""

import inspect
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import Any


@dataclass(frozen=True)
class Domain:
    entry: dict[str, Any]
    decode: Callable[[Any], Any] | None = None
    """Turns the parameter's stored value into the one that the trainable gets."""
    is_grid: bool = False


@dataclass(frozen=True)
class Derived:
    """A value that a function makes on the worker, perhaps from the rest of the config."""

    function: Callable[..., Any]

    def __call__(self, config: object) -> Any:
        takes_config = any(
            each.default is each.empty
            for each in inspect.signature(self.function).parameters.values()
        )
        return self.function(config) if takes_config else self.function()


def _range(kind: str, low: float, high: float, **scale: object) -> dict[str, Any]:
    convert = int if kind == "int" else float
    return {"type": kind, "low": convert(low), "high": convert(high), **scale}


def _multiple(q: float, value: float) -> float:
    return round(value / q) * q


def uniform(lower: float, upper: float) -> Domain:
    return Domain(_range("float", lower, upper))


def quniform(lower: float, upper: float, q: float) -> Domain:
    if not all(math.isclose(bound / q, round(bound / q)) for bound in (lower, upper)):
        raise ValueError(f"the bounds {lower} and {upper} must be multiples of {q}")
    return Domain(_range("float", lower, upper, step=float(q)))


def loguniform(lower: float, upper: float, base: float = 10) -> Domain:
    """The `base` makes no difference to the distribution."""
    return Domain(_range("float", lower, upper, log=True))


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Domain:
    quniform(lower, upper, q)
    return Domain(loguniform(lower, upper).entry, partial(_multiple, float(q)))


def randint(lower: int, upper: int) -> Domain:
    """`upper` is left out."""
    return Domain(_range("int", lower, upper - 1))


def lograndint(lower: int, upper: int, base: float = 10) -> Domain:
    return Domain(_range("int", lower, upper - 1, log=True))


def qrandint(lower: int, upper: int, q: int = 1) -> Domain:
    """`upper` is included, unless `q` is 1."""
    last = upper - 1 if q == 1 else upper // q * q
    return Domain(_range("int", math.ceil(lower / q) * q, last, step=q))


def qlograndint(lower: int, upper: int, q: int, base: float = 10) -> Domain:
    within = qrandint(lower, upper, q).entry
    return Domain(_range("int", within["low"], within["high"], log=True), partial(_multiple, q))


def _normal(mean: float, sd: float, q: float | None, quantile: float) -> float:
    value = NormalDist(mean, sd).inv_cdf(quantile)
    return _multiple(q, value) if q else value


def randn(mean: float = 0.0, sd: float = 1.0) -> Domain:
    """The stored parameter is the value's quantile."""
    return Domain(_range("float", 1e-6, 1 - 1e-6), partial(_normal, mean, sd, None))


def qrandn(mean: float, sd: float, q: float) -> Domain:
    return Domain(randn().entry, partial(_normal, mean, sd, float(q)))


def is_plain(value: object) -> bool:
    """Return whether JSON keeps a value as it is."""
    is_number = type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]
    return is_number or type(value) in (str, bool, type(None))


def choice(categories: Iterable[Any]) -> Domain:
    """A value that JSON would change, or that is listed twice, is stored by its position."""
    values = list(categories)
    if all(map(is_plain, values)) and len({(v, type(v) is bool) for v in values}) == len(values):
        return Domain({"type": "choice", "values": values})
    names = [getattr(v, "__name__", None) or repr(v) for v in values]
    labels = [f"{at}: {name.partition(' at 0x')[0][:60]}" for at, name in enumerate(names)]
    return Domain(
        {"type": "choice", "values": labels},
        partial(operator.getitem, dict(zip(labels, values, strict=True))),
    )


def grid_search(values: Iterable[Any]) -> Domain:
    listed = choice(values)
    return Domain(listed.entry, listed.decode, is_grid=True)


def sample_from(func: Callable[..., Any]) -> Derived:
    return Derived(func)
