"""Routes that act on the trials of a search, and that label it."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field

from rungway import wire
from rungway.common import size_limits
from rungway.service.api.parameters import Authenticated, StrictBody
from rungway.service.engine.engine import Engine
from rungway.service.errors import Conflict, Invalid
from rungway.service.store.tables import trial_id
from rungway.service.store.text import storable
from rungway.service.store.views import Views

_Number = Annotated[int, Field(ge=0, lt=2**31)]
_Tags = Annotated[
    list[Annotated[str, Field(pattern=r"^[\w.:=/+@-]+$", max_length=size_limits.TAG_LENGTH)]],
    Field(max_length=size_limits.TAGS),
]


class RetryRequest(StrictBody):
    numbers: list[_Number] | None = Field(default=None, description="By default, all that failed.")


class TrialRequest(StrictBody):
    params: dict[str, Any]
    parent: _Number | Annotated[str, Field(max_length=300)] | None = Field(
        default=None, description="The number or the id of the trial to clone."
    )


class TagRequest(StrictBody):
    add: _Tags = Field(default_factory=list)
    remove: _Tags = Field(default_factory=list)


class NoteRequest(StrictBody):
    text: Annotated[str, Field(max_length=size_limits.NOTE_LENGTH)]


def routes(engine: Engine, views: Views) -> APIRouter:
    router = APIRouter(tags=["steering"])

    @router.post("/experiments/{id}/retry")
    def retry_trials(id: str, request: RetryRequest | None = None) -> wire.Retried:
        """Run failed trials again under their own numbers. An ended experiment goes on."""
        wanted = request.numbers if request else None
        numbers = engine.steer(id, lambda steering: steering.retry(wanted))
        return {"numbers": numbers, "experiment": views.experiment(id)}

    def number_of(id: str, parent: int | str | None) -> int | None:
        if not isinstance(parent, str):
            return parent
        reference, _, number = parent.rpartition("-")
        if reference and id not in views.ids_of(reference):
            raise Conflict(f"{parent!r} is not a trial of experiment {id}")
        return views.trial(f"{id}-{number}")["number"]

    @router.post("/experiments/{id}/trials", status_code=201)
    def add_trial(id: str, request: TrialRequest) -> wire.TrialDetail:
        """Add a trial, or with `parent` a clone. The same request gives the same trial again."""
        parent = number_of(id, request.parent)
        number = engine.steer(id, lambda steering: steering.add(request.params, parent))
        return views.trial(trial_id(id, number))

    @router.post("/trials/{id}/stop")
    def stop_trial(id: str, caller: Authenticated) -> wire.TrialDetail:
        """Stop a trial at once and for good. Its results so far stay."""
        trial = views.trial(id)
        reason = f"{caller.name} stopped it"
        engine.steer(
            trial["experiment_id"], lambda steering: steering.stop(trial["number"], reason)
        )
        return views.trial(id)

    @router.post("/experiments/{id}/tags")
    def tag_experiment(id: str, request: TagRequest) -> wire.Experiment:
        """Add and remove tags."""
        with engine.row(id) as row:
            tags = sorted({*(row.tags or ()), *request.add} - set(request.remove))
            if len(tags) > size_limits.TAGS:
                raise Invalid(f"an experiment can have at most {size_limits.TAGS} tags")
            row.tags = tags
        return views.experiment(id)

    @router.put("/experiments/{id}/note")
    def set_note(id: str, request: NoteRequest) -> wire.Experiment:
        """Replace the experiment's note. Empty text removes it."""
        with engine.row(id) as row:
            row.note = storable(request.text) or None
        return views.experiment(id)

    return router
