"""A trial that is a Python function."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, SupportsFloat, TypeVar, Unpack

from rungway.common.checksums import DamagedCheckpoint
from rungway.common.protocol import Checkpoint, Ending, Job, Outcome, Report, resources_of_rank
from rungway.common.storage import checkpoint_key
from rungway.trainers.checkpoints.data_loaders import PersistentWorkers
from rungway.trainers.checkpoints.saved_state import SavedState
from rungway.trainers.checkpoints.segments import Segments
from rungway.trainers.checkpoints.validations import Validations
from rungway.trainers.common import device_errors, failures, randomness
from rungway.trainers.common.errors import LoadError, StartOver, TryAgain
from rungway.trainers.data.cache import identity_of
from rungway.trainers.frameworks.hooks import Hooks
from rungway.trainers.frameworks.launching import on_the_ranks_of
from rungway.trainers.gang.saving import PooledFolder, ShardWriter, open_together, own_states
from rungway.trainers.kinds import hints
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.loading import describe
from rungway.trainers.kinds.opponents import OpponentSampler
from rungway.trainers.kinds.state import TrackedState
from rungway.trainers.kinds.step_metrics import OpenStepMetrics
from rungway.trial import Opponent, Trainer, TrainerSettings, Trial
from rungway.wire import Params

if TYPE_CHECKING:
    from torch import nn

    from rungway.trainers.parallel.task import Task
    from rungway.trainers.parallel.trainer import LayoutChooser, ParallelTrainer

_Data = TypeVar("_Data")
_Model = TypeVar("_Model")


class Unwind(BaseException):
    """Takes a paused or stopped trial out of its function, past any `except Exception`."""


class FunctionRunner:
    """Runs the jobs of a trial that is a function or a recipe."""

    def __init__(self, context: Context, function: Callable[["RunningTrial"], object]) -> None:
        self.must_exit = False
        self._context = context
        self._is_used = False  # whether this process has run the function before
        self.function = function

    def run(self, job: Job) -> Job | None:
        if job.get("is_reached"):
            return self._context.channel.end(None, Ending(outcome="reached"))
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
            except DamagedCheckpoint as damage:
                self.must_exit = not trial.start_earlier(damage)
            except TryAgain as again:
                self.must_exit = True
                trial.give_back(again)
            except (Exception, SystemExit) as error:
                self._fail(trial, error)
        self._is_used = True
        return trial.next_job

    def _fail(self, trial: "RunningTrial", error: BaseException) -> None:
        hints.explain(error)
        reason = failures.reason_for(error)
        if self._is_used and trial.is_setting_up and failures.needs_new_process(reason):
            again = TryAgain(hints.USED_PROCESS.format(reason=reason[:200]))
            again.__cause__, self.must_exit = error, True
            trial.give_back(again)
        elif corrupts_process(error):
            trial.hooks.messages.warn(f"a worker was replaced, after {reason[:200]}")
            self.must_exit = not trial.fail(error, more=False)
        else:
            self.must_exit = not trial.fail(error, more=True)


def corrupts_process(error: BaseException) -> bool:
    """Whether this error may leave memory held, or the device's context unusable."""
    names = (type(each).__name__ for each in device_errors.with_causes(error))
    return device_errors.is_gpu_fault(error) or any("MemoryError" in name for name in names)


class RunningTrial(Trial):
    """One call of the function. It spans several jobs when the trial is promoted in place."""

    def __init__(self, context: Context, job: Job) -> None:
        spec = context.spec
        self.params = job["params"]
        self.number = job["trial"]
        self.seed = job["seed"]
        self.data_seed = job["data_seed"]
        self._max_steps = spec.max_steps
        self.rank, self.world_size = context.rank_group.rank, context.rank_group.size
        self.gpus = resources_of_rank(job["resources"], self.rank)["gpus"]
        self.device = "cuda" if self.gpus else "cpu"
        self.next_job: Job | None = None
        self.profiles, self.worker_failures = context.profiles, job.get("losses", 0)
        self.experiment, self.segments = context.checkpoints.experiment, Segments()
        self.spec, self.outside_steps = spec, context.outside_steps
        self._files = context.files()
        self.hooks = Hooks(
            self._files,
            validations=Validations(spec.goals),
            rank_group=context.rank_group,
            is_resumed=job["checkpoint"] is not None,
            is_population=context.spec.is_population,
            planned_steps=spec.planned_steps,
        )
        self._context = context
        self._rank_group = context.rank_group
        self._job = job
        self._state = TrackedState(
            self._files.aliases, job.get("inherited", False), job.get("is_revised", False)
        )
        self._metrics = OpenStepMetrics(spec, self.hooks)
        self._opponent_sampler = OpponentSampler(
            context.checkpoints, job, self.rank, self.hooks.messages.warn
        )
        self._loader_workers = PersistentWorkers()
        self._trainer: ParallelTrainer | None = None
        self.cleanup = contextlib.ExitStack()
        self._saved: SavedState | None = None
        self._pooled: PooledFolder | None = None
        self._best = job["best_value"]
        self._saved_step, self._has_withdrawn = job["start_step"], False
        self.outcome: Outcome | None = None
        """How its latest job ended."""
        self.is_judged = True
        """Whether the open step may end the job at a rung."""
        self.is_given, self.channel = job.get("is_given", False), context.channel
        self._base_models = 0  # how many it has asked for
        self._step = 0  # the step that is open; 0 before the loop
        self._data_seconds: float | None = None  # in this job
        self._is_looping = self._has_looped = self._has_left_loop = self._is_over = False
        self._ignores_params = not job["start_step"]  # A resumed trial may have read them before.
        self._timed_from = (job["start_step"], time.monotonic())
        self._saved_at = time.monotonic()

    # What the function calls

    @property
    def params(self) -> Params:
        self._ignores_params = False
        return self._params

    @params.setter
    def params(self, params: Params) -> None:
        self._params = params

    @property
    def max_steps(self) -> int:
        self.hooks.has_read_max_steps = True
        return self._max_steps

    @max_steps.setter
    def max_steps(self, steps: int) -> None:
        self._max_steps = steps

    def track(self, /, *unnamed: object, **objects: object) -> None:
        if unnamed:
            raise TypeError("name what you track, as in trial.track(model=model, optimizer=adam)")
        if self._trainer:
            objects = self._beside_the_trainer(objects)
        # Once a step has run, the checkpoint is older than the object.
        is_fresh = self._step <= self._job["start_step"] + 1 and not self._has_looped
        self._state.add(objects, self._saved if is_fresh else None, not self._is_looping)
        if not self.spec.trial.recipe:
            models = self._state.models
            self.hooks.validations.models = (
                [models["model"]] if "model" in models else list(models.values())
            )

    def parallelize(
        self,
        model: Any,
        *,
        optimizer: Callable[[Any], Any],
        loss: Callable[[Any, Any], Any],
        weights: str | os.PathLike[str] | None = None,
        **settings: Unpack[TrainerSettings],
    ) -> Trainer:
        import torch

        from rungway.trainers.parallel.settings import task_of

        task = task_of(torch.device(self.device), optimizer, loss, **settings)
        return self.trainer_for(model, task, weights)

    def steps(self) -> Iterator[int]:
        if self._is_over:
            raise Unwind
        if self._is_looping or self._has_looped:
            raise RuntimeError("trial.steps() can be looped over only once")
        self._begin_loop()
        try:
            while self._step < self._last_step:
                self._step += 1
                yield self._step
                if self._is_over:
                    raise Unwind
                # The last step stays open, for the reports that come after the loop.
                if self._step < self._last_step:
                    self._close_step()
        finally:
            self._has_left_loop = True
        self._is_looping, self._has_looped = False, True
        if self._state.handles:
            self.hooks.end_training()

    def report(self, /, *unnamed: object, **metrics: object) -> None:
        if self._is_over:
            raise Unwind
        if self.rank:
            return
        metrics = _by_name("report", self.spec.metric, unnamed, metrics)
        if self._step == 0:
            self._metrics.add_before_the_loop(metrics, is_repeat=self._saved is not None)
        elif self._has_left_loop:
            self._metrics.add_after_the_loop(metrics)
        else:
            self._metrics.add(metrics, self._step)
        # Other ranks may need this one until the step's end.
        if self._metrics.has_diverged and self.world_size == 1:
            self._leave("diverged", self._take_report())

    def note(self, /, *unnamed: object, **notes: object) -> None:
        if not self.rank:
            self.hooks.messages.note(_by_name("note", "name", unnamed, notes))

    @property
    def checkpoint_dir(self) -> Path:
        return self._files.checkpoint_dir

    def data(self, load: Callable[[Params], _Data], /) -> _Data:
        began = time.perf_counter()
        data: _Data = self._context.data.fetch(load, identity_of(load), self.params, self.data_seed)
        self.wait_for_data(time.perf_counter() - began)
        return data

    def base_model(self, load: Callable[..., _Model], /, *args: Any, **kwargs: Any) -> _Model:
        import torch

        from rungway.trainers.data.models import KeptModel

        if isinstance(load, torch.nn.Module) or not callable(load):
            raise TypeError(hints.BASE_MODEL_LOADER)
        cache, bound = self._context.data, functools.partial(load, *args, **kwargs)
        # Two models of one trial must not share weights, even if they are loaded alike.
        slot, self._base_models = self._base_models, self._base_models + 1
        identity, kept = identity_of(bound, "trial.base_model"), cache.base_models
        if slot not in kept or kept[slot].identity != identity:
            is_whole = self.world_size == 1 and self.spec.parallel is None
            device = torch.device(self.device if is_whole else "cpu")
            kept[slot] = KeptModel(cache, identity, bound, self.data_seed, device)
        model: _Model = kept[slot].lend()
        return model

    @property
    def opponents(self) -> Sequence[Opponent]:
        return self._opponent_sampler.opponents

    def opponent(self) -> Opponent | None:
        return self._opponent_sampler.draw(self._step)

    def report_match(
        self, opponent: Opponent, /, *, wins: int = 0, draws: int = 0, losses: int = 0
    ) -> None:
        self._opponent_sampler.count(opponent, wins, draws, losses)

    # What the adapters for other tools' code call

    def withdraw_step(self) -> None:
        """Take back the open step, in which nothing has happened."""
        self._step, self._has_withdrawn = self._step - 1, True

    def stop(self, reason: str) -> NoReturn:
        """End the trial as one that was stopped early."""
        ending = self._ending("stopped") | {"reason": reason}
        last = self._take_report() if self._metrics.values else None
        self._unwind(self._context.channel.end(last, ending))

    # The trainer

    def trainer_for(
        self, model: "nn.Module", task: "Task", weights: str | os.PathLike[str] | None = None
    ) -> "ParallelTrainer":
        """Make the trial's trainer, and track it as `model` and `optimizer`."""
        from rungway.trainers.parallel.trainer import ParallelTrainer

        if self._trainer or self._step or self._is_looping:
            raise RuntimeError("call trial.parallelize only once, before trial.steps()")
        unwrapped = getattr(model, "_orig_mod", model)
        for name, thing in self._state.objects.items():
            if name in ("model", "optimizer") or thing is model or thing is unwrapped:
                raise ValueError(hints.TRACKED_BY_TRAINER.format(name=name))
        trainer = ParallelTrainer(
            model,
            task,
            self.layouts(),
            lambda: (self.seed, self._step),
            self._around_split,
            weights,
        )
        self.cleanup.callback(trainer.close)
        view = trainer.model_view
        view.prepare(is_resumed=self._saved is not None)
        self.track(model=view if self.world_size > 1 or view.saves_shards else model)
        self._state.deferred["optimizer"] = trainer.optimizer_view
        self._trainer = trainer
        return trainer

    def layouts(self) -> "LayoutChooser":
        """Return what chooses the layout of this trial's trainer."""
        from rungway.trainers.kinds.layouts import TrialLayouts
        from rungway.trainers.parallel.trainer import FixedLayout

        if self.spec.trial.recipe and self.world_size == 1 and self.spec.parallel is None:
            return FixedLayout(None)
        return TrialLayouts(self, self.world_size, self.spec.parallel)

    def _beside_the_trainer(self, objects: Mapping[str, object]) -> dict[str, object]:
        """Leave out what the trainer has tracked already."""
        trainer, others = self._trainer, {}
        assert trainer
        own = {"model": trainer.model, "optimizer": trainer.optimizer}
        for name, thing in objects.items():
            if thing is trainer or any(
                getattr(thing, "_orig_mod", thing) is getattr(each, "_orig_mod", each)
                for each in own.values()
            ):
                continue
            if name in own:
                raise ValueError(hints.TRACKED_BY_TRAINER.format(name=name))
            others[name] = thing
        return others

    @contextlib.contextmanager
    def _around_split(self) -> Iterator[None]:
        """Keep what the split does to the layers' attributes out of the checkpoints."""
        trained = self.hooks.attributes.changes() if self._is_looping else None
        yield
        if self._is_looping:
            self.hooks.attributes.begin(trained)

    def _settle_trainer(self) -> None:
        """End the set-up: restore the trainer's optimizer, or find that there is no trainer."""
        if self.spec.trial.function and self.spec.parallel is not None and not self._trainer:
            raise LoadError(hints.NO_TRAINER)
        self._state.add_deferred(self._saved)

    # What the runner calls

    @property
    def stop_step(self) -> int:
        return self._job["stop_step"]

    @property
    def _last_step(self) -> int:
        return self.hooks.last_step or self._max_steps

    @property
    def is_setting_up(self) -> bool:
        """Whether it runs on one rank and has not finished a step of this job yet."""
        return self._step <= self._timed_from[0] + 1 and self.world_size == 1

    def wait_for_data(self, seconds: float) -> None:
        self._data_seconds = (self._data_seconds or 0) + seconds

    def begin(self, cleanup: contextlib.ExitStack) -> None:
        cleanup.enter_context(on_the_ranks_of(self))
        cleanup.enter_context(self.cleanup)
        cleanup.callback(self._opponent_sampler.close)
        if name := self._job["checkpoint"]:
            self._saved = self._open(name, cleanup)
            if not self._saved.is_resumable:  # It stands in for a later one that was damaged.
                raise DamagedCheckpoint("training cannot go on from it")
            if stored := self._saved.files:
                self._files.restore(stored)
            if self._saved.validations:
                validations = self.hooks.validations
                validations.history, validations.latest = self._saved.validations
        if self.world_size > 1:  # Other ranks' files belong in the checkpoint, asked for or not.
            self._pooled = PooledFolder(self.checkpoint_dir)
        randomness.seed_everything(self.seed)

    def refuse_as_result(self, returned: object) -> None:
        has_nothing = not (self._step or self._saved or self._metrics.values or self.rank)
        if has_nothing and isinstance(returned, SupportsFloat):
            call = f"trial.report({{{self._context.spec.metric!r}: value}})"
            raise TypeError(f"what the function returns is not read; call {call}")

    def complete(self) -> None:
        if not self._is_over:
            self._settle_trainer()
            if self._rank_group.decide("the function's end", self._metrics.has_diverged):
                self._leave("diverged", self._take_report())
            if not self.rank:
                self._metrics.settle(self._step)
            last = self._take_report()
            is_saved = self._has_withdrawn and 0 < self._step == self._saved_step
            self._leave("completed", last if is_saved else self._with_checkpoint(last))

    def fail(self, error: BaseException, more: bool) -> bool:
        """End the job as failed. Returns whether this process can take another job."""
        folder = str(self._files.working_folder)
        reason = failures.with_advice(failures.reason_for(error), folder, self.hooks.is_resumed)
        ending = Ending(outcome="failed", error=describe(error), reason=reason)
        if self._is_looping or self._has_looped:
            ending["has_begun"] = True
        if (facts := device_errors.out_of_memory_facts(error, self.gpus)) is not None:
            ending["out_of_memory"] = facts
        return self._abandon_job(ending, more)

    def give_back(self, again: TryAgain) -> None:
        error = describe(again.__cause__ or again)
        ending = Ending(outcome="interrupted", error=error, warning=str(again))
        if isinstance(again, StartOver):
            ending["starts_over"] = True
        self._metrics.next_step()  # The step is not over, and will be trained again.
        self._abandon_job(ending, more=False)

    def start_earlier(self, damage: DamagedCheckpoint) -> bool:
        """Give the job back, to go on without its checkpoint. Returns what `fail` does."""
        self._metrics.next_step()
        text = f"its checkpoint is damaged: {damage}\n"
        return self._abandon_job(
            Ending(outcome="interrupted", error=text, damage=str(damage)), True
        )

    def _abandon_job(self, ending: Ending, more: bool) -> bool:
        if self._is_over:
            return more
        more &= self._rank_group.fail(self.number, ending, is_early=self._step == 0)
        if not self.rank:
            _print_error(ending["error"])
        last = self._take_report() if self._metrics.values else None
        if last and self._has_looped and self.world_size == 1:
            # Only the code after the loop failed, so the weights are whole.
            with contextlib.suppress(Exception):
                last = self._with_checkpoint(last)
        self._is_over = True
        self.hooks.messages.attach_to(ending)
        self.next_job = self._context.channel.end(last, ending, more=more)
        return more

    # Between steps

    def _begin_loop(self) -> None:
        """Restore what training had changed, now that the set-up has run as in the first job."""
        self._settle_trainer()
        self._is_looping, self._step = True, self._job["start_step"]
        self._metrics.begin_loop()
        self._loader_workers.restart()
        if not self._job.get("inherited"):  # A clone's set-up may write its own parameters.
            self._files.undo_truncation()
        attributes = self.hooks.attributes
        models = self._state.models | ({"model": self._trainer.model} if self._trainer else {})
        models = {name: getattr(model, "_orig_mod", model) for name, model in models.items()}
        if not self.spec.trial.recipe and models:
            attributes.name("trial", self)
            for name, thing in self._state.objects.items():
                attributes.name(f"tracked {name}", thing)
            for name, model in models.items():
                attributes.watch_model(name, model)
        attributes.begin(self._saved.attributes if self._saved else None)
        if self._saved:
            randomness.restore(self._saved.random)
        self._timed_from = (self._step, time.monotonic())

    def _close_step(self) -> None:
        context, channel = self._context, self._context.channel
        self._loader_workers.restart()
        randomness.reset_cudnn_dropout()
        if self._trainer and self.world_size > 1 and not self.spec.trial.recipe:
            # One rank may have drawn on its own, as to pick an example for a log.
            randomness.restore(self._rank_group.broadcast(randomness.capture(with_devices=False)))
        report, order = self._take_report(), channel.order
        at_stop = self._step >= self._job["stop_step"] and self.is_judged and self._can_be_judged()
        if order == "yield":
            order = "pause" if self._is_resumable else None
        is_due = time.monotonic() - self._saved_at >= context.checkpoint_seconds
        saves = self._improves(report) or at_stop or order == "pause"
        saves |= is_due and self.hooks.is_resumable and not context.checkpoints.is_writing
        if self.world_size > 1:
            verdict = (order, saves, at_stop, self._metrics.has_diverged)
            point = f"the end of step {self._step}"
            order, saves, at_stop, has_diverged = self._rank_group.decide(point, verdict)
            if has_diverged:
                self._leave("diverged", report)
        if saves:
            report = self._with_checkpoint(report)
        self._metrics.next_step()
        if at_stop:
            self._pass_rungs(report)
        elif order:
            self._leave("interrupted", report)
        else:
            channel.report(report)

    def _can_be_judged(self) -> bool:
        """Whether this step can be judged at a rung.

        A trial normally trains on until its next value, but a population compares at fixed steps.
        """
        if self._metrics.can_be_judged or self.rank:
            return True
        if self._context.spec.is_population:
            self.hooks.messages.warn(hints.STALE_AT_INTERVAL.format(name=self.spec.metric))
        return self._context.spec.is_population

    def _pass_rungs(self, report: Report | None) -> None:
        """Ask for the verdict at each rung that this step is at or past."""
        while self._step >= self._job["stop_step"]:
            following = self._rank_group.broadcast(
                self._context.channel.end(report, self._ending("reached"))
            )
            if following is None or following["trial"] != self.number:
                self._unwind(following)
            self._job, self._saved, report = following, None, None
            self._opponent_sampler.change_to(following)
        self._timed_from = (self._step, time.monotonic())

    def _improves(self, report: Report) -> bool:
        spec = self._context.spec
        if not spec.keep_best or spec.metric not in report["metrics"]:
            return False
        if spec.goals.violation(report["metrics"]):
            return False
        value = float(report["metrics"][spec.metric])
        if self._best is not None and (
            value >= self._best if spec.mode == "min" else value <= self._best
        ):
            return False
        self._best = value
        return True

    def _take_report(self) -> Report:
        step = self._step or max(self._job["start_step"], 1)
        report = Report(step=step, metrics=self._metrics.values)
        if matches := self._opponent_sampler.take_matches():
            report["matches"] = matches
        self.hooks.messages.attach_to(report)
        return report

    def _with_checkpoint(self, report: Report) -> Report:
        hooks = self.hooks
        hooks.before_saving()
        states = self._state.states()
        attributes = hooks.last_attributes if self._has_left_loop else hooks.attributes.changes()
        if not self._has_left_loop and (unsaved := hooks.attributes.unsaved):
            hooks.messages.warn(hints.UNSAVED.format(names=", ".join(sorted(unsaved)[:5])))
        validations = hooks.validations
        extras = {
            "built": self._state.built,
            "ranks": own_states(self._rank_group, self._state.handles, states, attributes),
            "attributes": attributes,
            "validations": validations.history and (validations.history, validations.latest),
            "folders": self._files.aliases,
            "random": hooks.last_random,
            "is_final": not self._is_resumable,
        }
        if self._pooled:
            self._pooled.pool(self._rank_group)
        shards = ShardWriter(self._rank_group, states)
        if not self.rank and (states or self._files.has_own_files or self._files.has_outputs):
            report["checkpoint"] = self._save(report["step"], shards.states, extras)
            if not self._is_resumable:
                report["checkpoint"]["is_resumable"] = False
        shards.finish(self._context.checkpoints, report.get("checkpoint"))
        self._saved_at, self._saved_step = time.monotonic(), self._step
        return report

    def _open(self, name: str, cleanup: contextlib.ExitStack) -> SavedState:
        checkpoints = self._context.checkpoints
        folder = open_together(checkpoints, self._job, self._rank_group, cleanup)
        self.segments.opened(checkpoint_key(self.experiment, name), folder)
        return SavedState(folder, self.rank, checkpoints)

    def _save(self, step: int, states: dict[str, Any], extras: dict[str, Any]) -> Checkpoint:
        # Frozen weights are never deleted to meet that limit, so only trial 0 may add any.
        adds_frozen = self.spec.limits.checkpoint_bytes is None or self.number == 0
        return self._context.checkpoints.save_state(
            self._job,
            step,
            states,
            extras,
            self._files,
            self._state.frozen,
            adds_frozen,
            self.segments,
        )

    @property
    def _is_resumable(self) -> bool:
        """Whether training can continue from a checkpoint.

        `outputs` alone are not enough, since the trial would continue with untrained weights.
        """
        has_state = bool(self._state.handles) or self._files.has_own_files
        return has_state and self.hooks.is_resumable

    def _ending(self, outcome: Outcome) -> Ending:
        self.outcome = outcome
        first_step, since = self._timed_from
        steps = max(self._step - first_step, 1)
        ending = Ending(outcome=outcome, step_seconds=(time.monotonic() - since) / steps)
        if self._data_seconds is not None:
            ending["data_seconds"], self._data_seconds = self._data_seconds, 0
        if self._step == 0 and self._metrics.reports_before_the_loop > 1 and self.max_steps > 1:
            ending["warning"] = hints.OWN_LOOP
        elif self._state.lacks_a_model and not self._files.has_own_files:
            ending["warning"] = hints.NO_MODEL
        if self._ignores_params and outcome != "interrupted" and self._is_a_search():
            self.hooks.messages.warn(hints.NO_PARAMS)
        if not self.rank and (lost := self._files.lost_files_warning()):
            self.hooks.messages.warn(lost)
        self.hooks.messages.attach_to(ending)
        return ending

    def _is_a_search(self) -> bool:
        """Whether the search varies parameters that only the function can use.

        The first two configurations do not count.
        """
        space, applied = self.spec.space, {*self.spec.apply, *self.spec.preparation_parameters}
        varies = any(
            isinstance(entry, dict) for name, entry in space.items() if name not in applied
        )
        return varies and self.number >= 2 * self.spec.repeats and not self.rank

    def _leave(self, outcome: Outcome, last: Report) -> NoReturn:
        ending = self._ending(outcome)
        if outcome == "diverged":
            del ending["step_seconds"]
        self._unwind(self._context.channel.end(last, ending))

    def _unwind(self, next_job: Job | None) -> NoReturn:
        self._is_over, self.next_job = True, next_job
        raise Unwind


def _by_name(
    call: str, example: str, unnamed: tuple[object, ...], named: dict[str, object]
) -> dict[str, object]:
    for values in unnamed:
        if not isinstance(values, Mapping | None):
            raise TypeError(f"name what you {call}, as in trial.{call}({{{example!r}: 0.3}})")
        named = {str(name): value for name, value in (values or {}).items()} | named
    return named


def _print_error(text: str) -> None:
    """Write to file descriptor 2, since the trial may have closed or replaced `sys.stderr`."""
    with contextlib.suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        stderr.write(text)
