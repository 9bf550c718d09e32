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

from rungway.common.templates import as_yaml
from rungway.trainers.common import randomness
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.common.profiles import hardware
from rungway.trainers.common.spec import WorkerSpec, from_json
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.side_effects import UserGlobals
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.parallel.collectives.profile import Locality, Profile, stored_profiles
from rungway.trainers.parallel.distributed import run_on_rank_zero, use_profiles
from rungway.trainers.parallel.hybrid import HybridTrainer, plan_for
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.layouts.planner import Planner, PlannerContext, valid_layouts
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.task import LOSSES, Epoch, Loss, Task, Totals
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.supervised import inference
from rungway.trainers.recipes.supervised.batches import Batches
from rungway.trainers.recipes.supervised.data import RecipeData
from rungway.trainers.recipes.supervised.optimization import (
    build_optimizer,
    optimizer_name,
    rate_factors,
)
from rungway.trainers.recipes.supervised.options import SupervisedOptions
from rungway.trial import Trial
from rungway.wire import LayoutRanking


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
        self._loss = resolve(loss) if ":" in loss else LOSSES[loss]
        self._dtype = torch.float64 if recipe.precision == "float64" else torch.float32
        self._recipe = recipe
        self._data = RecipeData(recipe, cache, self._dtype, spec.resources.gpus or 1)
        self.project = UserGlobals([self._own_model, self._loss, self._data.own_loader])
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

    def setup(self, trial: Trial) -> TrainingSetup:
        previewed, self._previewed = self._previewed, None
        if previewed and previewed[0] == trial.number:
            randomness.restore(previewed[2])
            return previewed[1]
        began = time.perf_counter()
        training, validation = self._data.batches(trial.data_seed, trial.params)
        self._waited += time.perf_counter() - began
        shape = None if self._own_model else training.model_shape()

        randomness.seed_everything(trial.seed)
        if self._own_model:
            model = self._own_model(trial.params)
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
        recipe = self._recipe
        task = Task(
            Loss(self._loss),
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
        return TrainingSetup(
            model.to(self._dtype), task, training, validation, optimizer_name(trial.params)
        )

    def rank_layouts(self, trial: RunningTrial, ranks: int) -> LayoutRanking:
        """Rank the layouts that `parallel: auto` would choose from, using only this process."""
        collectives, setup = stored_profiles(trial.profiles, hardware()), self.setup(trial)
        with setup.task.backend_flags():
            return _planner(trial, setup, ranks, collectives).preview()

    def describe_layout(self, trial: RunningTrial, ranks: int) -> Iterator[str]:
        """Describe what each stage would train, using only this process.

        It raises the same errors about the layout as training would.
        """
        block = self._parallel
        if not isinstance(block, Mapping):
            block = valid_layouts(self.rank_layouts(trial, ranks))[0]["parallel"]
            yield f"parallel: auto expects the most of {as_yaml(block)}; `rungway plan` says why."
        layout = Layout.of(block, ranks)
        model, task, training, *_ = self.setup(trial)
        for piece, plan in enumerate(plan_for(model, layout, task, training.in_order())):
            stage, blocks = layout.stage_of(piece), f"blocks {plan.blocks[0]} to {plan.blocks[-1]}"
            split = "tiles of the image" if plan.is_tiled else "shares of the batch"
            how = f", in {stage.ranks} {split}" if stage.ranks > 1 else ""
            yield f"Stage {piece % len(layout.stages)}: {blocks}{how}"

    def __call__(self, trial: RunningTrial) -> None:
        setup = self.setup(trial)
        try:
            with setup.task.backend_flags():
                self._lay_out_and_train(trial, setup)
        except Exception as error:
            if is_out_of_memory(error):
                self._data.leave_device()
            raise

    def _lay_out_and_train(self, trial: RunningTrial, setup: TrainingSetup) -> None:
        if trial.world_size == 1 and self._parallel is None:
            return self._train(trial, setup, None)
        collectives = run_on_rank_zero(lambda: stored_profiles(trial.profiles, hardware()))
        use_profiles(collectives)
        if isinstance(self._parallel, Mapping):
            return self._train(trial, setup, self._parallel)
        planner = _planner(trial, setup, trial.world_size, collectives)
        try:
            with trial.outside_steps():
                chosen = planner.choose(trial.worker_failures)
            return self._train(trial, setup, chosen)
        except Exception as error:
            if is_out_of_memory(error) and (again := planner.after_running_out()):
                raise again from error
            raise

    def _train(
        self, trial: RunningTrial, setup: TrainingSetup, block: Mapping[str, Any] | None
    ) -> None:
        model, task, training, validation, _ = setup
        in_use = {}
        if trial.rank == 0 and (names := trial.spec.inference_metrics):
            with trial.outside_steps():
                in_use = inference.measure(model, task, training.in_order(), names)
        learner: SingleProcessLearner | HybridTrainer
        if block is None:
            learner = SingleProcessLearner(model, task)
        else:
            self._data.leave_device()
            learner = HybridTrainer(
                model, Layout.of(block, trial.world_size), task, training.in_order()
            )
        with contextlib.ExitStack() as cleanup:
            for held in (learner, training.source, validation.source):
                cleanup.callback(held.close)
            rate = learner.optimizer.param_groups[0]["lr"]
            trial.track(model=learner.model, optimizer=learner.optimizer)
            for step in trial.steps():
                trained = learner.train(scheduled(training, trial, step, learner, rate))
                tested = learner.validate(validation.in_order())
                trial.wait_for_data(self.take_wait(setup))
                trial.report(epoch_metrics(trained, tested) | in_use)


def _planner(
    trial: RunningTrial, setup: TrainingSetup, ranks: int, collectives: Mapping[Locality, Profile]
) -> Planner:
    epoch = setup.training.in_order()
    updates = trial.max_steps * len(epoch.batches)
    facts = PlannerContext(trial.profiles, collectives, trial.experiment, trial.gpus, updates)
    # Compiling each layout that is timed would cost more than the timing can save.
    return Planner(setup.model, dataclasses.replace(setup.task, compile=False), epoch, ranks, facts)


def scheduled(
    training: Batches,
    trial: Trial,
    step: int,
    learner: SingleProcessLearner | HybridTrainer,
    rate: float,
) -> Epoch:
    epoch = training.shuffled(trial.seed, step)
    factors = rate_factors(trial.params, trial.max_steps, step, len(epoch.batches))

    def set_rate(batch: int) -> None:
        learner.optimizer.param_groups[0]["lr"] = rate * factors[batch]

    return dataclasses.replace(epoch, before_update=set_rate)


def epoch_metrics(trained: Totals, tested: Totals) -> dict[str, float]:
    metrics = {"train_loss": trained.loss, "val_loss": tested.loss}
    if tested.labels:
        # NaN outputs still have an argmax, and would pass for a poor accuracy.
        is_finite = math.isfinite(tested.loss)
        metrics["val_accuracy"] = tested.hits / tested.labels if is_finite else math.nan
    return metrics
