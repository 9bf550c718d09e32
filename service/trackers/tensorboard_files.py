"""Writes a trial's run as a TensorBoard event file."""

import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from rungway import wire
from rungway.service.trackers.base import Tracker, ending_of, flat_params


def opening_events(trial: wire.TrialSummary, began: float) -> list[Event]:
    """Return the events that begin a file: its version, and the trial's row of HParams."""
    described = hparams_pb(flat_params(trial["params"]), trial["id"], began)
    # With TensorFlow installed, that is TensorFlow's own class of Summary.
    summary = Summary.FromString(described.SerializeToString())
    return [
        Event(wall_time=began, file_version="brain.Event:2"),
        Event(wall_time=began, summary=summary),
    ]


def step_event(report: wire.StepMetrics, when: float) -> Event:
    """Return the event that holds one step's metrics."""
    values = [Summary.Value(tag=k, simple_value=float(v)) for k, v in report["metrics"].items()]
    return Event(wall_time=when, step=report["step"], summary=Summary(value=values))


def append(path: Path, events: Iterable[Event]) -> None:
    """Add events to a file."""
    with path.open("ab") as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())


class TensorBoardTracker(Tracker):
    """Appends to one file for each trial, so that none needs to stay open."""

    def send(
        self,
        experiment: wire.Experiment,
        trial: wire.TrialSummary,
        steps: Sequence[wire.StepMetrics],
        has_ended: bool,
    ) -> None:
        top = Path(os.environ.get("RUNGWAY_TENSORBOARD_DIR") or self.home / "tensorboard")
        run, now = top / experiment["id"] / f"trial-{trial['number']}", time.time()
        run.mkdir(parents=True, exist_ok=True)
        path = run / f"events.out.tfevents.{int(experiment['created_at'])}.rungway"
        events = [] if path.exists() else opening_events(trial, now)
        events += [step_event(report, now) for report in steps]
        if has_ended:
            # TensorBoard shows text as Markdown, in which an indented line is taken literally.
            text = text_pb("ending", f"    {' '.join(ending_of(trial).split())}")
            summary = Summary.FromString(text.SerializeToString())
            events.append(Event(wall_time=now, step=trial["step"], summary=summary))
        append(path, events)
