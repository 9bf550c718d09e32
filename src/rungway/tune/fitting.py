"""Runs a Tuner's spec. Unlike `rungway.run`, it returns the trials even if they all failed."""

from collections.abc import Mapping
from typing import Any

from rungway import wire
from rungway.client import Client
from rungway.common.terminal import print_err
from rungway.launch.formatting import summary_lines
from rungway.launch.start import start_or_resume
from rungway.launch.watcher import watching
from rungway.result import ExperimentFailed, Result
from rungway.submission.prepare import prepare


def fit(
    spec: Mapping[str, Any], retries: int, is_quiet: bool
) -> tuple[wire.Experiment, list[wire.Record]]:
    submission = prepare(spec)
    with watching(submission.warnings, is_quiet) as watcher:
        experiment = watcher.watch(start_or_resume(submission, False, "another `name`"))
        id = experiment["id"]

        def retry(client: Client) -> wire.Experiment:
            return client.retry(id)["experiment"]

        for _ in range(retries):
            if experiment["counts"]["failed"] and experiment["state"] != "cancelled":
                experiment = watcher.watch(retry)
        notes = "\n".join(watcher.call(lambda client: summary_lines(client, experiment)))
        records = watcher.call(lambda client: list(client.records(id, history=True)))
    if experiment["state"] != "finished" and not experiment["counts"]["failed"]:
        raise ExperimentFailed(notes, Result(id))
    if not is_quiet or experiment["counts"]["failed"]:
        print_err(notes)
    return experiment, records
