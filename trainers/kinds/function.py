"""A trial that is a Python function."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, SupportsFloat, TypeVar

from rungway.goals import Goals
from rungway.protocol import Checkpoint, Ending, Job, Outcome, Report
from rungway.trainers import randomness
from rungway.trainers.checkpoints import SavedState, write_state
from rungway.trainers.data.cache import identity_of
from rungway.trainers.errors import TryAgain
from rungway.trainers.gang.saving import PooledFolder, own_states
from rungway.trainers.inheritance import (
    Settings,
    inherit,
    is_optimizer_or_schedule,
    reconcile,
    settings_of,
)
from rungway.trainers.kinds import habits
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.loading import describe
from rungway.trainers.kinds.opponents import Lineup
from rungway.trainers.metrics import MetricChecker
from rungway.trainers.tracking import Handle, handle_for, sharding_of
from rungway.trial import Opponent, Trial
from rungway.usage import derived
from rungway.wire import Metrics, Params

_Data = TypeVar("_Data")


class Unwind(BaseException):
    """Takes a paused or stopped trial out of its function, past any `except Exception`."""


class FunctionRunner:
    def __init__(self, context: Context, function: Callable[["RunningTrial"], object]) -> None:
        self.is_spent = False
        self._context = context
        self.function = function

    def run(self, job: Job) -> Job | None:
        return self.drive(RunningTrial(self._context, job))

    def drive(self, trial: "RunningTrial") -> Job | None:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(Unwind):
            try:
                trial.begin(cleanup)
                try:
                    trial.refuse_as_result(self.function(trial))
                except SystemExit as leaving:
                    if leaving.code not in (0, None):
                        raise
                trial.complete()
            except TryAgain as again:
                self.is_spent = True
                trial.give_back(again)
            except (Exception, SystemExit) as error:
                habits.explain(error)
                self.is_spent = not trial.fail(describe(error), not spoils_the_process(error))
        return trial.next_job


def spoils_the_process(error: BaseException) -> bool:
    """After these, memory may stay held, or the device's context may be dead."""
    is_device_error = isinstance(error, RuntimeError) and "CUDA" in str(error)
    return is_device_error or "MemoryError" in type(error).__name__


class RunningTrial(Trial):
    """One call of the function. It spans several jobs when the trial is promoted in place."""

    def __init__(self, context: Context, job: Job) -> None:
        self.params = job["params"]
        self.number = job["trial"]
        self.seed = job["seed"]
        self.data_seed = job["data_seed"]
        self.max_steps = context.spec["max_steps"]
        self.device = "cuda" if job["resources"]["gpus"] else "cpu"
        self.rank, self.world_size = context.crew.rank, context.crew.size
        self.tracked: dict[str, Handle] = {}
        self.next_job: Job | None = None
        self.profiles, self.losses = context.profiles, job.get("losses", 0)
        self.experiment, self.gpus = context.checkpoints.experiment, job["resources"]["gpus"]
        self.spec, self.aside = context.spec, context.aside
        self._context = context
        self._crew = context.crew
        self._job = job
        self._checker = MetricChecker(context.spec["metric"], derived(context.spec))
        self._lineup = Lineup(context.checkpoints, job, self.rank)
        self._saved: SavedState | None = None
        self._own_files: Path | None = None
        self._pooled: PooledFolder | None = None
        self._built: dict[str, Settings] = {}  # kept only where a clone may need it
        self._inheritors: list[object] = []
        self._best = job["best_value"]
        self._step = 0  # the step that is open; 0 before the loop
        self._metrics: Metrics = {}
        self._data_seconds: float | None = None  # in this job
        self._reports_outside = 0  # of the objective, before the loop
        self._optimizing: list[bool] = []  # for each tracked object, whether that is all it does
        self._is_looping = self._has_looped = self._is_over = self._has_diverged = False
        self._timed_from = (job["start_step"], time.monotonic())
        self._saved_at = time.monotonic()

    # What the function calls

    def track(self, /, *unnamed: object, **objects: object) -> None:
        if unnamed:
            raise TypeError("name what you track, as in trial.track(model=model, optimizer=adam)")
        for name, thing in objects.items():
            handle = handle_for(thing)
            if handle is None:
                raise TypeError(
                    f"cannot track {name}: a {type(thing).__name__} has no state_dict and "
                    "load_state_dict. Give it both, put numbers in a dict of their own, or save it "
                    "under trial.checkpoint_dir"
                )
            if sharding := sharding_of(thing):
                raise TypeError(
                    f"cannot track {name}: under {sharding}, no rank has its whole state. Save "
                    "each rank's part under trial.checkpoint_dir"
                )
            if not name.isidentifier():
                raise ValueError(f"cannot track {name!r}: the name must be an identifier")
            is_new = name not in self.tracked
            if (
                is_new
                and "population" in self._context.spec["scheduler"]
                and (built := settings_of(thing))
            ):
                self._built[name] = built
            # Once a step has run, the checkpoint is older than the object.
            is_fresh = self._step <= self._job["start_step"] + 1 and not self._has_looped
            if self._saved and is_new and is_fresh:
                if name in self._saved.objects:
                    handle.put(self._state_for(name, thing, self._saved))
                elif not self._is_looping:
                    raise ValueError(f"{name} is tracked now, but was not when the trial was saved")
            if is_new:
                self._optimizing.append(is_optimizer_or_schedule(thing))
            self.tracked[name] = handle
        reconcile(self._inheritors)

    def _state_for(self, name: str, thing: object, saved: SavedState) -> object:
        if not (self._job.get("inherited") and name in saved.built and name in self._built):
            return saved.load(name)
        self._inheritors.append(thing)
        return inherit(saved.load(name), saved.built[name], self._built[name])

    def steps(self) -> Iterator[int]:
        if self._is_over:
            raise Unwind
        if self._is_looping or self._has_looped:
            raise RuntimeError("trial.steps() can be looped over only once")
        self._is_looping = True
        start = self._job["start_step"]
        if self._saved:
            randomness.restore(self._saved.random)
        self._timed_from = (start, time.monotonic())
        for step in range(start + 1, self.max_steps + 1):
            self._step = step
            yield step
            if self._is_over:
                raise Unwind
            # The last step stays open, for the reports that come after the loop.
            if self._step < self.max_steps:
                self._close_step()
        self._is_looping, self._has_looped = False, True

    def report(self, /, *unnamed: object, **metrics: object) -> None:
        if self._is_over:
            raise Unwind
        if self.rank:
            return
        objective = self._context.spec["metric"]
        for values in unnamed:
            if not isinstance(values, Mapping | None):
                raise TypeError(f"name what you report, as in trial.report({{{objective!r}: 0.3}})")
            metrics = {str(name): value for name, value in (values or {}).items()} | metrics
        cleaned = self._checker.clean(metrics)
        self._reports_outside += self._step == 0 and objective in cleaned
        if self._saved and self._step == 0:
            return  # The set-up is repeating itself; this joined step 1 the first time.
        if not self._has_diverged:
            self._metrics |= cleaned
            self._has_diverged = self._checker.diverges(cleaned)
        # Other ranks may need this one until the step's end.
        if self._has_diverged and self.world_size == 1:
            self._leave("diverged", self._take_report())

    @property
    def checkpoint_dir(self) -> Path:
        if self._own_files is None:
            self._own_files = self._context.scratch / "checkpoint"
            shutil.rmtree(self._own_files, ignore_errors=True)
            self._own_files.mkdir()
            if self._saved:
                self._saved.copy_own_files(self._own_files)
            if self.world_size > 1:
                self._pooled = PooledFolder(self._own_files)
        return self._own_files

    def data(self, load: Callable[[Params], _Data], /) -> _Data:
        began = time.perf_counter()
        data: _Data = self._context.data.fetch(load, identity_of(load), self.params, self.data_seed)
        self.wait_for_data(time.perf_counter() - began)
        return data

    @property
    def opponents(self) -> Sequence[Opponent]:
        return self._lineup.opponents

    def opponent(self) -> Opponent | None:
        return self._lineup.draw(self._step)

    def report_match(
        self, opponent: Opponent, /, *, wins: int = 0, draws: int = 0, losses: int = 0
    ) -> None:
        self._lineup.count(opponent, wins, draws, losses)

    # What the runner calls

    @property
    def stop_step(self) -> int:
        return self._job["stop_step"]

    def wait_for_data(self, seconds: float) -> None:
        self._data_seconds = (self._data_seconds or 0) + seconds

    def begin(self, cleanup: contextlib.ExitStack) -> None:
        cleanup.callback(self._lineup.close)
        if name := self._job["checkpoint"]:
            self._saved = self._open(name, cleanup)
        # Its files, and other ranks', belong in the next checkpoint, asked for or not.
        if self.world_size > 1 or (self._saved and self._saved.has_own_files):
            _ = self.checkpoint_dir
        randomness.seed_everything(self.seed)

    def refuse_as_result(self, returned: object) -> None:
        has_nothing = not (self._step or self._saved or self._metrics or self.rank)
        if has_nothing and isinstance(returned, SupportsFloat):
            call = f"trial.report({{{self._context.spec['metric']!r}: value}})"
            raise TypeError(f"what the function returns is not read; call {call}")

    def complete(self) -> None:
        if not self._is_over:
            if self._crew.decide("the function's end", self._has_diverged):
                self._leave("diverged", self._take_report())
            self._leave("completed", self._with_checkpoint(self._take_report()))

    def fail(self, error: str, more: bool) -> bool:
        """Says whether this process can take another job."""
        return self._break_off(Ending(outcome="failed", error=error), more)

    def give_back(self, again: TryAgain) -> None:
        error = describe(again.__cause__ or again)
        self._break_off(Ending(outcome="interrupted", error=error, warning=str(again)), more=False)

    def _break_off(self, ending: Ending, more: bool) -> bool:
        if self._is_over:
            return more
        more &= self._crew.fail(self.number, ending, is_early=self._step == 0)
        if not self.rank:
            print(ending["error"], file=sys.stderr, end="")
        last = self._take_report() if self._metrics else None
        if last and self._has_looped and self.world_size == 1:
            # Only the code after the loop failed, so the weights are whole.
            with contextlib.suppress(Exception):
                last = self._with_checkpoint(last)
        self._is_over = True
        self.next_job = self._context.channel.end(last, ending, more=more)
        return more

    # Between steps

    def _close_step(self) -> None:
        channel = self._context.channel
        report = self._take_report()
        order, at_stop = channel.order, self._step >= self._job["stop_step"]
        if order == "yield":
            order = "pause" if self.tracked or self._has_files else None
        is_due = time.monotonic() - self._saved_at >= self._context.checkpoint_seconds
        saves = self._improves(report) or at_stop or order == "pause" or is_due
        if self.world_size > 1:
            point, verdict = f"the end of step {self._step}", (order, saves, self._has_diverged)
            order, saves, has_diverged = self._crew.decide(point, verdict)
            if has_diverged:
                self._leave("diverged", report)
        if saves:
            report = self._with_checkpoint(report)
        self._metrics = {}
        if at_stop:
            following = self._crew.agree(channel.end(report, self._ending("reached")))
            if following is None or following["trial"] != self.number:
                self._unwind(following)
            self._job = following
            self._lineup.change_to(following)
            self._saved = None
            self._timed_from = (self._step, time.monotonic())
        elif order:
            self._leave("interrupted", report)
        else:
            channel.report(report)

    def _improves(self, report: Report) -> bool:
        spec = self._context.spec
        if not spec["keep_best"] or spec["metric"] not in report["metrics"]:
            return False
        if Goals.of(spec).violation(report["metrics"]):
            return False
        value = float(report["metrics"][spec["metric"]])
        if self._best is not None and (
            value >= self._best if spec["mode"] == "min" else value <= self._best
        ):
            return False
        self._best = value
        return True

    def _take_report(self) -> Report:
        report = Report(step=self._step or max(self._job["start_step"], 1), metrics=self._metrics)
        if matches := self._lineup.take_matches():
            report["matches"] = matches
        return report

    def _with_checkpoint(self, report: Report) -> Report:
        states = {name: handle.get() for name, handle in self.tracked.items()}
        extras = {"built": self._built, "ranks": own_states(self._crew, self.tracked, states)}
        if self._pooled:
            self._pooled.pool(self._crew)
        if (states or self._has_files) and not self.rank:
            report["checkpoint"] = self._save(report["step"], states, extras)
        self._crew.agree(None)  # A long wait for the storage would time a collective out.
        self._saved_at = time.monotonic()
        return report

    def _open(self, name: str, cleanup: contextlib.ExitStack) -> SavedState:
        return SavedState(cleanup.enter_context(self._context.checkpoints.open(name)), self.rank)

    def _save(self, step: int, states: dict[str, Any], extras: dict[str, Any]) -> Checkpoint:
        return self._context.checkpoints.save(
            self._job, step, lambda folder: write_state(folder, states, self._own_files, extras)
        )

    @property
    def _has_files(self) -> bool:
        return self._own_files is not None and any(self._own_files.iterdir())

    def _ending(self, outcome: Outcome) -> Ending:
        first_step, since = self._timed_from
        steps = max(self._step - first_step, 1)
        ending = Ending(outcome=outcome, step_seconds=(time.monotonic() - since) / steps)
        if self._data_seconds is not None:
            ending["data_seconds"], self._data_seconds = self._data_seconds, 0
        if self._step == 0 and self._reports_outside > 1 and self.max_steps > 1:
            ending["warning"] = habits.OWN_LOOP
        elif self._optimizing and all(self._optimizing) and not self._has_files:
            ending["warning"] = habits.NO_MODEL
        return ending

    def _leave(self, outcome: Outcome, last: Report) -> NoReturn:
        ending = self._ending(outcome)
        if outcome == "diverged":
            del ending["step_seconds"]
        self._unwind(self._context.channel.end(last, ending))

    def _unwind(self, next_job: Job | None) -> NoReturn:
        self._is_over, self.next_job = True, next_job
        raise Unwind
