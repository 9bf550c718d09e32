"""Lets Hugging Face's Trainer report, pause, resume and be cloned. Needs `rungway[huggingface]`."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.utils import WEIGHTS_NAME

from rungway.trial import Trial

__all__ = ["RungwayCallback"]

# These differ between a resumed run and a straight one.
_TIMINGS = re.compile(r"_runtime$|_per_second$|_preparation_time$|^total_flos$|^train_loss$")


class RungwayCallback(TrainerCallback):
    """It cuts the Trainer's run into the spec's `max_steps` parts, and evaluates after each.

    A callback cannot make the Trainer skip ahead, so start it with
    `trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))`.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._progress: _Progress | None = None
        self._handover: tempfile.TemporaryDirectory[str] | None = None
        self._steps: Iterator[int] | None = None
        self._step = 0

    def checkpoint_for(self, trainer: Trainer) -> str | None:
        """Where the Trainer is to go on from, or None for a new trial."""
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        self._progress = _Progress(trainer)
        self._trial.track(model=trainer.model, trainer=self._progress)
        if self._progress.restored is None:
            return None
        # The optimizer is left out, as the Trainer would give a clone its parent's settings.
        self._handover = tempfile.TemporaryDirectory()
        folder = self._handover.name
        self._progress.restored.save_to_json(os.path.join(folder, TRAINER_STATE_NAME))
        assert trainer.model is not None
        torch.save(trainer.model.state_dict(), os.path.join(folder, WEIGHTS_NAME))
        return folder

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        progress = self._progress
        restored = progress and progress.restored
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
        if restored and restored.max_steps != state.max_steps:
            raise ValueError(
                f"the Trainer now plans {state.max_steps} updates, and planned "
                f"{restored.max_steps} when it was saved; do not mutate the batch size or epochs"
            )
        if self._handover:
            self._handover.cleanup()
        scaler = getattr(progress.trainer.accelerator, "scaler", None)
        self._trial.track(
            model=progress.trainer.model,
            optimizer=parts["optimizer"],
            schedule=parts["lr_scheduler"],
            **({"scaler": scaler} if scaler else {}),
        )

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        # Here the evaluation is over, and a resumed run has skipped ahead in its data.
        if self._steps is None or self._is_due(state):
            self._steps = self._steps or self._trial.steps()
            self._step = next(self._steps)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._is_due(state):
            assert self._progress
            control.should_log = True
            control.should_evaluate = self._progress.trainer.eval_dataset is not None

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._is_due(state):
            control.should_evaluate = False  # That has just been done.

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._trial.report(
            **{
                name: value
                for name, value in parts["logs"].items()
                if isinstance(value, int | float) and not _TIMINGS.search(name)
            }
        )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._steps and self._step == self._trial.max_steps:
            next(self._steps, None)

    def _is_due(self, state: TrainerState) -> bool:
        return state.global_step >= self._step * state.max_steps // self._trial.max_steps


class _Progress:
    """The Trainer's counters and log, and the state of callbacks such as early stopping."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.restored: TrainerState | None = None
        callbacks = trainer.callback_handler.callbacks
        self._stateful = [each for each in callbacks if isinstance(each, ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        attributes = [callback.state()["attributes"] for callback in self._stateful]
        return {"state": dataclasses.asdict(self.trainer.state), "callbacks": attributes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = TrainerState(**state["state"])
        for callback, attributes in zip(self._stateful, state["callbacks"], strict=True):
            vars(callback).update(attributes)
