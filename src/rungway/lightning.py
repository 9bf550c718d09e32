"""Lets a Lightning Trainer report, pause, resume and be cloned. Needs `rungway[lightning]`."""

import functools
import importlib.util
import sys
from typing import TYPE_CHECKING, Any, Self, cast

from rungway.trainers.frameworks.launching import wrap_lightning
from rungway.trainers.frameworks.lightning_state import is_a
from rungway.trainers.frameworks.lightning_steps import FitSteps
from rungway.trial import Trial

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_IS_NEWER = "pytorch_lightning" not in sys.modules and importlib.util.find_spec("lightning")

if TYPE_CHECKING or _IS_NEWER:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["RungwayCallback"]


class RungwayCallback(Callback):
    """Connects a Lightning fit to a trial.

    A step is an epoch, or `check_val_every_n_epoch` of them, and the spec sets their number. If the
    Trainer counts in batches, with `val_check_interval` and either `max_steps` or
    `check_val_every_n_epoch=None`, a step lasts from one validation to the next.

    Under `resources.ranks`, the Trainer that is given this callback trains on all the ranks,
    whatever its `devices` and `num_nodes` say.
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # Lightning comes as two packages, and each one's Trainer takes only its own callbacks.
        loaded = (sys.modules[name].Callback for name in _PACKAGES if name in sys.modules)
        others = tuple(kind for kind in loaded if not issubclass(cls, kind))
        return cast(Self, object.__new__(_with_bases(cast(type, cls), others) if others else cls))

    def __init__(self, trial: Trial) -> None:
        wrap_lightning()
        self._trial = trial
        self._fit: FitSteps | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A Tuner's search starts a fit of its own, and leaves it before any training.
        if stage != "fit" or any(getattr(c, "_early_exit", False) for c in trainer.callbacks):
            return
        if self._fit and self._fit.has_begun:
            raise RuntimeError("a trial has one `fit`; leave the callback out of any other")
        if trainer.world_size != self._trial.world_size:
            raise ValueError(
                f"the Trainer has {trainer.world_size} processes, and the trial "
                f"{self._trial.world_size}. Set `resources.ranks` in the spec, and pass the "
                "callback in Trainer(callbacks=...) with a DDP strategy or none"
            )
        self._fit = FitSteps(self._trial, trainer, self)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._fit_of(trainer):
            fit.begin_validation()

    def on_validation_batch_start(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        if fit := self._fit_of(trainer):
            fit.see_weights()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._fit_of(trainer):
            fit.end_validation()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # A best model that a clone has inherited names the parent's folder, which is gone.
        states = checkpoint.get("callbacks", {})
        for callback in trainer.checkpoint_callbacks if trainer.state.fn != "fit" else ():
            folder = getattr(callback, "dirpath", None)
            if self._fit and states.get(callback.state_key, {}).get("dirpath", folder) != folder:
                del states[callback.state_key]

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # A pause is no crash. A checkpoint that was saved for one would be resumed from.
        if is_a(exception, "Unwind"):
            for callback in trainer.callbacks:
                if is_a(callback, "OnExceptionCheckpoint", "ModelCheckpoint"):
                    callback.on_exception = lambda *_: None

    def _fit_of(self, trainer: Any) -> FitSteps | None:
        """Return the running fit, or None in a sanity check or a `validate` outside the fit."""
        return self._fit if trainer.state.fn == "fit" and not trainer.sanity_checking else None


@functools.cache
def _with_bases(own: type, others: tuple[type, ...]) -> type:
    return type(own.__name__, (own, *others), {"__module__": own.__module__})
