"""A trial that is a program, in any language."""

import shutil
import time
from typing import NoReturn

from rungway.goals import Goals
from rungway.protocol import Ending, Job, Outcome, Report
from rungway.templates import placeholders
from rungway.trainers.checkpoints import copy_files
from rungway.trainers.errors import LoadError
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.command_ranks import RankedProgram
from rungway.trainers.kinds.patterns import PatternReader
from rungway.trainers.kinds.report_lines import MarkedReader, ReportLine
from rungway.trainers.metrics import MetricChecker, MetricError
from rungway.usage import USAGE_METRICS, measured
from rungway.wire import Metrics

_WINDING_UP_SECONDS = 30
_PAST_THE_END = (
    "the command reported more steps than max_steps, and the later ones were not counted. If it "
    "trains longer, raise max_steps; if it also prints the metric before or after training, make "
    "its pattern in trial.metrics skip those lines"
)


class CommandRunner:
    is_spent = False

    def __init__(self, context: Context) -> None:
        self._context = context
        program = context.spec["trial"]["command"][0]
        if not placeholders(program) and shutil.which(program) is None:
            raise LoadError(
                f"{program!r} cannot be run: it is not on the workers' PATH, nor an executable "
                "file in the spec's folder (write that as ./name)"
            )

    def run(self, job: Job) -> Job | None:
        execution = _Execution(self._context, job)
        following = execution.run()
        self.is_spent = execution.is_spent
        return following


class _Over(Exception):
    """The job has been ended, with this next job."""

    def __init__(self, next_job: Job | None) -> None:
        self.next_job = next_job


class _Execution:
    """One run of the program. One that cannot pause spans all the jobs of its trial."""

    def __init__(self, context: Context, job: Job) -> None:
        self.is_spent = False
        self._context = context
        self._job = job
        self._max_steps: int = context.spec["max_steps"]
        self._resumable: bool = context.spec["trial"]["resumable"]
        self._checker = MetricChecker(context.spec["metric"])
        self._step = job["start_step"]
        self._patterns: dict[str, str] = context.spec["trial"].get("metrics", {})
        supplied = measured(context.spec, USAGE_METRICS)
        printed = [*Goals.of(context.spec).names, *(n for n in self._patterns if n != "step")]
        # The one whose report closes a step.
        self._marker = next((name for name in printed if name not in supplied), "")
        self._reader = (
            PatternReader(self._patterns, self._marker, self._step)
            if self._patterns
            else MarkedReader()
        )
        self._metrics: Metrics = {}  # of `_step`
        self._overran_at: float | None = None
        self._timed_from = (self._step, time.monotonic())

    def run(self) -> Job | None:
        try:
            process = RankedProgram(self._context, self._job, self._last_step)
        except (OSError, ValueError) as error:
            return self._fail(None, f"it could not start: {error}")
        if self._context.crew.rank:
            process.accompany()
            return None
        try:
            return self._follow(process)
        except _Over as over:
            return over.next_job
        except MetricError as error:
            process.stop()
            return self._context.channel.end(
                self._last(), Ending(outcome="failed", error=str(error))
            )
        finally:
            process.stop()

    def _fail(self, last: Report | None, error: str) -> Job | None:
        ending = Ending(outcome="failed", error=error)
        self.is_spent = not self._context.crew.fail(self._job["trial"], ending, is_early=False)
        return self._context.channel.end(last, ending, more=not self.is_spent)

    @property
    def _last_step(self) -> int:
        """Where this process is expected to exit."""
        return self._job["stop_step"] if self._resumable else self._max_steps

    def _follow(self, process: RankedProgram) -> Job | None:
        channel = self._context.channel
        for line in process.lines():
            for parsed in self._reader.read(line):
                self._take(parsed, process)
            if self._overran_at and time.monotonic() - self._overran_at > _WINDING_UP_SECONDS:
                self._cut_short(process)
            if channel.order in ("pause", "drop") and self._step < self._last_step:
                process.stop()
                return channel.end(None, Ending(outcome="interrupted"))
        if process.error:
            return self._fail(self._last(), process.error)
        for parsed in self._reader.close():
            self._take(parsed, process)
        last = self._last()
        process.finish()
        if last is None and self._patterns:
            metric = self._marker or next(iter(self._patterns))
            error = (
                f"{process.tail}\nno line of its output has a number where trial.metrics.{metric} "
                f"({self._patterns[metric]}) expects one"
            )
            return channel.end(None, Ending(outcome="failed", error=error))
        if last is None and self._resumable:
            error = f"it exited without reporting step {self._step + 1}"
            return channel.end(None, Ending(outcome="failed", error=error))
        if last and (
            self._step == self._last_step if self._resumable else any(process.folder.iterdir())
        ):
            last["checkpoint"] = self._context.checkpoints.save(
                self._job, self._step, lambda folder: copy_files(process.folder, folder)
            )
        is_paused = self._resumable and self._step == self._last_step < self._max_steps
        return channel.end(last, self._ending("reached" if is_paused else "completed"))

    def _take(self, line: ReportLine, process: RankedProgram) -> None:
        channel = self._context.channel
        step = line.step or self._step + 1
        self._check_order(step)
        if step > self._last_step:
            self._overran_at = self._overran_at or time.monotonic()
            # In an unchanged script, one more may be a summary, with the model still to be saved.
            if self._patterns and step == self._last_step + 1:
                return
            self._cut_short(process)
        metrics = self._checker.clean(line.values)
        if step > self._step and self._step >= self._job["stop_step"]:
            self._pass_rungs(None)
        self._metrics = (self._metrics if step == self._step else {}) | metrics
        self._step = step
        report = Report(step=step, metrics=self._metrics)
        if self._checker.diverges(metrics):
            process.stop()
            raise _Over(channel.end(report, Ending(outcome="diverged")))
        if step == self._last_step:
            return  # It is stored with the checkpoint, once the program has exited.
        if step >= self._job["stop_step"] and self._marker in metrics:
            self._pass_rungs(report)
        else:
            channel.report(report)

    def _cut_short(self, process: RankedProgram) -> NoReturn:
        process.stop()
        raise _Over(self._context.channel.end(self._last(), self._ending("completed")))

    def _check_order(self, step: int) -> None:
        start = self._job["start_step"]
        is_first = self._last() is None
        if self._resumable and is_first and step != start + 1:
            raise MetricError(
                f"it reported step {step} first, but RUNGWAY_START_STEP is {start}, "
                f"so the first must be {start + 1}"
            )
        if self._resumable and step > self._last_step:
            raise MetricError(
                f"it reported step {step}, past RUNGWAY_STOP_STEP ({self._last_step})"
            )
        if is_first and step > self._max_steps:
            raise MetricError(f"its first report is for step {step}, past max_steps; raise that")
        if step < self._step:
            raise MetricError(f"it reported step {step} after step {self._step}")

    def _pass_rungs(self, report: Report | None) -> None:
        """Ask for the verdict at each rung that the program has got to, while it runs on."""
        while self._step >= self._job["stop_step"]:
            following = self._context.channel.end(report, self._ending("reached"))
            if following is None or following["trial"] != self._job["trial"]:
                raise _Over(following)
            self._job, report = following, None

    def _last(self) -> Report | None:
        has_reported = self._step > self._timed_from[0]
        return Report(step=self._step, metrics=self._metrics) if has_reported else None

    def _ending(self, outcome: Outcome) -> Ending:
        first_step, since = self._timed_from
        seconds = (time.monotonic() - since) / max(self._step - first_step, 1)
        ending = Ending(outcome=outcome, step_seconds=seconds)
        if self._overran_at:
            ending["warning"] = _PAST_THE_END
        return ending
