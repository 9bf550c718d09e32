"""Maps Optuna's samplers and pruners to the keys of a spec."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from optuna import pruners, samplers

_SAMPLERS: dict[type, str] = {
    samplers.RandomSampler: "random",
    samplers.TPESampler: "tpe",
    samplers.GPSampler: "gp",
    samplers.CmaEsSampler: "cmaes",
    samplers.NSGAIISampler: "nsga2",
    samplers.QMCSampler: "qmc",
    samplers.GridSampler: "grid",
}
# These are carried over, or change nothing that Rungway's counterpart does not do anyway.
_ACCEPTED = {
    *("seed", "n_startup_trials", "constraints_func", "scramble", "multivariate", "group"),
    *("constant_liar", "warn_independent_sampling", "attr_prefix"),
}
_PLAIN = (bool, int, float, str, dict, list, type(None))


@dataclass
class Methods:
    spec: dict[str, Any] = field(default_factory=dict)
    constraints: Callable[..., Any] | None = None
    pruner: pruners.BasePruner | None = None
    """One that needs only a trial's own values, and so runs on the worker."""


def _refuse(method: object, option: str = "") -> NoReturn:
    name = type(method).__name__
    what = f"{name}'s option {option}" if option else name
    raise NotImplementedError(f"Rungway does not support {what}; leave it out to get the default")


def methods_of(sampler: samplers.BaseSampler | None, pruner: pruners.BasePruner | None) -> Methods:
    methods = Methods(_sampler_keys(sampler) if sampler else {})
    methods.constraints = getattr(sampler, "_constraints_func", None)
    is_patient = type(pruner) is pruners.PatientPruner and pruner._wrapped_pruner is None
    if is_patient or type(pruner) in (pruners.NopPruner, pruners.ThresholdPruner):
        methods.pruner, methods.spec["scheduler"] = pruner, "full"
    elif pruner:
        methods.spec["scheduler"] = {"name": "asha"} | _halving(pruner)
    return methods


def _sampler_keys(sampler: Any) -> dict[str, Any]:
    name = _SAMPLERS.get(type(sampler)) or _refuse(sampler)
    generator = getattr(sampler, "_rng", None) or getattr(sampler, "_cma_rng", None)
    seed = copy.deepcopy(generator).rng.randint(2**31) if generator else sampler._seed % 2**31
    keys: dict[str, Any] = {"seed": int(seed), "sampler": {"name": name}}
    if name == "grid":
        from rungway.common.distributions import as_json

        listed = sampler._search_space.items()
        return keys | {
            "space": {n: {"type": "choice", "values": as_json(list(v))} for n, v in listed}
        }
    with warnings.catch_warnings(action="ignore"):
        usual = _settings(type(sampler)())
    own = _settings(sampler)
    for option in sorted({each for each in own | usual if own.get(each) != usual.get(each)}):
        if option not in _ACCEPTED:
            _refuse(sampler, option)
    if own.get("n_startup_trials") != usual.get("n_startup_trials"):
        keys["sampler"]["startup_trials"] = own["n_startup_trials"]
    return keys


def _settings(method: object, depth: int = 0) -> dict[str, object]:
    """Describe what a sampler was constructed with, including what it has handed to its parts."""
    found: dict[str, object] = {}
    members = method._asdict() if isinstance(method, tuple) else vars(method)  # type: ignore[attr-defined]
    for name, value in members.items():
        is_part = name.endswith(("_strategy", "_parameters")) and depth == 0
        if is_part and (hasattr(value, "_asdict") or vars(value)):
            found |= _settings(value, 1)
        else:
            described = getattr(value, "__qualname__", type(value).__name__)
            found[name.lstrip("_")] = value if isinstance(value, _PLAIN) else described
    return found


def _halving(pruner: Any) -> dict[str, int]:
    if type(pruner) in (pruners.MedianPruner, pruners.PercentilePruner):
        if pruner._n_min_trials != 1:
            _refuse(pruner, "n_min_trials")
        if not 0 < pruner._percentile <= 50:
            _refuse(pruner, "percentile, above 50")
        first = max(pruner._n_warmup_steps + 1, pruner._interval_steps)
        block = {"eta": round(100 / pruner._percentile), "min_steps": first}
        return block | ({"startup_trials": n} if (n := pruner._n_startup_trials) else {})
    if type(pruner) not in (pruners.SuccessiveHalvingPruner, pruners.HyperbandPruner):
        _refuse(pruner)
    if pruner._bootstrap_count:
        _refuse(pruner, "bootstrap_count")
    eta, skipped = pruner._reduction_factor, getattr(pruner, "_min_early_stopping_rate", 0)
    return {"eta": eta, "min_steps": (pruner._min_resource or 1) * eta**skipped}
