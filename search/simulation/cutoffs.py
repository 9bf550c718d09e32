"""Finds the value at which each rung cuts trials off, by replaying the search's scheduler."""

from collections.abc import Iterable

from rungway.search.events import Result, StoredEvent
from rungway.search.factory import make_ordering, make_scheduler, make_search
from rungway.search.ranking.ordering import is_feasible
from rungway.search.revision import revised
from rungway.search.schedulers.asha import AshaScheduler
from rungway.search.schedulers.base import Scheduler
from rungway.search.schedulers.extended import ExtendedScheduler
from rungway.search.schedulers.hyperband import HyperbandScheduler
from rungway.search.schedulers.rungs import Cutoff
from rungway.spec.experiment import Spec
from rungway.spec.methods import AshaSpec, HyperbandSpec, SamplerSpec


def cuts_after(spec: Spec, events: Iterable[StoredEvent]) -> list[Cutoff]:
    """Return the cutoffs after these events: one for each rung of each bracket.

    Only ASHA and Hyperband with a single objective have any.
    """
    if not isinstance(spec.scheduler, AshaSpec | HyperbandSpec) or len(spec.goals.objectives) > 1:
        return []
    scheduler = make_scheduler(spec)
    search = make_search(spec.model_copy(update={"sampler": SamplerSpec(name="random")}), scheduler)
    history = revised(events, spec.repeats, spec.is_population)
    for event in history:
        search.observe_stored(event)
    # A trial that ends by itself counts at all later rungs, of which there may be no end.
    furthest = max((each.step for each in history if isinstance(each, Result)), default=0)
    last = furthest if spec.is_open_ended else spec.max_steps
    sign = make_ordering(spec).sign
    cuts = (cut for cut in _cuts(scheduler) if is_feasible(cut.value) and cut.step <= last)
    return [cut._replace(value=sign * cut.value) for cut in cuts]


def _cuts(scheduler: Scheduler) -> list[Cutoff]:
    if isinstance(scheduler, ExtendedScheduler):
        return _cuts(scheduler.first) + _cuts(scheduler.upper)
    assert isinstance(scheduler, AshaScheduler | HyperbandScheduler)
    return scheduler.cuts()
