"""A trial that is a program, in any language."""

import contextlib
import shutil
import time
from typing import NoReturn

from rungway.common.checksums import DamagedCheckpoint
from rungway.common.protocol import Ending, Job, Outcome, Report
from rungway.common.templates import placeholders
from rungway.trainers.checkpoints.file_index import StoredFiles
from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.messages import Messages
from rungway.trainers.common.metrics import MetricChecker, MetricError
from rungway.trainers.gang.saving import open_together
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.command_ranks import RankedProgram
from rungway.trainers.kinds.patterns import DECLARE_STEPS, PatternReader
from rungway.trainers.kinds.report_lines import MarkedReader, ReportLine
from rungway.wire import Metrics

_WINDING_UP_SECONDS = 30
_PAST_THE_END = (
    "the command reported more steps than max_steps, and the later ones were not counted. If it "
    "trains longer, raise max_steps; if it also prints the metric after training, make its pattern "
    f"skip that line. If it evaluates before training, {DECLARE_STEPS}"
)


class CommandRunner:
    """Runs the jobs of a trial that is a command."""

    must_exit = False
    ranks_untrained = False
    """Whether the last program's first value seemed to be from before training."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._value_steps: set[int] = set()
        program = context.spec.trial.command[0]
        if not placeholders(program) and shutil.which(program) is None:
            raise LoadError(
                f"{program!r} cannot be run: it is not on the workers' PATH, nor an executable "
                "file in the spec's folder (write that as ./name)"
            )

    def run(self, job: Job) -> Job | None:
        if job.get("is_reached"):
            return self._context.channel.end(None, Ending(outcome="reached"))
        execution = _Execution(self._context, job, self._value_steps)
        following = execution.run()
        self.must_exit, self.ranks_untrained = execution.must_exit, execution.reader.ranks_untrained
        return following


class _JobEnded(Exception):
    """Raised once the job has ended. It carries the next job."""

    def __init__(self, next_job: Job | None) -> None:
        self.next_job = next_job


class _Execution:
    """Runs one job of a command. For a command that cannot pause, it spans all the trial's jobs."""

    def __init__(self, context: Context, job: Job, value_steps: set[int]) -> None:
        """Prepare the job.

        `value_steps` are the steps past a rung at which earlier trials had their first value.
        """
        self.must_exit = False
        self._value_steps = value_steps
        self._files = context.files()
        self._messages = Messages()
        self._context = context
        self._job = job
        self._max_steps = context.spec.max_steps
        self._resumable = context.spec.trial.resumable
        self._checker = MetricChecker(context.spec.metric)
        self._step = job["start_step"]
        self._patterns = context.spec.trial.metrics
        supplied = context.spec.usage_metrics
        printed = [*context.spec.goals.names, *(n for n in self._patterns if n != "step")]
        # The metric whose report closes a step.
        self._marker = next((name for name in printed if name not in supplied), "")
        is_printed = context.spec.trial.step_numbers is not None
        self.reader = (
            PatternReader(self._patterns, self._marker, self._step, is_printed)
            if self._patterns
            else MarkedReader()
        )
        self._metrics: Metrics = {}  # of `_step`
        self._overran_at: float | None = None
        self._saved_as: tuple[int, int] | None = None  # an attempt and a step name one checkpoint
        self._timed_from = (self._step, time.monotonic())
        self._launched_at = self._step  # the step that the present process began from
        self._last_step = self._stop_for(job["stop_step"]) if self._resumable else self._max_steps
        """Where the present process is expected to exit."""

    def _stop_for(self, step: int) -> int:
        known = (each for each in self._value_steps if each >= step)
        return min(known, default=step) if self._job["stop_step"] < self._max_steps else step

    def run(self) -> Job | None:
        context = self._context
        try:
            if self._job["checkpoint"]:
                with contextlib.ExitStack() as opened:
                    saved = open_together(
                        context.checkpoints, self._job, context.rank_group, opened
                    )
                    self._files.restore(StoredFiles(saved))
            while True:
                self._launch()
                # It stopped between two validations, and is judged at its next one.
                self._launched_at, self._last_step = self._step, self._stop_for(self._step + 1)
        except DamagedCheckpoint as damage:
            return context.channel.end(None, Ending(outcome="interrupted", damage=str(damage)))
        except _JobEnded as ended:
            return ended.next_job

    def _launch(self) -> None:
        """Start the program and follow it.

        This returns only if the program must be started again, for more steps of this job.
        """
        job = self._job | {"start_step": self._launched_at}
        try:
            process = RankedProgram(self._context, job, self._last_step, self._files)
        except (OSError, ValueError) as error:
            self._fail(None, Ending(outcome="failed", error=f"it could not start: {error}"))
        if self._context.rank_group.rank:
            process.run_as_follower()
            raise _JobEnded(None)
        try:
            self._follow(process)
        except MetricError as error:
            process.stop()
            self._end(self._last(), Ending(outcome="failed", error=str(error)))
        finally:
            process.stop()

    def _end(self, last: Report | None, ending: Ending, more: bool = True) -> NoReturn:
        self._messages.attach_to(ending)
        raise _JobEnded(self._context.channel.end(last, ending, more=more))

    def _fail(self, last: Report | None, ending: Ending) -> NoReturn:
        self.must_exit = not self._context.rank_group.fail(
            self._job["trial"], ending, is_early=False
        )
        self._end(last, ending, more=not self.must_exit)

    def _follow(self, process: RankedProgram) -> None:
        channel = self._context.channel
        for line in process.lines():
            for parsed in self.reader.read(line):
                self._take(parsed, process)
            if self._overran_at and time.monotonic() - self._overran_at > _WINDING_UP_SECONDS:
                self._cut_short(process)
            if channel.order in ("pause", "drop") and self._step < self._last_step:
                process.stop()
                self._end(None, Ending(outcome="interrupted"))
        if failure := process.failure:
            self._fail(self._with_outputs(self._last()), failure)
        for parsed in self.reader.close():
            self._take(parsed, process)
        last = self._last()
        process.finish()
        if last is None and (self._patterns or self._resumable):
            self._end(None, Ending(outcome="failed", error=self._why_silent(process)))
        is_paused = self._resumable and self._step == self._last_step < self._max_steps
        if last and is_paused and self._waits_for_a_value:
            channel.report(last)
            return
        if is_paused and self._step > self._job["stop_step"]:
            self._value_steps.add(self._step)
        if last and (is_paused or self._has_files):
            self._save(last, is_resumable=self._resumable)
        self._end(last, self._ending("reached" if is_paused else "completed"))

    @property
    def _waits_for_a_value(self) -> bool:
        is_alone = self._context.rank_group.size == 1 and not self._context.spec.is_population
        lacks_it = bool(self._marker) and self._marker not in self._metrics
        return is_alone and lacks_it and not self._checker.is_misspelt

    def _why_silent(self, process: RankedProgram) -> str:
        later = "; if it comes later, raise scheduler.min_steps" * self._resumable
        if not self._patterns:
            return f"it exited without reporting step {self._step + 1}{later}"
        metric = self._marker or next(iter(self._patterns))
        if self._context.spec.trial.step_numbers:
            later += f", after a step above {self._step} by the `step` pattern"
        return (
            f"{process.tail}\nno line of its output has a number where trial.metrics.{metric} "
            f"({self._patterns[metric]}) expects one{later}"
        )

    @property
    def _has_files(self) -> bool:
        return self._files.has_own_files or self._files.has_outputs

    def _save(self, report: Report, is_resumable: bool) -> None:
        checkpoints, job = self._context.checkpoints, self._job
        if (job["attempt"], self._step) == self._saved_as:
            return
        self._saved_as = job["attempt"], self._step
        report["checkpoint"] = checkpoints.save_files(job, self._step, self._files)
        if not is_resumable:
            report["checkpoint"]["is_resumable"] = False

    def _with_outputs(self, report: Report | None) -> Report | None:
        """Save the outputs of a program that cannot pause, since it may be stopped here."""
        if report and not self._resumable and self._files.has_outputs:
            self._save(report, is_resumable=False)
        return report

    def _take(self, line: ReportLine, process: RankedProgram) -> None:
        if warning := self.reader.warning:
            self._messages.warn(warning)
        if line.step == 0:
            return
        step = line.step or self._step + 1
        self._check_order(step)
        if step > self._last_step:
            self._overran_at = self._overran_at or time.monotonic()
            # In an unchanged script, one more may be a summary, with the model still to be saved.
            if self._patterns and step == self._last_step + 1:
                return
            self._cut_short(process)
        metrics = self._checker.clean(line.values)
        is_due = self._step >= self._job["stop_step"] and not self._resumable
        if step > self._step and is_due and (not self._marker or self._checker.is_misspelt):
            self._pass_rungs(None)
        self._metrics = (self._metrics if step == self._step else {}) | metrics
        self._step = step
        report = Report(step=step, metrics=self._metrics)
        if self._checker.diverges(metrics):
            process.stop()
            self._end(self._with_outputs(report), Ending(outcome="diverged"))
        if step == self._last_step:
            return  # It is stored with the checkpoint, once the program has exited.
        self._messages.attach_to(report)
        if step >= self._job["stop_step"] and self._marker in metrics and not self._resumable:
            self._pass_rungs(self._with_outputs(report))
        else:
            self._context.channel.report(report)

    def _cut_short(self, process: RankedProgram) -> NoReturn:
        process.stop()
        self._end(self._with_outputs(self._last()), self._ending("completed"))

    def _check_order(self, step: int) -> None:
        start = self._launched_at
        is_first = self._last() is None
        if self._resumable and is_first and step <= start:
            raise MetricError(
                f"it reported step {step} first, but RUNGWAY_START_STEP is {start}, "
                f"so the first must be {start + 1} or later"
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
            self._messages.attach_to(ending := self._ending("reached"))
            following = self._context.channel.end(report, ending)
            if following is None or following["trial"] != self._job["trial"]:
                raise _JobEnded(following)
            self._job, report = following, None

    def _last(self) -> Report | None:
        has_reported = self._step > self._launched_at
        return Report(step=self._step, metrics=self._metrics) if has_reported else None

    def _ending(self, outcome: Outcome) -> Ending:
        first_step, since = self._timed_from
        seconds = (time.monotonic() - since) / max(self._step - first_step, 1)
        ending = Ending(outcome=outcome, step_seconds=seconds)
        if self._overran_at:
            ending["warning"] = _PAST_THE_END
        if lost := self._files.lost_files_warning():
            self._messages.warn(lost)
        return ending
