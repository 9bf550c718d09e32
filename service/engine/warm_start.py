"""Copies what earlier experiments found into a new one, which then no longer depends on them."""

from rungway.search.events import Recalled
from rungway.search.factory import make_ordering
from rungway.search.revision import revised
from rungway.search.samplers.warm_start import recall
from rungway.service.engine.pacing import Pacer
from rungway.service.store.reader import StoreReader
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import Spec, load_spec

_MOST_RECALLED = 240


def _searched(spec: Spec) -> set[str]:
    return {name for name, parameter in spec.parameters.items() if parameter.size != 1}


def recall_earlier(reader: StoreReader, spec: Spec, pacer: Pacer) -> list[Recalled]:
    """Read the results of the experiments that `warm_start` names, as events."""
    recalled: list[Recalled] = []
    for index, id in enumerate(spec.warm_start):
        field = f"warm_start.{index}"
        if (row := reader.experiment(id) or reader.experiment_named(id)) is None:
            fix = "give an id or a name from `rungway list`, in quotes"
            raise SpecError(Fault(field, f"there is no experiment {id[:40]!r}; {fix}"))
        earlier = load_spec(row.spec)
        if not (_searched(earlier) & _searched(spec) or spec.trial.objective):
            raise SpecError(Fault(field, f"{id} searched none of these parameters; remove it"))
        share = _MOST_RECALLED // len(spec.warm_start)
        events = revised(pacer.paced(reader.events(row.id)), earlier.repeats, earlier.is_population)
        if not (
            found := recall(pacer.paced(events), make_ordering(earlier), earlier.repeats, share)
        ):
            raise SpecError(Fault(field, f"{id} has no results yet; wait for some, or remove it"))
        recalled += found
    return recalled
