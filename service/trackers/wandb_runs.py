"""Sends a trial's run to Weights & Biases."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from rungway import wire
from rungway.service.trackers.base import Tracker, ending_of

_MOST_OPEN_RUNS = 64  # Opening one takes a second, so a paused trial's stays open if it can.


class WandbTracker(Tracker):
    """A run has its trial's id, so that it is resumed after a pause or a restart."""

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self._runs: dict[str, Any] = {}  # the least recently used first

    def _open(self, experiment: wire.Experiment, trial: wire.TrialSummary) -> Any:
        # The service's own machine, code and output say nothing about a trial.
        settings = wandb.Settings(
            console="off",
            silent=True,
            disable_git=True,
            save_code=False,
            x_disable_stats=True,
            x_disable_meta=True,
        )
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "rungway",
            dir=os.environ.get("WANDB_DIR") or self.home,
            id=trial["id"],
            name=f"{experiment['name']}-{trial['number']}",
            group=experiment["id"],
            config=trial["params"],
            resume="allow",
            reinit="create_new",
            settings=settings,
        )

    def send(
        self,
        experiment: wire.Experiment,
        trial: wire.TrialSummary,
        steps: Sequence[wire.StepMetrics],
        has_ended: bool,
    ) -> None:
        run = self._runs.pop(trial["id"], None) or self._open(experiment, trial)
        self._runs[trial["id"]] = run
        for report in steps:
            values = {name: float(value) for name, value in report["metrics"].items()}
            run.log(values, step=report["step"], commit=True)
        if has_ended:
            run.summary["ending"] = ending_of(trial)
            self._runs.pop(trial["id"]).finish(int(trial["state"] in ("failed", "diverged")))
        elif len(self._runs) > _MOST_OPEN_RUNS:
            self._runs.pop(next(iter(self._runs))).finish()

    def close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].finish()
