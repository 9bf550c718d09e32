"""What the dashboard asks about one experiment. A reader process may run any of these."""

import contextlib
import json
import stat
from collections.abc import Iterator, Sequence
from typing import cast

from typing_extensions import TypedDict

from rungway import wire
from rungway.common.goals import Goals
from rungway.common.storage import FILE_INDEX, checkpoint_key
from rungway.search.simulation.cutoffs import cuts_after
from rungway.service.dashboard import curves, front, timeline, trial_table
from rungway.service.dashboard.estimate import ProgressEstimate, estimate_progress
from rungway.service.store.reader import StoreReader
from rungway.service.store.views import Views
from rungway.spec.experiment import load_spec

_MOST_FILES = 200


class ExperimentSummary(wire.Experiment, ProgressEstimate):
    best: wire.Standing | None
    no_winner: str | None
    """Why none is best, though there are results."""


class ExperimentPage(ExperimentSummary):
    estimate: wire.Estimate | None
    leaderboard_warning: str | None


class RungCutoff(TypedDict):
    """At this rung, the best `kept` trials of `of` are promoted, and the last has `value`."""

    bracket: int | None
    step: int
    value: float
    kept: int
    of: int


class SavedFile(TypedDict):
    name: str
    size: int
    is_output: bool


class TrialPage(TypedDict):
    breach: str | None
    files: list[SavedFile]
    file_count: int


def summary(experiment: wire.Experiment, board: wire.Leaderboard) -> ExperimentSummary:
    best, note = next(iter(board["items"]), None), board.get("note")
    return {**experiment, **estimate_progress(experiment), "best": best, "no_winner": note}


def page(experiment: wire.Experiment, board: wire.Leaderboard) -> ExperimentPage:
    estimate, warning = board.get("estimate"), board.get("warning")
    return {**summary(experiment, board), "estimate": estimate, "leaderboard_warning": warning}


def table(views: Views, id: str) -> Iterator[bytes]:
    spec = views.spec(id)
    with views.snapshot() as connection:
        return iter([trial_table.encode_table(connection, id, spec).encode()])


def pareto_front(views: Views, id: str) -> front.Front:
    spec = views.spec(id)
    with views.snapshot() as connection:
        return front.front_of(connection, id, spec)


def progress(views: Views, id: str) -> timeline.BestSoFar:
    steps = views.experiment(id)["steps"]
    with views.snapshot() as connection:
        return timeline.best_so_far(connection, id, steps)


def spending(views: Views, id: str) -> list[tuple[float, float, float]]:
    views.spec(id)
    with views.snapshot() as connection:
        return timeline.best_by_spending(connection, id)


def learning_curves(
    views: Views, id: str, numbers: Sequence[int], metric: str
) -> list[curves.Curve]:
    views.spec(id)
    with views.snapshot() as connection:
        return curves.read_curves(connection, id, numbers, metric)


def cuts(views: Views, id: str) -> list[RungCutoff]:
    spec = load_spec(views.spec(id))
    with views.snapshot() as connection:
        found = cuts_after(spec, StoreReader(connection).events(id))
    return [cast(RungCutoff, cut._asdict()) for cut in found]


def trial_page(views: Views, id: str) -> TrialPage:
    """Say whether a trial is infeasible, and list its latest checkpoint, with the outputs first."""
    trial, storage, files = views.trial(id), views.storage, list[SavedFile]()
    breach = Goals.of(views.spec(trial["experiment_id"])).breach(trial["metrics"]) or None
    if url := trial["checkpoint_url"]:
        key = checkpoint_key(trial["experiment_id"], url.rpartition("/")[2])
        # A running trial may have replaced it just now, and a damaged index must not hide the page.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            entries, outputs = storage.entries(key), set()
            if any(each.name == FILE_INDEX for each in entries):
                index = json.loads(storage.read(f"{key}/{FILE_INDEX}"))["entries"]
                outputs = {stored for place, _, stored, *_ in index if place == "outputs"}
            files = [
                SavedFile(name=each.name, size=each.size, is_output=each.name in outputs)
                for each in entries
                if not (stat.S_ISDIR(each.mode) or each.name.startswith(".rungway"))
            ]
    files.sort(key=lambda file: not file["is_output"])
    return TrialPage(breach=breach, files=files[:_MOST_FILES], file_count=len(files))
