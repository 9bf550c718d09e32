"""From a spec's `trial` block to the runner for it."""

import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

from rungway.common.trial_kinds import kind_of
from rungway.trainers.common.errors import LoadError
from rungway.trainers.data.cache import DataCache
from rungway.trainers.kinds.base import Context, Runner
from rungway.trainers.kinds.command import CommandRunner
from rungway.trainers.kinds.function import FunctionRunner, RunningTrial
from rungway.trainers.kinds.loading import resolve

_NEEDS = {"supervised": ("torch",), "impala": ("torch", "gymnasium", "pettingzoo")}


def load_runner(context: Context) -> Runner:
    """Imports the user's code, so a worker pays for that once."""
    trial = context.spec["trial"]
    if "command" in trial:
        return CommandRunner(context)
    return FunctionRunner(context, load_function(trial, context.data, context.spec.get("parallel")))


def load_function(
    trial: dict[str, Any], data: DataCache, parallel: dict[str, Any] | str | None = None
) -> Callable[[RunningTrial], object]:
    kind = kind_of(trial)
    for package in _NEEDS.get(kind, ()):
        if importlib.util.find_spec(package) is None:
            mend = f"pip install {' '.join(_NEEDS[kind])}"
            raise LoadError(f"this recipe needs {package} on the workers: {mend}")
    if kind == "impala":
        from rungway.trainers.recipes.impala.training import Impala

        return Impala(trial["recipe"])
    if kind == "supervised":
        from rungway.trainers.recipes.supervised.training import RecipeTrainer

        return RecipeTrainer(trial["recipe"], data, parallel)
    function = resolve(trial["function"])
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise LoadError(f"{trial['function']} must take one argument, the trial") from None
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise LoadError(f"{trial['function']} must be a plain function, with no async or yield")
    return function
