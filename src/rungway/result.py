"""`Result`: an experiment's winner, its table of trials and its checkpoints."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rungway import wire
from rungway.client import Client
from rungway.interop.table import tabulate

if TYPE_CHECKING:
    import pandas

    from rungway.tables import Predictor
    from rungway.trainers.checkpoints.saved_state import SavedState


@dataclass(frozen=True)
class Winner:
    """The trial at the top of the leaderboard."""

    trial_id: str
    number: int
    params: dict[str, Any]
    step: int
    value: float
    metrics: dict[str, float]


class Result:
    """An experiment as it stood when this object was made. Its methods read the service again."""

    def __init__(self, id: str, client: Client | None = None) -> None:
        self.id = id
        self._client = client or Client()
        self.experiment: wire.Experiment = self._client.experiment(id)
        page = self._client.leaderboard_page(id, limit=1)
        self._leaders, self._note = page["items"], page.get("note", "no trial has a result")

    def __repr__(self) -> str:
        name, state = self.experiment["name"], self.experiment["state"]
        found = f"{name} ({self.id}), {state}, {self.experiment['trials']} trials"
        if self._leaders:
            metric, best = self.experiment["spec"]["metric"], self.best
            found += f"; best {metric} {best.value:.5g} at step {best.step} with {best.params}"
        return f"<Result of {found}>"

    @property
    def best(self) -> Winner:
        """The winning trial. Raises LookupError if there is none."""
        if not self._leaders:
            raise LookupError(f"experiment {self.id} has no winner: {self._note}")
        first = self._leaders[0]
        metrics = {name: float(value) for name, value in first["metrics"].items()}
        return Winner(
            *(first["trial_id"], first["number"], first["params"]),
            *(first["step"], first["value"], metrics),
        )

    def to_pandas(self, *, history: bool = False) -> "pandas.DataFrame":
        """Return a row for each trial, best first, or with `history` a row for each step."""
        import pandas

        table = tabulate(self._client, self.experiment, history)
        frame = pandas.DataFrame(table.rows, columns=table.columns)
        return frame if history else frame.astype({"rank": "Int64", "parent": "Int64"})

    def checkpoint(
        self, folder: str | os.PathLike[str], *, best_step: bool = False, merged: bool = False
    ) -> Path:
        """Copy the winner's checkpoint into a new folder, and return that folder.

        With `merged`, the folder gets the model in which a LoRA adapter is merged into its base.
        """
        winner = self._winner_id(best_step)
        return self._client.download_checkpoint(winner, folder, best=best_step, merged=merged)

    def load(self, *, best_step: bool = False, **objects: object) -> None:
        """Restore the winner's state into objects named as in `track`: `load(model=network)`.

        With `best_step`, the state is that of the best value ever reported, which needs
        `keep_best`.
        """
        from rungway.trainers.checkpoints.tracking import restore

        with self._saved(best_step, *objects) as saved:
            restore(objects, saved)

    def state(self, name: str = "model", *, best_step: bool = False) -> Any:
        """Return what the winner saved as `name`: a state dict, or a scikit-learn estimator."""
        with self._saved(best_step, name) as saved:
            return saved.load(name)

    def predictor(
        self, model: Callable[[dict[str, Any]], Any] | None = None, *, best_step: bool = False
    ) -> "Predictor":
        """Return the winner of a search with `data: table`, ready to predict from a raw table.

        `model` is the recipe's model function, if that cannot be imported by its name here.
        """
        from rungway.tables import Predictor

        with tempfile.TemporaryDirectory() as scratch:
            return Predictor(self.checkpoint(scratch, best_step=best_step), model)

    def _winner_id(self, best_step: bool) -> str:
        leaders = self._client.leaderboard(self.id, by="best", limit=1) if best_step else []
        return leaders[0]["trial_id"] if leaders else self.best.trial_id

    @contextlib.contextmanager
    def _saved(self, best_step: bool, *names: str) -> Iterator["SavedState"]:
        """Download the winner's checkpoint for the block, and check that it holds `names`."""
        from rungway.trainers.checkpoints.saved_state import SavedState
        from rungway.trainers.checkpoints.store import MANIFEST

        with tempfile.TemporaryDirectory() as scratch:
            folder = self.checkpoint(scratch, best_step=best_step)
            saved = SavedState(folder) if (folder / MANIFEST).exists() else None
            tracked = saved.objects if saved else {}
            if saved is None or not tracked.keys() >= set(names):
                raise LookupError(
                    f"the winner tracked {', '.join(tracked) or 'nothing'}, and not "
                    f"{', '.join(n for n in names if n not in tracked)}; "
                    "checkpoint(folder) copies all its files"
                )
            yield saved


class ExperimentFailed(RuntimeError):
    """The experiment failed or was cancelled. `result` has what it found until then."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result
