"""Routes about all experiments together: their winners, and what they take in the storage."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

from fastapi import APIRouter, Query

from rungway import wire
from rungway.common import size_limits
from rungway.common.storage import DRAFT_PREFIX, Storage, checkpoint_key, code_key
from rungway.service.api.parameters import Limit
from rungway.service.engine.engine import Engine
from rungway.service.engine.steering import Steering
from rungway.service.store.database import Database
from rungway.service.store.views import Views
from rungway.spec.errors import Fault, SpecError, suggest

_UPLOAD_SECONDS = 3600  # An archive is uploaded before the experiment that names it exists.


def _all_experiments(views: Views) -> Iterator[wire.Experiment]:
    page = views.experiments(size_limits.PAGE_ITEMS)
    yield from page["items"]
    while page["next"]:
        page = views.experiments(size_limits.PAGE_ITEMS, int(page["next"]))
        yield from page["items"]


def _comparable(experiments: list[wire.Experiment], metric: str | None) -> list[wire.Experiment]:
    """Keep the experiments that optimise the metric, and refuse any that cannot be compared."""
    metrics = sorted({each["spec"]["metric"] for each in experiments})
    if metric is None and len(metrics) > 1:
        raise SpecError(Fault("metric", f"is needed, as they optimise {', '.join(metrics[:20])}"))
    if metrics and metric is not None and metric not in metrics:
        raise SpecError(Fault("metric", f"none optimises {metric!r}; {suggest(metric, metrics)}"))
    chosen = [each for each in experiments if metric in (None, each["spec"]["metric"])]
    if len({each["spec"]["mode"] for each in chosen}) > 1:
        raise SpecError(Fault("metric", "some minimise it and others maximise it; add a `tag`"))
    return chosen


def routes(
    engine: Engine, database: Database, views: Views, storage: Storage, uploads: Mapping[str, float]
) -> APIRouter:
    """`uploads` has the time at which each archive was last sent to this service."""
    router = APIRouter(tags=["experiments"])

    @router.get("/leaderboard")
    def get_winners(
        limit: Limit = 100,
        metric: Annotated[str | None, Query(max_length=size_limits.METRIC_NAME_LENGTH)] = None,
        tag: Annotated[Sequence[str], Query(max_length=size_limits.TAGS)] = (),
    ) -> wire.Page[wire.Winner]:
        """Rank the winners of the experiments that have every `tag`, and optimise one metric."""
        tagged = [each for each in _all_experiments(views) if set(tag) <= set(each["tags"])]
        chosen = _comparable(tagged, metric)
        winners = [
            wire.Winner(**best, experiment_id=e["id"], name=e["name"], metric=e["spec"]["metric"])
            for e in chosen
            for best in views.leaderboard(e["id"], 1)["items"]
        ]
        is_maximised = any(each["spec"]["mode"] == "max" for each in chosen)
        winners.sort(key=lambda winner: winner["value"], reverse=is_maximised)
        for rank, winner in enumerate(winners, start=1):
            winner["rank"] = rank
        return {"items": winners[:limit], "next": None}

    def stored(experiment: wire.Experiment) -> wire.StoredExperiment:
        id, archives = experiment["id"], {each["code"] for each in experiment["versions"]}
        count, size = engine.spare_checkpoints(id)
        return wire.StoredExperiment(
            experiment_id=id,
            name=experiment["name"],
            state=experiment["state"],
            checkpoint_bytes=storage.size(checkpoint_key(id)),
            code_bytes=sum(storage.size(code_key(each)) for each in archives if each),
            spare_checkpoints=count,
            spare_bytes=size,
        )

    def unused_code() -> dict[str, int]:
        names = (name for name in storage.names(code_key("")) if not name.startswith(DRAFT_PREFIX))
        return {
            name: storage.size(code_key(name))
            for name in sorted(engine.unused_code(names))
            if uploads.get(name, -math.inf) < time.monotonic() - _UPLOAD_SECONDS
        }

    def chosen_experiments(reference: str | None) -> list[wire.Experiment]:
        if reference is None:
            return list(_all_experiments(views))
        return [views.experiment(next(iter(views.ids_of(reference)), reference))]

    @router.get("/storage")
    def get_storage(experiment: str | None = None) -> wire.StorageUse:
        """Say what each experiment, or one, takes in the storage, and what could be freed."""
        return wire.StorageUse(
            url=storage.url,
            experiments=[stored(each) for each in chosen_experiments(experiment)],
            unused_code={} if experiment else unused_code(),
            database_bytes=database.size(),
        )

    @router.post("/storage/free")
    def free_storage(experiment: str | None = None) -> wire.Freed:
        """Delete the spare checkpoints of ended experiments and the unused code, or one's only."""
        freed = wire.Freed(experiments=[], unused_code={})
        for each in map(stored, chosen_experiments(experiment)):
            if each["spare_checkpoints"]:
                engine.steer(each["experiment_id"], Steering.free_spare_checkpoints)
                freed["experiments"].append(each)
        freed["unused_code"] = {} if experiment else unused_code()
        for name in freed["unused_code"]:
            engine.free_code(name)
        return freed

    return router
