"""Exporting to TensorBoard: a run for each trial, with its curves and its row of HParams."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from rungway import wire
from rungway.client import Client
from rungway.common.templates import as_text


def write(client: Client, experiment: wire.Experiment, folder: Path) -> None:
    digits = len(str(experiment["trials"]))
    for record in client.records(experiment["id"], history=True):
        run = folder / f"trial-{record['number']:0{digits}}"
        run.mkdir()
        began = next((a["started_at"] for a in record["attempts"]), experiment["created_at"])
        params = {
            name: value if isinstance(value, int | float) else as_text(value)
            for name, value in record["params"].items()
        }
        described = hparams_pb(params, trial_id=record["id"], start_time_secs=began)
        # With TensorFlow installed, that is TensorFlow's own class of Summary.
        head = [
            Event(wall_time=began, file_version="brain.Event:2"),
            Event(wall_time=began, summary=Summary.FromString(described.SerializeToString())),
        ]
        with (run / f"events.out.tfevents.{int(began)}.rungway").open("wb") as file:
            writer = RecordWriter(file)
            for event in itertools.chain(head, _scalars(record, began)):
                writer.write(event.SerializeToString())


def _scalars(record: wire.Record, began: float) -> Iterator[Event]:
    for report in record["history"]:
        values = [Summary.Value(tag=k, simple_value=float(v)) for k, v in report["metrics"].items()]
        when = _time_of(report["step"], record["attempts"]) or began
        yield Event(wall_time=when, step=report["step"], summary=Summary(value=values))


def _time_of(step: int, attempts: list[wire.Attempt]) -> float | None:
    """Estimate when a step ended, by spreading the steps of its attempt evenly over its time."""
    for attempt in reversed(attempts):
        first, last = attempt["start_step"], attempt["end_step"]
        if first < step <= last:
            return attempt["started_at"] + attempt["seconds"] * (step - first) / (last - first)
    return None
