"""Loading the runner for a spec's `trial` block."""

import functools
import importlib.util
import inspect
from collections.abc import Callable

from rungway.common.recipe_kinds import RecipeKind
from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.data.cache import DataCache
from rungway.trainers.kinds.base import Context, Runner
from rungway.trainers.kinds.command import CommandRunner
from rungway.trainers.kinds.function import FunctionRunner, RunningTrial
from rungway.trainers.kinds.loading import resolve

TrialFunction = Callable[[RunningTrial], object]
_RUN_OBJECTIVE = "rungway.trainers.adapters.objective:run_objective"  # It loads Optuna.


def load_runner(context: Context) -> Runner:
    """Import the trial's code and return its runner, which serves all of a worker's jobs."""
    if context.spec.trial.command:
        return CommandRunner(context)
    return FunctionRunner(context, load_function(context.spec, context.data))


def load_function(spec: WorkerSpec, data: DataCache) -> TrialFunction:
    """Return the user's function, or the trainer of the spec's recipe."""
    if kind := spec.trial.recipe_kind:
        return _load_trainer(kind, spec, data)
    function = resolve(name := spec.trial.function)
    try:
        # An object that adapts another tool's code takes other arguments than that code does.
        inspect.signature(function, follow_wrapped=inspect.isfunction(function)).bind(None)
    except TypeError:
        raise LoadError(f"{name} must take one argument, the trial") from None
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise LoadError(f"{name} must be a plain function, with no async or yield")
    if not spec.trial.objective:
        return function
    return functools.partial(resolve(_RUN_OBJECTIVE), function)


def _load_trainer(kind: RecipeKind, spec: WorkerSpec, data: DataCache) -> TrialFunction:
    for package in kind.requires:
        if importlib.util.find_spec(package) is None:
            fix = f"pip install {' '.join(kind.requires)}"
            raise LoadError(f"this recipe needs {package} on the workers: {fix}")
    trainer: TrialFunction = resolve(kind.trainer)(spec, data)
    return trainer
