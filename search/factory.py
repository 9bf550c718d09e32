"""Builds the search, scheduler and sampler that a spec names."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from rungway.search.budget.finals import FinalsSearch
from rungway.search.budget.limited_search import LimitedSearch
from rungway.search.budget.repeats import RepeatedSearch
from rungway.search.plugins.guarded_scheduler import GuardedScheduler
from rungway.search.plugins.loading import load_sampler
from rungway.search.population.explorer import Explorer
from rungway.search.population.league.scheduler import LeagueScheduler
from rungway.search.population.league.search import LeagueSearch
from rungway.search.population.pbt import PbtExplorer
from rungway.search.population.scheduler import PopulationScheduler
from rungway.search.population.search import PopulationSearch
from rungway.search.ranking.ordering import Ordering
from rungway.search.samplers.proposer import Proposer, Stage
from rungway.search.schedulers.asha import AshaScheduler, rung_steps
from rungway.search.schedulers.base import Scheduler
from rungway.search.schedulers.extended import ExtendedScheduler
from rungway.search.schedulers.full import FullScheduler
from rungway.search.schedulers.hyperband import HyperbandScheduler
from rungway.search.search import Search
from rungway.search.setup import Setup
from rungway.spec.experiment import Spec
from rungway.spec.methods import (
    BLIND_SAMPLERS,
    AshaSpec,
    HyperbandSpec,
    LeagueSpec,
    Pb2Spec,
    PbtSpec,
    PerturbingSpec,
    PluginSpec,
)

# These are import paths, so that NumPy is loaded only for a sampler that needs it.
_SAMPLERS = {
    "random": "random:RandomSampler",
    "grid": "grid:GridSampler",
    "forest": "forest:ForestSampler",
    "kde": "kde:KdeSampler",
    "tpe": "optuna_models:TpeSampler",
    "gp": "gp:GpSampler",
    "cmaes": "cmaes:CmaesSampler",
    "nsga2": "optuna_models:Nsga2Sampler",
    "qmc": "qmc:QmcSampler",
}
# `Ordering.first_phase` is half of `limits.trials`, or this many trials without that limit.
_DEFAULT_FIRST_PHASE = 30
# Beyond these, the forest finds as much as the Gaussian process, in a fraction of the time.
_GP_TRIALS = 100
_GP_PARAMETERS = 32
# How many of the first trials the defaults guide. A trial that may stop early costs far less.
_GUIDED_FULL_TRIALS, _GUIDED_SHORT_TRIALS = 6, 24


def make_ordering(spec: Spec) -> Ordering:
    """Build the ordering that compares results by the spec's goals."""
    return Ordering(spec.goals)


def _make_setup(
    spec: Spec, options: Mapping[str, Any] | None = None, first_phase: int = 0
) -> Setup:
    ordering = Ordering(spec.goals, first_phase)
    return Setup(spec.configurations, ordering, spec.max_steps, spec.seed, options or {})


def make_scheduler(spec: Spec) -> Scheduler:
    """Build the scheduler. A built-in one reads its options from its own block of the spec."""
    if spec.extended_from and not spec.is_population:
        first = spec.model_copy(update={"max_steps": spec.planned_steps, "extended_from": []})
        eta = getattr(spec.scheduler, "eta", AshaSpec().eta)
        return ExtendedScheduler(_make_setup(spec), make_scheduler(first), spec.extended_from, eta)
    match block := spec.scheduler:
        case AshaSpec():
            return AshaScheduler(
                _make_setup(spec), block, spec.trial.can_pause, spec.adapts_its_cuts
            )
        case HyperbandSpec():
            return HyperbandScheduler(_make_setup(spec), block)
        case PbtSpec() | Pb2Spec():
            return PopulationScheduler(_make_setup(spec), block)
        case LeagueSpec():
            return LeagueScheduler(_make_setup(spec), block)
        case PluginSpec():
            return GuardedScheduler(block.name, _make_setup(spec, block.options))
    return FullScheduler(_make_setup(spec))


def _rungs(spec: Spec) -> list[int]:
    """Return the steps of ASHA's rungs, or nothing under another scheduler."""
    block = spec.scheduler
    if not isinstance(block, AshaSpec):
        return []
    return rung_steps(block.min_steps, spec.planned_steps, block.eta)


def _trains_in_full(spec: Spec) -> bool:
    return spec.scheduler.name == "full" or len(_rungs(spec)) == 1


def _sampler_name(spec: Spec) -> str:
    """Resolve `auto`. Hyperband, BOHB and the populations get the sampler of their papers."""
    if spec.sampler.name != "auto":
        return spec.sampler.name
    if spec.scheduler.name == "bohb":
        return "kde"
    if spec.scheduler.name in ("hyperband", "pbt", "pb2", "league") and not spec.warm_start:
        return "random"
    searched = sum(parameter.size != 1 for parameter in spec.parameters.values())
    has_plain_values = len(spec.goals.objectives) == 1 and not (spec.constraints or spec.warm_start)
    # Whether an objective prunes shows only as it runs.
    may_train_in_full = _trains_in_full(spec) or bool(spec.trial.objective)
    suits_gp = may_train_in_full and has_plain_values and searched <= _GP_PARAMETERS
    return "gp" if suits_gp and spec.adapts_its_sampler else "forest"


def sampler_learns(spec: Spec) -> bool:
    """Return whether the sampler's proposals depend on results."""
    return _sampler_name(spec) not in BLIND_SAMPLERS


def make_proposer(spec: Spec) -> Proposer:
    """Build the sampler, wrapped in the proposer that filters its candidates."""
    first_phase = (spec.limits.per_repeat(spec.repeats).trials or 2 * _DEFAULT_FIRST_PHASE) // 2
    name, setup = _sampler_name(spec), _make_setup(spec, spec.sampler.options, first_phase)
    guided = _GUIDED_FULL_TRIALS if _trains_in_full(spec) else _GUIDED_SHORT_TRIALS
    if name not in _SAMPLERS:
        stages = [Stage(load_sampler(name, setup), name)]
    elif name == "forest" and spec.adapts_its_sampler:
        stages = [Stage(_built_in(_SAMPLERS[name])(setup, _rungs(spec)), name)]
    elif name == "gp" and spec.needs_optunas_gp:
        stages = [Stage(_built_in("optuna_models:ParetoGpSampler")(setup), name)]
    else:
        stages = [Stage(_built_in(_SAMPLERS[name])(setup), name)]
    if name == "gp" and spec.adapts_its_sampler:
        forest = _built_in(_SAMPLERS["forest"])(setup, _rungs(spec))
        stages[0] = stages[0]._replace(ends_at_a_rung=bool(spec.trial.objective))
        stages.append(Stage(forest, "forest", _GP_TRIALS))
    return Proposer(stages, spec, guided)


def _built_in(path: str) -> Any:
    return pkgutil.resolve_name(f"rungway.search.samplers.{path}")


def _make_explorer(spec: Spec) -> Explorer:
    if isinstance(spec.scheduler, PerturbingSpec):
        return PbtExplorer(_make_setup(spec), spec.scheduler)
    from rungway.search.population.pb2 import Pb2Explorer  # It loads NumPy.

    assert isinstance(spec.scheduler, Pb2Spec)
    return Pb2Explorer(_make_setup(spec), spec.scheduler)


def make_search(spec: Spec, scheduler: Scheduler | None = None) -> Search:
    """Build a search that has observed no events. Pass `scheduler` to inspect it afterwards."""
    scheduler, proposer = scheduler or make_scheduler(spec), make_proposer(spec)
    if isinstance(scheduler, LeagueScheduler):
        return LeagueSearch(scheduler, _make_explorer(spec), proposer, spec.limits)
    if isinstance(scheduler, PopulationScheduler):
        return PopulationSearch(scheduler, _make_explorer(spec), proposer, spec.limits)
    retrains = not spec.trial.can_pause and (scheduler.pauses or spec.repeats > 1)
    search = LimitedSearch(scheduler, proposer, spec.limits.per_repeat(spec.repeats), retrains)
    if spec.finals:
        return FinalsSearch(search, scheduler.setup, spec.limits, spec.finals)
    return search if spec.repeats == 1 else RepeatedSearch(search, spec.repeats)
