"""A study whose `optimize` runs on Rungway. Its Optuna storage holds a copy of the results."""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import optuna
from optuna.trial import FrozenTrial

from rungway.optuna.methods import methods_of

Callback = Callable[[optuna.Study, FrozenTrial], None]
_EXPERIMENT = "rungway:experiment"


class Study(optuna.Study):
    """Everything that reads results is Optuna's own."""

    def __init__(
        self,
        plain: optuna.Study,
        sampler: optuna.samplers.BaseSampler | None,
        pruner: optuna.pruners.BasePruner | None,
        spec: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(plain.study_name, plain._storage, sampler, pruner)
        self._defaults = [None if sampler else self.sampler, None if pruner else self.pruner]
        self.spec = dict(spec or {})
        """Keys of Rungway's spec, such as `resources`, for the study's experiment."""
        self.enqueued: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.is_being_sent = False

    def __getstate__(self) -> dict[Any, Any]:
        if self.is_being_sent:
            raise TypeError("a worker would see only a stale copy of the study; use a callback")
        return super().__getstate__()

    @property
    def experiment_id(self) -> str | None:
        """The id of the study's experiment, once it has one."""
        id: str | None = self._storage.get_study_system_attrs(self._study_id).get(_EXPERIMENT)
        return id

    @experiment_id.setter
    def experiment_id(self, id: str) -> None:
        self._storage.set_study_system_attr(self._study_id, _EXPERIMENT, id)

    @property
    def experiment_name(self) -> str:
        """The study's name or, if it was given none, the script's."""
        is_unnamed = self.study_name.startswith("no-name-")
        return (Path(sys.argv[0]).stem or "study") if is_unnamed else self.study_name[:200]

    def optimize(
        self,
        func: Callable[[optuna.Trial], Any],
        n_trials: int | None = None,
        timeout: float | None = None,
        n_jobs: int = -1,
        catch: Iterable[type[Exception]] | type[Exception] = (),
        callbacks: Iterable[Callback] | None = None,
        gc_after_trial: bool = False,
        show_progress_bar: bool = False,
    ) -> None:
        """Run more trials. Workers always collect garbage, and the progress is always shown."""
        # A worker imports this package with the objective, and needs no client.
        from rungway.optuna.optimization import Optimization

        pairs = zip((self.sampler, self.pruner), self._defaults, strict=True)
        chosen: list[Any] = [None if own is default else own for own, default in pairs]
        caught = tuple(catch) if isinstance(catch, Iterable) else (catch,)
        run = Optimization(self, methods_of(*chosen), list(callbacks or ()))
        self._thread_local.in_optimize_loop, self._stop_flag = True, False
        try:
            run.optimize(func, n_trials, timeout, n_jobs, caught)
        finally:
            self._thread_local.in_optimize_loop = False

    def enqueue_trial(
        self,
        params: dict[str, Any],
        user_attrs: dict[str, Any] | None = None,
        skip_if_exists: bool = False,
    ) -> None:
        """Have these parameters run first in the next `optimize`."""
        if not isinstance(params, dict):
            raise TypeError("params must be a dictionary.")
        waits = any(params == other for other, _ in self.enqueued)
        if not (skip_if_exists and (waits or self._should_skip_enqueue(params))):
            self.enqueued.append((dict(params), dict(user_attrs or {})))

    def ask(self, fixed_distributions: object = None) -> NoReturn:
        raise NotImplementedError(
            "Rungway does not support Study.ask; use `optimize`, or a spec with `trial: external`"
        )


def create_study(
    *,
    storage: str | optuna.storages.BaseStorage | None = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
    study_name: str | None = None,
    direction: Any = None,
    load_if_exists: bool = False,
    directions: Any = None,
    spec: Mapping[str, Any] | None = None,
) -> Study:
    """Create a study as Optuna does. `spec` has further keys for its experiment."""
    methods_of(sampler, pruner)  # What is refused is refused before anything is stored.
    plain = optuna.create_study(
        storage=storage,
        study_name=study_name,
        direction=direction,
        directions=directions,
        load_if_exists=load_if_exists,
    )
    study = Study(plain, sampler, pruner, spec)
    if load_if_exists and study_name:
        from rungway.optuna.optimization import catch_up

        catch_up(study, by_name=storage is None)
    return study


def load_study(
    *,
    study_name: str | None,
    storage: str | optuna.storages.BaseStorage | None = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
    spec: Mapping[str, Any] | None = None,
) -> Study:
    """Load a study from Optuna's storage or, without one, from Rungway by its name."""
    from rungway.optuna.optimization import catch_up, directions_of

    methods_of(sampler, pruner)
    if storage is None:
        plain = optuna.create_study(study_name=study_name, directions=directions_of(study_name))
    else:
        plain = optuna.load_study(study_name=study_name, storage=storage)
    catch_up(study := Study(plain, sampler, pruner, spec), by_name=storage is None)
    return study


def __getattr__(name: str) -> Any:
    return getattr(optuna.study, name)
