"""Sends a trial's run to MLflow."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from rungway import wire
from rungway.common.templates import as_text
from rungway.service.trackers.base import Tracker, ending_of

_TRIAL_TAG = "rungway.trial"
_STATUSES = {"completed": "FINISHED", "stopped": "KILLED"}
_LONGEST_VALUE = 5000


def _key(name: str) -> str:
    """Replace what MLflow refuses in the name of a metric or a parameter."""
    return re.sub(r"[^\w.\- /]|^[./]|/$|(?<=/)[./]", "_", name)


class MlflowTracker(Tracker):
    """Finds its experiments and runs again by tags, so a renamed search keeps its own."""

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home / 'mlflow.db'}"
        self._client = MlflowClient(uri)
        self._experiments: dict[str, str] = {}

    def _experiment_id(self, experiment: wire.Experiment) -> str:
        if (id := experiment["id"]) not in self._experiments:
            found = self._client.search_experiments(filter_string=f"tags.rungway = '{id}'")
            self._experiments[id] = (
                found[0].experiment_id
                if found
                else self._client.create_experiment(
                    f"{experiment['name']} ({id})", tags={"rungway": id}
                )
            )
        return self._experiments[id]

    def send(
        self,
        experiment: wire.Experiment,
        trial: wire.TrialSummary,
        steps: Sequence[wire.StepMetrics],
        has_ended: bool,
    ) -> None:
        client, id = self._client, self._experiment_id(experiment)
        found = client.search_runs([id], f"tags.`{_TRIAL_TAG}` = '{trial['id']}'")
        name = f"trial-{trial['number']}"
        run = found[0] if found else client.create_run(id, None, {_TRIAL_TAG: trial["id"]}, name)
        now = int(time.time() * 1000)
        metrics = [
            Metric(_key(key), float(value), now, report["step"])
            for report in steps
            for key, value in report["metrics"].items()
        ]
        params = [Param(_key(k), as_text(v)[:_LONGEST_VALUE]) for k, v in trial["params"].items()]
        state = ending_of(trial) if has_ended else trial["state"]
        tags = [RunTag("rungway.ending", state[:_LONGEST_VALUE])]
        client.log_batch(run.info.run_id, metrics, [] if run.data.params else params, tags)
        if has_ended:
            client.set_terminated(run.info.run_id, _STATUSES.get(trial["state"], "FAILED"))
        elif run.info.status != "RUNNING":
            client.update_run(run.info.run_id, "RUNNING")
