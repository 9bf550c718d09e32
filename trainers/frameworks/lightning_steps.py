"""Cutting a Lightning fit into a trial's steps.

A step ends just before the next batch or epoch begins, when every callback and schedule has had
its turn. No hook of a callback runs there, so a few methods of the fit's loops are wrapped.
"""

import functools
import math
from collections.abc import Callable, Generator
from typing import Any, cast

from rungway.trainers.checkpoints.data_loaders import BEFORE_ITERATING, EpochPosition
from rungway.trainers.frameworks.hooks import hooks_of
from rungway.trainers.frameworks.lightning_state import FitState, is_a
from rungway.trial import Trial

_CHANGE_THE_WEIGHTS = ("WeightAveraging", "StochasticWeightAveraging", "ModelPruning")


class FitSteps:
    """Drives a trial's steps from a fit.

    Create it in the fit's set-up, before the optimizers, whose schedules may read the fit's length.
    """

    def __init__(self, trial: Trial, trainer: Any, callback: object) -> None:
        self._trial, self._trainer, self._callback = trial, trainer, callback
        self._hooks, self._loop = hooks_of(trial), trainer.fit_loop
        self._hooks.records_validations = True
        self._state = FitState(trial, self._hooks, trainer)
        self._steps: Generator[int, None, None] | None = None
        self._step = 0
        self._is_tracked = self._is_replaying = self._has_validated = False
        self._reported: dict[str, Any] = {}  # Lightning makes a new tensor for each new value.
        self._before_validation: dict[str, Any] = {}
        self._validated: tuple[bytes | None, int] | None = None  # the weights, and the updates
        if trainer.max_steps > 0:
            updates = trainer.max_steps * self._hooks.growth(trial)
            self._loop.epoch_loop.max_steps = math.ceil(updates)
        self._own_limit: int = trainer.max_steps
        self._epochs_per_step: int = trainer.check_val_every_n_epoch or 1
        self._loop.max_epochs = trial.max_steps * self._epochs_per_step
        interval = trainer.val_check_interval
        has_no_epochs = trainer.check_val_every_n_epoch is None
        is_within_epochs = not (isinstance(interval, float) and interval == 1)
        is_within_epochs |= getattr(trainer, "_val_check_time_interval", None) is not None
        counts_updates = has_no_epochs or self._own_limit != -1
        self._follows_validations = (
            is_within_epochs and counts_updates and trainer.enable_validation
        )
        if self._follows_validations:
            self._state.position = EpochPosition()
            if has_no_epochs:
                self._wrap(self._loop, "setup_data", self._fit_the_length)
        self._wrap(self._loop, "on_advance_start", self._before_epoch)
        self._wrap(self._loop, "on_advance_end", self._after_batches)
        self._wrap(self._loop, "on_run_end", self._after_training)
        self._wrap(self._loop.epoch_loop, "on_run_start", self._before_iterating)
        self._wrap(self._loop.epoch_loop, "advance", self._before_batch)

    @property
    def has_begun(self) -> bool:
        return self._is_tracked

    def _wrap(self, loop: Any, name: str, wrapper: Callable[..., None]) -> None:
        original = functools.partial(getattr(type(loop), name), loop)

        def call(*arguments: Any) -> None:
            # A finder of the learning rate or the batch size runs the loop with other callbacks.
            is_own = self._callback in self._trainer.callbacks and not self._state.is_over
            wrapper(original, *arguments) if is_own else original(*arguments)

        setattr(loop, name, call)

    def _fit_the_length(self, setup_data: Callable[[], None]) -> None:
        """Make the run as long as the spec's validations take, now that the loader is known."""
        setup_data()
        trainer, loop = self._trainer, self._loop
        interval = getattr(trainer, "val_check_batch", None) or math.inf
        batches = interval * self._trial.max_steps
        if math.inf in (batches, loop.max_batches) or not loop.max_batches:
            loop.max_epochs, epochs, rest = -1, 0, batches
        else:
            loop.max_epochs = math.ceil(batches / loop.max_batches)
            epochs, rest = divmod(batches, loop.max_batches)
        varies = any(is_a(each, "GradientAccumulationScheduler") for each in trainer.callbacks)
        is_known = trainer.lightning_module.automatic_optimization and not varies
        if self._own_limit == -1 and batches < math.inf and is_known:
            together = trainer.accumulate_grad_batches
            updates = epochs and epochs * math.ceil(loop.max_batches / together)
            loop.epoch_loop.max_steps = int(updates + math.ceil(rest / together))

    # Between steps

    def _before_epoch(self, begin_epoch: Callable[[], None]) -> None:
        state = self._state
        if not self._is_tracked:
            self._is_tracked = True
            state.track(self._callback)
            self._is_replaying = bool(state.position and state.position.fetches)
            if self._is_replaying:
                self._rejoin_epoch()
                return
            self._begin_steps()
        else:
            is_whole = self._trainer.current_epoch % self._epochs_per_step == 0
            self._end_step_if(self._has_validated if self._follows_validations else is_whole)
        begin_epoch()

    def _rejoin_epoch(self) -> None:
        """Resume within an epoch.

        Its hooks ran before the pause, and only the samplers and the progress bars need them again.
        """
        trainer = self._trainer
        for loader in self._state.train_loaders:
            inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
            for sampler in (getattr(loader, "sampler", None), inner):
                getattr(sampler, "set_epoch", int)(trainer.current_epoch)
        if trainer.progress_bar_callback:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def _before_iterating(self, iterate: Callable[[Any], None], fetcher: Any) -> None:
        state, position = self._state, self._state.position
        state.stop_persistent_workers()
        if position and self._is_replaying:
            self._is_replaying = False
            position.rewind(state.train_loaders, BEFORE_ITERATING)
            iterate(fetcher)
            position.replay(state.train_loaders, lambda _: next(fetcher))
            state.restore_counters()
            self._begin_steps()
            return
        if position:
            position.mark(state.train_loaders, BEFORE_ITERATING)
        iterate(fetcher)

    def _before_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if position := self._state.position:
            self._end_step_if(self._has_validated)
            position.mark(self._state.train_loaders)
        batches = self._loop.total_batch_idx
        advance(fetcher)
        if position and self._loop.total_batch_idx == batches:
            position.fetches -= 1  # A loop that has loaded a checkpoint may skip its first turn.

    def _begin_steps(self) -> None:
        self._state.finish_restoring()
        self._steps = cast(Generator[int, None, None], self._trial.steps())
        self._step = next(self._steps)
        self._reported = dict(self._trainer.callback_metrics) if self._hooks.is_resumed else {}

    def _end_step_if(self, is_due: bool) -> None:
        if not (is_due and self._steps):
            return
        if self._step < (self._hooks.last_step or self._trial.max_steps):
            self._report()
            self._has_validated = False
            self._step = next(self._steps)
            return
        self._keep_last_state()
        if self._follows_validations or self._step < self._trial.max_steps:
            self._loop.min_epochs = self._loop.epoch_loop.min_steps = None
            self._trainer.should_stop = True
            raise StopIteration  # Both of Lightning's loops take this as their end.

    def _after_batches(self, end_epoch: Callable[[], None]) -> None:
        if self._state.position and not self._loop.epoch_loop._num_ready_batches_reached():
            self._keep_last_state()  # The epoch was cut short, and a longer run goes on within it.
        end_epoch()
        if self._state.position:
            self._state.position = EpochPosition()

    def _keep_last_state(self) -> None:
        if self._step == self._trial.max_steps:
            self._state.end_training()

    def _report(self) -> None:
        fresh = _since(self._reported, self._trainer.callback_metrics)
        self._reported |= fresh
        self._trial.report(**fresh)

    # Validations

    def begin_validation(self) -> None:
        self._state.stop_persistent_workers()
        self._before_validation, self._validated = dict(self._trainer.callback_metrics), None

    def see_weights(self) -> None:
        """Note the weights at a validation's first batch, when an average may be swapped in."""
        if self._validated is None:
            self._validated = self._hooks.validations.weights(), self._trainer.global_step

    def end_validation(self) -> None:
        self._has_validated = True
        fresh = _since(self._before_validation, self._trainer.callback_metrics)
        self._hooks.record_validation(self._validated and self._validated[0], fresh)
        if self._trial.world_size > 1:
            self._warn_of_partial_values({name: float(value) for name, value in fresh.items()})

    def _warn_of_partial_values(self, own: dict[str, float]) -> None:
        """Warn of values that differ between the ranks, since only rank 0's are reported."""
        others = self._hooks.rank_group.gather(own)[1:]
        differing = {n for each in others for n in own if abs(each.get(n, own[n]) - own[n]) > 0}
        if names := ", ".join(sorted(differing)):
            self._hooks.messages.warn(
                f"only rank 0's part of the validation data counts for {names}. Log with "
                "sync_dist=True"
            )

    def _after_training(self, end_training: Callable[[], None]) -> None:
        self._keep_last_state()
        end_training()
        if self._steps is None:
            return
        trainer, hooks = self._trainer, self._hooks
        weights, (validated, updates) = hooks.validations.weights(), self._validated or (None, -1)
        is_unknown = weights != validated and weights not in hooks.validations.history
        if hooks.rank_group.broadcast(is_unknown) and trainer.enable_validation:
            is_expected = any(is_a(each, *_CHANGE_THE_WEIGHTS) for each in trainer.callbacks)
            if updates == trainer.global_step and not is_expected:
                hooks.messages.warn(
                    "the module ends with other weights than it was validated with, so it was "
                    "validated again. To rank an average, copy it into the module in on_train_end"
                )
            self._validate_once_more()
        self._report()
        self._warn_of_the_length()
        self._state.is_over = True
        if self._step == (hooks.last_step or self._trial.max_steps):
            next(self._steps, None)
        self._steps.close()

    def _validate_once_more(self) -> None:
        """Validate the final weights, which have no value yet, without the other callbacks."""
        trainer = self._trainer
        callbacks, trainer.callbacks = trainer.callbacks, [self._callback]
        try:
            trainer.validating = True
            self._loop.epoch_loop.val_loop.run()
        finally:
            trainer.callbacks, trainer.training = callbacks, True

    def _warn_of_the_length(self) -> None:
        updates, limit, steps = self._trainer.global_step, self._own_limit, self._trial.max_steps
        if updates >= limit > -1 and self._step < steps:
            self._hooks.messages.warn(
                f"the Trainer's max_steps ({limit}) ends trials at step {self._step} of the spec's "
                f"{steps}. A step lasts from one validation to the next; make the two agree"
            )
        elif updates < limit and self._step == steps:
            self._hooks.messages.warn(
                f"the spec's max_steps ({steps}) ends trials before the Trainer's {limit} updates. "
                "A step lasts from one validation to the next; make the two agree"
            )


def _since(before: dict[str, Any], metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if before.get(name) is not value}
