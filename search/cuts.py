"""Where a search's rungs cut, by the very scheduler that cut there."""

from collections.abc import Iterable

from rungway.search.events import Event
from rungway.search.factory import make_ordering, make_scheduler, make_search
from rungway.search.schedulers.asha import Asha
from rungway.search.schedulers.hyperband import Hyperband
from rungway.search.schedulers.ladder import Cut
from rungway.spec.experiment import Spec
from rungway.spec.methods import AshaSpec, HyperbandSpec, SamplerSpec


def cuts_after(spec: Spec, events: Iterable[Event]) -> list[Cut]:
    """Hyperband has one for each bracket at a rung. Other schedulers have none."""
    if not isinstance(spec.scheduler, AshaSpec | HyperbandSpec):
        return []
    scheduler = make_scheduler(spec)
    assert isinstance(scheduler, Asha | Hyperband)
    search = make_search(spec.model_copy(update={"sampler": SamplerSpec(name="random")}), scheduler)
    for event in events:
        search.observe(event)
    sign = make_ordering(spec).sign
    return [cut._replace(value=sign * cut.value) for cut in scheduler.cuts()]
