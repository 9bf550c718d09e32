"""Lets Hugging Face's Trainer report, pause, resume and be cloned. Needs `rungway[huggingface]`."""

import math
import re
from collections.abc import Callable, Generator
from fractions import Fraction
from typing import Any, cast

from transformers import (
    DefaultFlowCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from rungway.trainers.common import randomness
from rungway.trainers.frameworks.hooks import hooks_of
from rungway.trainers.frameworks.trainer_state import TrainerProgress
from rungway.trial import Trial

__all__ = ["RungwayCallback"]

# These differ between a resumed run and a straight one.
_TIMINGS = re.compile(
    r"_runtime$|_per_second$|_preparation_time$|^total_flos$|^train_loss$|_mem_[cg]pu"
)
_COUNTERS = ("epoch", "num_input_tokens_seen")


class RungwayCallback(TrainerCallback):
    """It cuts the Trainer's run into the spec's `max_steps` parts, and evaluates after each.

    A callback cannot make the Trainer skip ahead, so start it with
    `trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))`.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial, self._hooks = trial, hooks_of(trial)
        self._trainer: Any = None
        self._progress: TrainerProgress | None = None
        self._steps: Generator[int, None, None] | None = None
        self._step = 0
        self._evaluation: dict[str, float] | None = None  # the Trainer's own, while it runs
        self._evaluated: tuple[bytes | None, int] | None = None  # the weights, and the updates
        self._is_over = False

    def checkpoint_for(self, trainer: Trainer) -> str | None:
        """Return the checkpoint for the Trainer to resume from, or None for a new trial."""
        if self._trainer is not None:
            raise RuntimeError("a trial has one `train`; leave the callback out of any other")
        if (growth := self._hooks.growth(self._trial)) > 1:
            trainer.args.num_train_epochs = float(Fraction(trainer.args.num_train_epochs) * growth)
            if trainer.args.max_steps > 0:
                trainer.args.max_steps = math.ceil(trainer.args.max_steps * growth)
        # This goes right after the flow callback, so a step ends before others begin the next.
        callbacks: list[Any] = trainer.callback_handler.callbacks
        callbacks[:] = [each for each in callbacks if each is not self]
        flows = [at for at, each in enumerate(callbacks) if isinstance(each, DefaultFlowCallback)]
        callbacks.insert(max(flows, default=-1) + 1, self)
        self._trainer, evaluate = trainer, trainer._evaluate
        self._trainer._evaluate = lambda *given, **named: self._evaluate(evaluate, *given, **named)
        self._hooks.records_validations = True
        self._progress = TrainerProgress(self._trial, self._hooks, trainer)
        return self._progress.hand_over()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        progress = self._progress
        restored = progress and progress.restored
        if self._is_over:
            raise RuntimeError("a trial has one `train`; leave the callback out of any other")
        if self._step > 1:
            raise RuntimeError(
                "auto_find_batch_size began the training again after its first step; set a batch "
                "size that fits"
            )
        if progress is None or state.global_step != (restored.global_step if restored else 0):
            raise RuntimeError(
                "start it with trainer.train(resume_from_checkpoint="
                "callback.checkpoint_for(trainer)), or it could not go on after a pause"
            )
        if state.max_steps < self._trial.max_steps:
            raise ValueError(
                f"the Trainer makes {state.max_steps} updates, too few for the spec's max_steps "
                f"({self._trial.max_steps}); lower that, or train for longer"
            )
        is_extended = 0 < self._hooks.planned_steps < self._trial.max_steps
        has_grown = is_extended and restored and restored.max_steps < state.max_steps
        if restored and restored.max_steps != state.max_steps and not has_grown:
            raise ValueError(
                f"the Trainer now plans {state.max_steps} updates, and planned "
                f"{restored.max_steps} when it was saved; do not mutate the batch size or epochs"
            )
        progress.begin_training()
        if self._steps:  # auto_find_batch_size has made a new schedule.
            progress.track(self)

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        assert self._progress
        self._progress.begin_epoch()

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        # Here the evaluation is over, and a resumed run has skipped ahead in its data.
        if self._steps is None:
            assert self._progress
            after_loading = self._progress.had_ended and randomness.capture()
            self._progress.track(self)
            self._steps = cast(Generator[int, None, None], self._trial.steps())
            self._step = next(self._steps)
            if after_loading:
                randomness.restore(after_loading)
        elif self._is_due(state):
            self._step = next(self._steps)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if not self._is_due(state):
            return
        control.should_log = True
        control.should_evaluate = self._trainer.eval_dataset is not None
        # This evaluation may be the best, and the Trainer would then look for its checkpoint.
        is_at_epochs_end = args.save_strategy == "epoch" and float(state.epoch or 0).is_integer()
        if args.load_best_model_at_end and args.save_strategy != "best" and not is_at_epochs_end:
            control.should_save = True
        control.should_training_stop |= self._step == self._hooks.last_step

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._is_due(state) and self._evaluated and self._evaluated[1] == state.global_step:
            control.should_evaluate = False  # That has just been done.

    def _evaluate(self, evaluate: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Run one of the Trainer's own evaluations. Only these count as validations."""
        validations, self._evaluation = self._hooks.validations, {}
        try:
            return evaluate(*given, **named)
        finally:
            metrics, self._evaluation = self._evaluation, None
            if self._steps and metrics:
                self._evaluated = validations.weights(), self._trainer.state.global_step
                scores = {name: value for name, value in metrics.items() if name not in _COUNTERS}
                self._hooks.record_validation(self._evaluated[0], scores)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        logs = {
            name: value
            for name, value in parts["logs"].items()
            if isinstance(value, int | float) and not _TIMINGS.search(name)
        }
        validated = self._progress.reported if self._progress else set()
        if self._steps is None:
            logs = {name: value for name, value in logs.items() if not name.startswith("eval_")}
        elif self._evaluation is not None:
            # A callback may score other data under the same names, after the Trainer has.
            logs = {name: value for name, value in logs.items() if name not in self._evaluation}
            self._evaluation |= logs
            validated.update(name for name in logs if name.startswith("eval_"))
        else:
            is_own = self._trainer.eval_dataset is not None and not self._is_over
            is_test = any(n in validated or (is_own and n == "eval_loss") for n in logs)
            logs = {n: v for n, v in logs.items() if not (is_test and n.startswith("eval_"))}
        self._trial.report(**logs)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._steps is None:
            return
        assert self._progress
        self._progress.end_training()
        self._progress.share_best_model()
        trainer, validations = self._trainer, self._hooks.validations
        weights = validations.weights()
        is_evaluated = self._evaluated is not None and weights == self._evaluated[0]
        is_unknown = not is_evaluated and weights not in validations.history
        if self._hooks.rank_group.broadcast(is_unknown) and trainer.eval_dataset is not None:
            self._evaluate_once_more()
        self._is_over = True
        if self._step == (self._hooks.last_step or self._trial.max_steps):
            next(self._steps, None)
        self._steps.close()

    def _evaluate_once_more(self) -> None:
        """Evaluate the final weights, which have no value yet, without the other callbacks."""
        handler = self._trainer.callback_handler
        callbacks, handler.callbacks = handler.callbacks, [self]
        try:
            self._evaluate(self._trainer.evaluate)
        finally:
            handler.callbacks = callbacks

    def _is_due(self, state: TrainerState) -> bool:
        return state.global_step >= self._step * state.max_steps // self._trial.max_steps
