"""From a spec's names to the objects that carry them out."""

from rungway.search.ordering import ByMetric
from rungway.search.samplers.base import Sampler
from rungway.search.samplers.distinct import Distinct
from rungway.search.samplers.grid import GridSampler
from rungway.search.samplers.random import RandomSampler
from rungway.search.samplers.tpe import TpeSampler
from rungway.search.schedulers.asha import Asha
from rungway.search.schedulers.base import Scheduler
from rungway.search.schedulers.full import Full
from rungway.search.search import Search
from rungway.search.space import Space
from rungway.spec.experiment import Spec


def make_ordering(spec: Spec) -> ByMetric:
    return ByMetric(spec.metric, spec.mode)


def make_scheduler(spec: Spec) -> Scheduler:
    options = spec.scheduler
    if options.name == "full":
        return Full(spec.max_steps)
    pauses = spec.trial.can_pause if options.pause is None else options.pause
    return Asha(make_ordering(spec), options.min_steps, spec.max_steps, options.eta, pauses)


def make_sampler(spec: Spec) -> Sampler:
    space = Space(spec.parameters)
    if spec.sampler.name == "grid":
        return GridSampler(space)
    if spec.sampler.name == "random":
        return Distinct(RandomSampler(space, spec.seed), space, spec.seed)
    return Distinct(TpeSampler(space, spec.seed, make_ordering(spec)), space, spec.seed)


def make_search(spec: Spec) -> Search:
    return Search(make_scheduler(spec), make_ordering(spec), spec.limits, spec.max_steps)
