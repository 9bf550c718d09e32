"""Exporting to TensorBoard: a run for each trial, with its curves and its row of HParams."""

from pathlib import Path

from rungway import wire
from rungway.client import Client
from rungway.service.trackers.tensorboard_files import append, opening_events, step_event


def write(client: Client, experiment: wire.Experiment, folder: Path) -> None:
    digits = len(str(experiment["trials"]))
    for record in client.records(experiment["id"], history=True):
        run = folder / f"trial-{record['number']:0{digits}}"
        run.mkdir()
        began = next((a["started_at"] for a in record["attempts"]), experiment["created_at"])
        events = opening_events(record, began) + [
            step_event(report, _time_of(report["step"], record["attempts"]) or began)
            for report in record["history"]
        ]
        append(run / f"events.out.tfevents.{int(began)}.rungway", events)


def _time_of(step: int, attempts: list[wire.Attempt]) -> float | None:
    """Estimate when a step ended, by spreading the steps of its attempt evenly over its time."""
    for attempt in reversed(attempts):
        first, last = attempt["start_step"], attempt["end_step"]
        if first < step <= last:
            return attempt["started_at"] + attempt["seconds"] * (step - first) / (last - first)
    return None
