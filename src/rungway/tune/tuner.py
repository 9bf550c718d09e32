"""`Tuner`: builds a spec from Ray Tune's settings, and runs it."""

import contextlib
import inspect
import itertools
import math
import random
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from rungway.common import size_limits
from rungway.common.adapted import ITERATION, UNLIMITED
from rungway.submission.mentions import mentions
from rungway.trainers.adapters.trainable import Adapter, Trainable
from rungway.tune.configs import Bound, RunConfig, TuneConfig
from rungway.tune.domains import Derived, Domain
from rungway.tune.results import ResultGrid
from rungway.tune.schedulers import FIFOScheduler, counterpart
from rungway.tune.search import Searcher
from rungway.tune.space import NestedSpace, leaves, name_of
from rungway.wire import Params


def _has_reached(bounds: Mapping[str, Any], trial_id: str, result: Mapping[str, Any]) -> bool:
    return any(name in result and result[name] >= bound for name, bound in bounds.items())


def _resumes(trainable: Any) -> bool:
    """Return whether a class saves itself, or a function or its helpers ask for a checkpoint."""
    if inspect.isclass(trainable):
        return trainable.save_checkpoint is not Trainable.save_checkpoint  # type: ignore[attr-defined]
    return mentions(trainable, "get_checkpoint")


def _own(given: Any, kind: type, argument: str) -> Any:
    if given is not None and not isinstance(given, kind):
        name = f"{type(given).__module__}.{type(given).__name__}"
        raise NotImplementedError(
            f"Rungway cannot use {name} as {argument}; import it from its `tune`"
        )
    return given or kind()


class Tuner:
    def __init__(
        self,
        trainable: Any,
        *,
        param_space: Mapping[str, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
        spec: Mapping[str, Any] | None = None,
    ) -> None:
        """`spec` has further keys for the experiment, such as `trackers`."""
        self._bound, self._more = Bound.of(trainable), dict(spec or {})
        own = self._bound.trainable
        if not callable(own) or (inspect.isclass(own) and not issubclass(own, Trainable)):
            raise NotImplementedError(f"{own!r:.80} is not a function, or Rungway's tune.Trainable")
        self._tuning: TuneConfig = _own(tune_config, TuneConfig, "tune_config")
        self._running: RunConfig = _own(run_config, RunConfig, "run_config")
        scheduler = counterpart(self._tuning.scheduler)
        self._scheduler: FIFOScheduler = _own(scheduler, FIFOScheduler, "scheduler")
        self._searcher: Searcher = _own(self._tuning.search_alg, Searcher, "search_alg")
        self._space = NestedSpace(dict(param_space or {}))
        sources = (self._tuning, self._scheduler, self._searcher)
        self._metric = next((each.metric for each in sources if each.metric), None)
        self._mode = next((each.mode for each in sources if each.mode), None)
        self._metric = self._metric or (self._mode and "_metric")
        self._objectives: dict[str, str] | None = None
        if isinstance(self._metric, list) and isinstance(self._mode, list):
            self._objectives = dict(zip(self._metric, self._mode, strict=True))
            self._metric = self._mode = None
        self._results: ResultGrid | None = None

    @classmethod
    def restore(cls, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("Rungway has no Tuner.restore; the same `fit` goes on by itself")

    def fit(self) -> ResultGrid:
        """Run the search, or go on with an interrupted one. Trials that fail are in `errors`."""
        # A worker imports this package with the trainable, and needs no client.
        from rungway.tune.fitting import fit

        spec, first = self._spec()
        adapter = self._adapter()
        spec |= {"try_first": first, "trial": {"function": adapter}} | self._more
        failures, is_quiet = self._running.failure_config, self._running.verbose == 0
        experiment, records = fit(spec, failures.max_failures, is_quiet)
        goal = self._metric, self._mode
        self._results = ResultGrid(experiment, records, adapter, goal, self._running.storage_path)
        return self._results

    def get_results(self) -> ResultGrid:
        if self._results is None:
            raise RuntimeError("call `fit` first")
        return self._results

    @property
    def _name(self) -> str:
        return self._running.name or getattr(self._bound.trainable, "__name__", "tune")

    def _adapter(self) -> Adapter:
        stop, saving = self._running.stop, self._running.checkpoint_config
        if isinstance(stop, Mapping):
            refused = stop.keys() & {"time_total_s", "time_this_iter_s", "time_since_restore"}
            if refused:
                raise NotImplementedError(f"Rungway does not support `stop` by {min(refused)}")
            stop = partial(_has_reached, {k: v for k, v in stop.items() if k != ITERATION})
        score = (self._metric, self._mode) if self._metric and self._mode else None
        if saving.checkpoint_score_attribute:
            score = saving.checkpoint_score_attribute, saving.checkpoint_score_order
        bound, frequency = self._bound, saving.checkpoint_frequency
        return Adapter(
            bound.trainable, self._space, self._name, bound.arguments, stop, score, frequency
        )

    def _spec(self) -> tuple[dict[str, Any], list[Params]]:
        """Return the spec, and the configurations that it is to try first."""
        tuning, scheduler, searcher = self._tuning, dict(self._scheduler.block), self._searcher
        if bool(self._metric) != bool(self._mode) or not (
            self._metric or scheduler["name"] == "full"
        ):
            raise ValueError("give TuneConfig both a `metric` and a `mode`")
        stop = self._running.stop if isinstance(self._running.stop, Mapping) else {}
        lengths = (self._scheduler.max_t, stop.get(ITERATION), size_limits.STEPS)
        max_steps = math.ceil(min(filter(None, lengths)))
        if not self._scheduler.stops_at_max_t and max_steps < stop.get(ITERATION, math.inf):
            raise NotImplementedError("Rungway does not support stop_last_trials=False past max_t")
        first = [self._flat(point) for point in searcher.first] + self._grid()
        count = tuning.num_samples * len(self._grid_points())
        limits: dict[str, Any] = {
            "trials": count if count > 0 else None,
            "time": tuning.time_budget_s,
        }
        limits["concurrent"] = tuning.max_concurrent_trials or searcher.max_concurrent or None
        limits["failures"] = 1 if self._running.failure_config.fail_fast else None
        if not (limits["trials"] or limits["time"]):
            limits["trials"] = UNLIMITED
        if scheduler["name"] == "asha":
            scheduler["min_steps"] = min(scheduler["min_steps"], max_steps)
            scheduler["pause"] = _resumes(self._bound.trainable)
        if "interval" in scheduler:
            first = self._make_population(scheduler, first, limits.pop("trials"), max_steps)
        domains = {name: domain.entry for name, domain in self._space.domains.items()}
        spec = {
            "name": self._name,
            "metric": self._metric or ITERATION,
            "mode": self._mode or "max",
            "max_steps": max_steps,
            "space": self._space.constants | domains | scheduler.pop("ranges", {}),
            "scheduler": scheduler,
            "sampler": searcher.sampler if self._metric else "random",
            "limits": limits,
            "resources": dict(self._bound.resources),
            "seed": searcher.seed or 0,
            "duplicates": True,
        }
        if self._objectives:
            spec |= {"objectives": self._objectives, "sampler": searcher.sampler}
            del spec["metric"], spec["mode"]
        if len(first) > size_limits.TRY_FIRST:
            if tuning.num_samples != 1 or not all(d.is_grid for d in self._space.domains.values()):
                most = size_limits.TRY_FIRST
                raise NotImplementedError(f"a grid with samples can have at most {most} trials")
            return spec | {"sampler": "grid", "duplicates": False}, []
        return spec, first

    def _flat(self, config: Mapping[str, Any]) -> Params:
        """Return the searched values of a nested config as parameters."""
        domains, found = self._space.domains, {}
        for path, value in leaves(dict(config)):
            if domain := domains.get(name := name_of(path)):
                found[name] = _stored(name, domain, value)
        return found

    def _grid_points(self) -> list[Params]:
        grids = {n: d.entry["values"] for n, d in self._space.domains.items() if d.is_grid}
        return [
            dict(zip(grids, values, strict=True)) for values in itertools.product(*grids.values())
        ]

    def _grid(self) -> list[Params]:
        points = self._grid_points()
        if any(points) and self._tuning.num_samples < 0:
            raise NotImplementedError("Rungway does not support grid_search with num_samples=-1")
        return points * self._tuning.num_samples if any(points) else []

    def _make_population(
        self, scheduler: dict[str, Any], first: list[Params], size: int | None, max_steps: int
    ) -> list[Params]:
        """Search each mutated parameter over its mutations and its first values. Return those."""
        from rungway.spec.configurations import draw_value
        from rungway.spec.widening import changes_to, parse_space

        if max_steps == size_limits.STEPS:
            raise NotImplementedError(f'PBT needs its length: stop={{"{ITERATION}": N}}')
        members = [dict(each) for each in [*first, *[{}] * (size or 0)][:size]]
        generator = random.Random(self._searcher.seed or 0)
        ranges: dict[str, Any] = {}
        tree = _copied(self._space.tree)
        for path, domain in self._scheduler.mutations.items():
            block, name = tree, name_of(path)
            for key in path[:-1]:
                block = block.setdefault(key, {})
            initial = block.get(path[-1], domain)
            if isinstance(initial, Derived):
                raise NotImplementedError(
                    f"Rungway does not support mutating {name}, a sample_from"
                )
            for member in members:
                value = initial
                if isinstance(initial, Domain):
                    drawn = draw_value(parse_space({name: initial.entry})[name], generator)
                    value = (initial.decode or _same)(member.get(name, drawn))
                member[name] = _stored(name, domain, value)
                known = parse_space({name: ranges.get(name, domain.entry)})
                wider = changes_to(known, parse_space({name: _only(domain, member[name])}))
                ranges[name] = (known | wider)[name].model_dump(mode="json", exclude_none=True)
            block[path[-1]] = domain
        self._space = NestedSpace(tree)
        scheduler |= {"population": size, "mutate": list(ranges), "ranges": ranges}
        scheduler["interval"] = min(scheduler["interval"], max(max_steps - 1, 1))
        return members


def _same(value: Any) -> Any:
    return value


def _copied(tree: Mapping[str, Any]) -> dict[str, Any]:
    return {k: _copied(v) if type(v) is dict else v for k, v in tree.items()}


def _only(domain: Domain, value: Any) -> dict[str, Any]:
    """Return an entry of the domain's kind that holds only this value."""
    if "values" in domain.entry:
        return domain.entry | {"values": [value]}
    is_log = domain.entry.get("log", False) and value > 0
    return domain.entry | {"low": value, "high": value, "log": is_log}


def _stored(name: str, domain: Domain, value: Any) -> Any:
    """Return the parameter that gives the trainable this value."""
    if domain.decode is None:
        return value
    with contextlib.suppress(StopIteration):
        return next(each for each in domain.entry.get("values", ()) if domain.decode(each) == value)
    raise NotImplementedError(f"Rungway does not support the first value {value!r:.60} for {name}")
