"""The results of a `Tuner`, in the form of Ray Tune's."""

import atexit
import functools
import json
import math
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rungway import wire
from rungway.common.adapted import BEST, ITERATION, LATEST
from rungway.trainers.adapters.trainable import Adapter, Checkpoint
from rungway.tune.space import leaves

if TYPE_CHECKING:
    import pandas as pd

_SCOPES: dict[str, Callable[[list[float], Callable[..., float]], float]] = {
    "last": lambda values, _: values[-1],
    "all": lambda values, best: best(values),
    "avg": lambda values, _: statistics.fmean(values),
    "last-5-avg": lambda values, _: statistics.fmean(values[-5:]),
    "last-10-avg": lambda values, _: statistics.fmean(values[-10:]),
}


class Result:
    """One trial. Its checkpoints are copied from Rungway when they are first asked for."""

    def __init__(self, record: wire.Record, adapter: Adapter, folder: Callable[[], Path]) -> None:
        self._record, self._score, self._folder = record, adapter.score, folder
        self.config = adapter.configure(record["params"], record["seed"])
        self.error = RuntimeError(record["error"]) if record["state"] == "failed" else None
        self.history = [
            {name: float(value) for name, value in each["metrics"].items()}
            | {ITERATION: each["step"]}
            for each in record["history"]
            if each["metrics"]
        ]
        last = self.history[-1] if self.history else {}
        # The notes keep the types of what was not a float, but may be from an earlier iteration.
        notes = {k: v for k, v in record["notes"].items() if last.get(k, v) == v}
        seconds = sum(attempt["seconds"] for attempt in record["attempts"])
        own = {"trial_id": record["id"], "time_total_s": seconds, "config": self.config}
        self.metrics: dict[str, Any] = last | notes | own

    def __repr__(self) -> str:
        return f"Result(metrics={self.metrics}, error={self.error!r})"

    @property
    def path(self) -> str:
        """The folder with the trial's checkpoints."""
        from rungway.client import Client

        folder = self._folder() / self._record["id"]
        if self._record["checkpoint_url"] and not folder.exists():
            with Client() as client:
                client.download_checkpoint(self._record["id"], folder)
        return str(folder)

    @property
    def best_checkpoints(self) -> list[tuple[Checkpoint, dict[str, Any]]]:
        """The best checkpoint and the latest, each with its metrics. They may be one."""
        folders = [Path(self.path, name) for name in (BEST, LATEST)]
        records = ((each, each.with_suffix(".json")) for each in folders if each.is_dir())
        return [(Checkpoint(each), json.loads(record.read_text())) for each, record in records]

    @property
    def checkpoint(self) -> Checkpoint | None:
        return next((each for each, _ in reversed(self.best_checkpoints)), None)

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        if (metric, mode) != self._score:
            raise NotImplementedError(
                f"the best checkpoint by {mode} {metric} was not kept; see CheckpointConfig"
            )
        if not (kept := self.best_checkpoints):
            raise RuntimeError("the trial has saved no checkpoint")
        return kept[0][0]

    @property
    def metrics_dataframe(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.history)


class ResultGrid:
    """All trials, in the order of their numbers."""

    def __init__(
        self,
        experiment: wire.Experiment,
        records: Sequence[wire.Record],
        adapter: Adapter,
        goal: tuple[str | None, str | None],
        storage_path: str | None,
    ) -> None:
        self.experiment_id = experiment["id"]
        self._goal, self._storage_path, self._name = goal, storage_path, experiment["name"]
        folder = functools.partial(getattr, self, "_folder")
        self._results = [Result(record, adapter, folder) for record in records]
        # A member that was replaced lives on in its clone, and its own values are from earlier.
        is_population = "population" in experiment["spec"]["scheduler"]
        last = max((record["step"] for record in records if record["state"] != "failed"), default=0)
        self._is_replaced = [
            is_population and record["state"] == "stopped" and record["step"] < last
            for record in records
        ]

    @functools.cached_property
    def _folder(self) -> Path:
        if self._storage_path:
            return Path(self._storage_path, self._name).expanduser().absolute()
        folder = tempfile.mkdtemp(prefix="rungway-tune-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    @property
    def experiment_path(self) -> str:
        return str(self._folder)

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: int) -> Result:
        return self._results[index]

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    @property
    def errors(self) -> list[Exception]:
        return [result.error for result in self if result.error]

    @property
    def num_errors(self) -> int:
        return len(self.errors)

    @property
    def num_terminated(self) -> int:
        return len(self) - self.num_errors

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """Return the best trial by Tune's rule, which compares values of different iterations."""
        if len(self) == 1:
            return self[0]
        metric, mode = metric or self._goal[0], mode or self._goal[1]
        if not metric or mode not in ("min", "max") or scope not in _SCOPES:
            raise ValueError(f"give a metric, a mode of min or max, and a scope of {list(_SCOPES)}")
        best = max if mode == "max" else min
        scores: dict[Result, float] = {}
        for result, is_replaced in zip(self, self._is_replaced, strict=True):
            values = [each[metric] for each in result.history if metric in each]
            if values and not (is_replaced and scope != "all"):
                scores[result] = _SCOPES[scope](values, best)
        usable = [r for r in scores if math.isfinite(scores[r]) or not filter_nan_and_inf]
        if not usable:
            raise RuntimeError(f"no trial has reported a finite value of {metric}")
        return best(usable, key=scores.__getitem__)

    def get_dataframe(
        self, filter_metric: str | None = None, filter_mode: str | None = None
    ) -> "pd.DataFrame":
        """Return a row for each trial: its last iteration, or its best by `filter_metric`."""
        import pandas as pd

        def row(result: Result) -> dict[str, Any]:
            metrics = {name: value for name, value in result.metrics.items() if name != "config"}
            if reported := [each for each in result.history if filter_metric in each]:
                best = max if (filter_mode or self._goal[1]) == "max" else min
                metrics |= best(reported, key=lambda each: each[str(filter_metric)])
            config = {"/".join(map(str, ("config", *path))): v for path, v in leaves(result.config)}
            return metrics | config

        return pd.DataFrame(map(row, self))
