"""Supervised training, an epoch a step, written as an ordinary function trial."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch._dynamo  # The first optimizer would import it, and slow the first trial by seconds.
from torch import nn

from rungway.trainers.common import randomness
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.common.spec import WorkerSpec, from_json
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.side_effects import UserGlobals
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.kinds.layouts import TrialLayouts
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.parallel.batches import Batch
from rungway.trainers.parallel.hybrid import HybridTrainer
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.task import LOSSES, Epoch, Loss, Task, Totals
from rungway.trainers.parallel.trainer import ParallelTrainer
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.supervised import inference
from rungway.trainers.recipes.supervised.batches import Batches
from rungway.trainers.recipes.supervised.data import data_for
from rungway.trainers.recipes.supervised.keywords import KeywordLoss, separator_for
from rungway.trainers.recipes.supervised.metrics import own_metrics
from rungway.trainers.recipes.supervised.optimization import (
    build_optimizer,
    optimizer_name,
    rate_factor,
)
from rungway.trainers.recipes.supervised.options import SupervisedOptions
from rungway.trainers.recipes.supervised.outputs import fitted_to
from rungway.trainers.recipes.supervised.sources import is_pair
from rungway.trial import Trial
from rungway.wire import LayoutRanking

_HOST = torch.device("cpu")


class TrainingSetup(NamedTuple):
    """What one trial trains: its model, its task and its data."""

    model: nn.Module  # whole, on the host
    task: Task
    training: Batches
    validation: Batches
    optimizer: str


class SupervisedTrainer:
    """The trial function of the supervised recipe."""

    def __init__(self, spec: WorkerSpec, cache: DataCache) -> None:
        recipe = from_json(SupervisedOptions, spec.trial.recipe)
        model, loss = recipe.model, recipe.loss
        self._parallel = spec.parallel
        self._model_name = model
        self._own_model = resolve(model) if ":" in model else None
        self._loss = resolve(loss) if ":" in loss else LOSSES.get(loss)
        self._dtype = torch.float64 if recipe.precision == "float64" else torch.float32
        self._recipe = recipe
        self._data = data_for(spec, recipe, cache, self._dtype)
        self.own_metrics = resolve(recipe.metrics) if recipe.metrics else None
        of_data = self._data.own_loader, self._data.collate
        self.project = UserGlobals([self._own_model, self._loss, *of_data, self.own_metrics])
        self._waited = 0.0
        self._previewed: tuple[int, TrainingSetup, dict[str, Any]] | None = None

    def preview(self, trial: Trial) -> TrainingSetup:
        """Build the next job's setup early.

        The job then gets this same one, so nothing is built twice.
        """
        setup = self.setup(trial)
        self._previewed = trial.number, setup, randomness.capture()
        return setup

    def take_wait(self, setup: TrainingSetup) -> float:
        """Return the seconds spent on data since the last call."""
        waited, self._waited = self._waited, 0
        return waited + setup.training.take_wait() + setup.validation.take_wait()

    def forget_wait(self) -> None:
        """Forget the time that `preview` spent on data, if no job is charged for it."""
        self._waited = 0

    def setup(self, trial: Trial) -> TrainingSetup:
        previewed, self._previewed = self._previewed, None
        if previewed and previewed[0] == trial.number:
            randomness.restore(previewed[2])
            return previewed[1]
        began = time.perf_counter()
        training, validation = self._data.batches(trial.data_seed, trial.params)
        self._waited += time.perf_counter() - began
        shape = None if self._own_model else training.model_shape()
        first = training.peek(1) if self._own_model else None

        randomness.seed_everything(trial.seed)
        if self._own_model:
            model = self._own_model(training.preprocessing.for_model(trial.params))
        else:
            assert shape
            model = build_model(self._model_name, trial.params, *shape)
        if not isinstance(model, nn.Module):
            raise TypeError(f"the recipe's model function returned {model!r:.60}, not an nn.Module")
        clip_norm = trial.params.get("clip_norm")
        if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm >= 0):
            raise ValueError(
                f"clip_norm must be a number above 0, or 0 for none; got {clip_norm!r}"
            )
        recipe, model = self._recipe, model.to(self._dtype)
        task = Task(
            self._loss_for(model, first, training, validation),
            functools.partial(build_optimizer, params=trial.params),
            torch.device(trial.device),
            clip_norm,
            is_mixed=recipe.precision in ("bfloat16", "float16"),
            mixed_dtype=torch.float16 if recipe.precision == "float16" else torch.bfloat16,
            allows_tf32=recipe.precision == "tf32",
            channels_last=recipe.channels_last,
            fused_optimizer=recipe.fused_optimizer,
            compile=recipe.compile,
            cudnn_benchmark=recipe.cudnn_benchmark,
        )
        return TrainingSetup(model, task, training, validation, optimizer_name(trial.params))

    def _loss_for(
        self, model: nn.Module, first: Batch | None, training: Batches, validation: Batches
    ) -> Loss:
        """Fit the loss and the batches to the user's model. `first` is None for a built-in one."""
        function = training.preprocessing.loss(self._loss)
        if first is None:
            return Loss(function)
        for batches in (training, validation):
            batches.is_loaded_whole |= not is_pair(first)
            if isinstance(first, Mapping):
                batches.arrange = separator_for(model)
        kind = KeywordLoss if isinstance(first, Mapping) else Loss
        # Pairs have always been read with their classes second, so a tie cannot refuse them.
        loss = kind(
            function, class_dim=self._recipe.class_dim, refuses_ties=training.is_loaded_whole
        )
        first = training.arrange(first)
        if kind is KeywordLoss and (withheld := [key for key in first[1] if key != "labels"]):
            print(f"The model's `forward` does not take these keys of a batch: {withheld}")
        with randomness.seeded(0):  # Loading a sample seeds the generators.
            return fitted_to(model, loss, first, training.peek)

    def rank_layouts(self, trial: RunningTrial, ranks: int) -> LayoutRanking:
        """Rank the layouts that `parallel: auto` would choose from, using only this process."""
        model, task, training, *_ = self.setup(trial)
        return TrialLayouts(trial, ranks, self._parallel).rank(model, task, _first(training))

    def describe_layout(self, trial: RunningTrial, ranks: int) -> Iterator[str]:
        """Describe what each stage would train, using only this process.

        It raises the same errors about the layout as training would.
        """
        model, task, training, *_ = self.setup(trial)
        return TrialLayouts(trial, ranks, self._parallel).describe(model, task, _first(training))

    def __call__(self, trial: RunningTrial) -> None:
        setup = self.setup(trial)
        try:
            with contextlib.ExitStack() as cleanup, setup.task.backend_flags():
                for batches in (setup.training, setup.validation):
                    cleanup.callback(batches.source.close)
                self._train(trial, setup)
        except Exception as error:
            if is_out_of_memory(error):
                self._data.leave_device()
            raise

    def _train(self, trial: RunningTrial, setup: TrainingSetup) -> None:
        model, task, training, validation, _ = setup
        in_use = {}
        if trial.rank == 0 and (names := trial.spec.inference_metrics):
            with trial.outside_steps():
                in_use = inference.measure(model, task, training.in_order(), names)
        if trial.world_size > 1 or self._parallel is not None:
            self._data.leave_device()
        trainer = trial.trainer_for(model, task)
        (preprocessing := training.preprocessing).track(trial)
        rate = trainer.optimizer.param_groups[0]["lr"]
        learner = trainer.learner_for(_first(training))
        for step in trial.steps():
            epoch = scheduled(training, trial, step, learner, rate)
            if training.is_loaded_whole:
                trained = _train_by_batch(trainer, epoch)
                tested = trainer.validate(validation.in_order().on(_HOST))
            else:
                with trainer.running():
                    trained, tested = learner.train(epoch), learner.validate(validation.in_order())
            metrics = epoch_metrics(trained, tested, training) | in_use
            if self.own_metrics and math.isfinite(tested.loss):
                batches, are_dicts = (
                    validation.in_order().on(_HOST),
                    isinstance(task.loss, KeywordLoss),
                )
                function = preprocessing.in_targets_units(self.own_metrics)
                metrics |= own_metrics(function, trainer, batches, are_dicts)
            elif self.own_metrics:  # It might fail on such outputs, and hide the divergence.
                metrics.setdefault(trial.spec.metric, math.nan)
            trial.wait_for_data(self.take_wait(setup))
            trial.report(metrics)


def _first(training: Batches) -> Epoch:
    """Return the data on which the model is inspected and its layout chosen."""
    epoch = training.in_order()
    return Epoch.of(training.peek(training.size)) if training.is_loaded_whole else epoch


def _train_by_batch(trainer: ParallelTrainer, epoch: Epoch) -> Totals:
    losses = []
    for number, batch in enumerate(epoch.on(_HOST)):
        epoch.before_update(number)
        losses.append(trainer.step(batch).double() * len(epoch.batches[number]))
    return Totals(float(torch.stack(losses).sum()) / epoch.samples)


def scheduled(
    training: Batches,
    trial: Trial,
    step: int,
    learner: SingleProcessLearner | HybridTrainer,
    rate: float,
) -> Epoch:
    epoch = training.shuffled(trial.seed, step)
    params, max_steps, count = trial.params, trial.max_steps, len(epoch.batches)

    def set_rate(batch: int) -> None:
        span = step - 1 + batch / count, step - 1 + (batch + 1) / count
        learner.optimizer.param_groups[0]["lr"] = rate * rate_factor(params, max_steps, *span)

    return dataclasses.replace(epoch, before_update=set_rate)


def epoch_metrics(trained: Totals, tested: Totals, training: Batches) -> dict[str, float]:
    unit = training.preprocessing.loss_unit
    metrics = {"train_loss": trained.loss * unit, "val_loss": tested.loss * unit}
    if tested.labels:
        # NaN outputs still have an argmax, and would pass for a poor accuracy.
        is_finite = math.isfinite(tested.loss)
        metrics["val_accuracy"] = tested.hits / tested.labels if is_finite else math.nan
    return metrics
