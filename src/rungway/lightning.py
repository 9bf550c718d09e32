"""Lets a Lightning Trainer report, pause, resume and be cloned. Needs `rungway[lightning]`."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from rungway.trial import Trial

__all__ = ["RungwayCallback"]


class RungwayCallback(Callback):
    """A step is an epoch, or `check_val_every_n_epoch` of them, and the spec sets their number."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._steps: Iterator[int] | None = None
        self._epochs_per_step = 1

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if self._steps is not None:
            raise RuntimeError("a trial has one `fit`; leave the callback out of any other")
        if trainer.world_size != self._trial.world_size:
            raise ValueError(
                f"the Trainer has {trainer.world_size} processes, and the trial "
                f"{self._trial.world_size}; set devices=trial.world_size"
            )
        # Set before the optimizers are made, as their schedules may read it.
        self._epochs_per_step = trainer.check_val_every_n_epoch or 1
        trainer.fit_loop.max_epochs = self._trial.max_steps * self._epochs_per_step

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedules = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._trial.track(
            model=pl_module,
            lightning=_Progress(trainer),
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("schedule", schedules),
        )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A step ends only here: at an epoch's end, a plateau schedule has not had its turn yet.
        if self._steps is None:
            self._steps = self._trial.steps()
            next(self._steps)
        elif trainer.current_epoch % self._epochs_per_step == 0:
            self._end_step(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch == trainer.max_epochs:
            self._end_step(trainer)
        else:
            self._report(trainer)

    def _end_step(self, trainer: Trainer) -> None:
        assert self._steps is not None
        self._report(trainer)
        next(self._steps, None)

    def _report(self, trainer: Trainer) -> None:
        self._trial.report(**trainer.callback_metrics)


def _numbered(name: str, things: list[Any]) -> dict[str, object]:
    return {f"{name}_{index}" if index else name: thing for index, thing in enumerate(things)}


class _Progress:
    """The Trainer's counters, and the state of its callbacks, data module and precision."""

    def __init__(self, trainer: Trainer) -> None:
        self._loop = trainer.fit_loop
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        self._parts: dict[str, Any] = {callback.state_key: callback for callback in callbacks}
        self._parts["precision"] = trainer.precision_plugin
        if datamodule := trainer.datamodule:  # type: ignore[attr-defined]
            self._parts["datamodule"] = datamodule

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        return {"loop": self._loop.state_dict(), "parts": parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The loop's own loader marks it as restarting, and then the next epoch would skip its
        # plateau schedules and shuffle its data with other random numbers.
        for path, counters in state["loop"].items():
            if not path.endswith("state_dict"):
                attrgetter(path)(self._loop).load_state_dict(counters)
        self._loop.epoch_loop.on_load_checkpoint(state["loop"]["epoch_loop.state_dict"])
        for epochs in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
            epochs.ready = epochs.completed
        for name, part in self._parts.items():
            if saved := state["parts"].get(name):
                part.load_state_dict(saved)
