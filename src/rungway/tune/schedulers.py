"""Ray Tune's schedulers, as the `scheduler` block of a spec."""

import numbers
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rungway.common.adapted import ITERATION
from rungway.tune.domains import Domain, choice, loguniform, randint, uniform
from rungway.tune.options import refuse
from rungway.tune.space import Path

_DRAWS = 2000
_FEW_VALUES = 20


class FIFOScheduler:
    """Trains every trial to its end."""

    metric: str | None = None
    mode: str | None = None
    max_t: int | None = None
    stops_at_max_t: object = True

    def __init__(self) -> None:
        self.block: dict[str, Any] = {"name": "full"}
        self.mutations: dict[Path, Domain] = {}

    def _set_up(
        self, time_attr: str, metric: str | None, mode: str | None, block: dict[str, Any]
    ) -> None:
        refuse(type(self).__name__, {"time_attr": time_attr}, time_attr=ITERATION)
        self.metric, self.mode, self.block, self.mutations = metric, mode, block, {}

    def _whole(self, name: str, number: float) -> int:
        refuse(type(self).__name__, {name: None if number == int(number) else number})
        return int(number)


class AsyncHyperBandScheduler(FIFOScheduler):
    """ASHA. It pauses trials if the trainable saves and loads checkpoints."""

    def __init__(
        self,
        time_attr: str = ITERATION,
        metric: str | None = None,
        mode: str | None = None,
        max_t: int = 100,
        grace_period: int = 1,
        reduction_factor: float = 4,
        **others: object,
    ) -> None:
        refuse("ASHAScheduler", others, brackets=1, stop_last_trials=True)
        eta = self._whole("reduction_factor", reduction_factor)
        self._set_up(
            time_attr, metric, mode, {"name": "asha", "min_steps": grace_period, "eta": eta}
        )
        self.max_t = max_t


ASHAScheduler = AsyncHyperBandScheduler


class HyperBandScheduler(FIFOScheduler):
    def __init__(
        self,
        time_attr: str = ITERATION,
        metric: str | None = None,
        mode: str | None = None,
        max_t: int = 81,
        reduction_factor: float = 3,
        **others: object,
    ) -> None:
        self.stops_at_max_t = others.pop("stop_last_trials", True)
        refuse("HyperBandScheduler", others)
        eta = self._whole("reduction_factor", reduction_factor)
        self._set_up(time_attr, metric, mode, {"name": "hyperband", "eta": eta})
        self.max_t = max_t


class HyperBandForBOHB(HyperBandScheduler):
    """With the searcher `TuneBOHB`, this is BOHB."""


class PopulationBasedTraining(FIFOScheduler):
    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60,
        hyperparam_mutations: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: tuple[float, float] = (1.2, 0.8),
        synch: bool = False,
        **others: object,
    ) -> None:
        """Members are compared at equal steps, whether `synch` is set or not."""
        refuse("PBT", others, burn_in_period=0, log_config=True, require_attrs=True)
        change = max(perturbation_factors) - 1
        is_even = abs(sum(perturbation_factors) - 2) < 1e-9
        refuse("PBT", {"perturbation_factors": None if is_even else perturbation_factors})
        block = {"name": "pbt", "truncation": quantile_fraction, "perturbation": change}
        block |= {"resampling": resample_probability}
        block |= {"interval": self._whole("perturbation_interval", perturbation_interval)}
        self._set_up(time_attr, metric, mode, block)
        self.mutations = _by_path(hyperparam_mutations or {}, _mutation)


class PB2(FIFOScheduler):
    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60,
        hyperparam_bounds: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        synch: bool = False,
        **others: object,
    ) -> None:
        refuse("PB2", others, log_config=True, require_attrs=True)
        block = {"name": "pb2", "truncation": quantile_fraction}
        block |= {"interval": self._whole("perturbation_interval", perturbation_interval)}
        self._set_up(time_attr, metric, mode, block)
        self.mutations = _by_path(hyperparam_bounds or {}, lambda bounds: uniform(*bounds))


def counterpart(given: Any) -> Any:
    """Convert one of Ray's own schedulers, if it is of a supported kind."""
    kind = type(given)
    if not kind.__module__.startswith("ray.tune.") or kind.__name__ not in _SETTINGS:
        return given
    own, names = _SETTINGS[kind.__name__]
    settings = {name: getattr(given, f"_{name}") for name in names.split()}
    if own is AsyncHyperBandScheduler:
        first_rung, _ = given._brackets[0]._rungs[-1]
        settings |= {"brackets": len(given._brackets), "grace_period": int(first_rung)}
    elif issubclass(own, HyperBandScheduler):
        settings |= {"max_t": given._max_t_attr, "reduction_factor": given._eta}
    return own(**settings)


_SETTINGS: dict[str, tuple[type[FIFOScheduler], str]] = {
    "FIFOScheduler": (FIFOScheduler, ""),
    "AsyncHyperBandScheduler": (
        AsyncHyperBandScheduler,
        "time_attr metric mode max_t reduction_factor stop_last_trials",
    ),
    "HyperBandScheduler": (HyperBandScheduler, "time_attr metric mode stop_last_trials"),
    "HyperBandForBOHB": (HyperBandForBOHB, "time_attr metric mode stop_last_trials"),
    "PopulationBasedTraining": (
        PopulationBasedTraining,
        "time_attr metric mode perturbation_interval burn_in_period hyperparam_mutations "
        "quantile_fraction resample_probability perturbation_factors custom_explore_fn",
    ),
}


def _by_path(
    nested: Mapping[str, Any], convert: Callable[[Any], Domain], path: Path = ()
) -> dict[Path, Domain]:
    found: dict[Path, Domain] = {}
    for key, value in nested.items():
        is_block = isinstance(value, Mapping)
        found |= (
            _by_path(value, convert, (*path, key)) if is_block else {(*path, key): convert(value)}
        )
    return found


def _mutation(given: Any) -> Domain:
    """Return a mutation's domain. That of a function is estimated from its draws."""
    if isinstance(given, Domain):
        return given
    if not callable(given):
        return choice(given)
    draws: list[Any] = [given() for _ in range(_DRAWS)]
    draws = [each.item() if hasattr(each, "item") else each for each in draws]
    distinct = list({repr(each): each for each in draws}.values())
    if not isinstance(draws[0], numbers.Real) or len(distinct) <= _FEW_VALUES:
        return choice(sorted(distinct, key=None if isinstance(draws[0], numbers.Real) else repr))
    low, high = min(draws), max(draws)
    if isinstance(low, int):
        return randint(low, high + 1)
    is_skewed = low > 0 and statistics.median(draws) < low + (high - low) / 4
    return (loguniform if is_skewed else uniform)(low, high)


def __getattr__(name: str) -> object:
    raise AttributeError(f"Rungway does not support the scheduler {name}")


# Ray has each of these in a module of its own.
for _name in ("async_hyperband", "hyperband", "hb_bohb", "pbt", "pb2"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
