"""Supervised training, an epoch a step, written as an ordinary function trial."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch._dynamo  # The first optimizer would import it, and slow the first trial by seconds.
from torch import nn

from rungway.trainers.kinds.loading import resolve
from rungway.trainers.parallel.hybrid import Hybrid, plan_for
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.task import LOSSES, Epoch, Loss, Task
from rungway.trainers.randomness import seed_everything
from rungway.trainers.recipes.batches import Batches
from rungway.trainers.recipes.datasets import read_built_in
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.optimization import build_optimizer, rate_factor
from rungway.trainers.recipes.solo import Solo
from rungway.trial import Trial


class _Materials(NamedTuple):
    model: nn.Module  # whole, on the host
    task: Task
    training: Batches
    validation: Batches


class RecipeTrainer:
    def __init__(
        self, recipe: Mapping[str, Any], parallel: Mapping[str, Any] | None = None
    ) -> None:
        model, data, loss = recipe["model"], recipe["data"], recipe["loss"]
        self._parallel = parallel
        self._model_name = model
        self._own_model = resolve(model) if ":" in model else None
        self._loss = Loss(resolve(loss) if ":" in loss else LOSSES[loss])
        self._data: Callable[[Trial], Any]
        if ":" in data:
            load = resolve(data)
            self._data = lambda trial: load(trial.params)
        else:
            split = read_built_in(data, recipe.get("data_file") or recipe.get("data_dir"))
            self._data = lambda trial: split(trial.data_seed, trial.params)
        self._dtype = torch.float64 if recipe["precision"] == "float64" else torch.float32
        self._is_mixed = recipe["precision"] == "bfloat16"

    def _materials(self, trial: Trial) -> _Materials:
        seed_everything(trial.data_seed)
        pair = self._data(trial)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("the recipe's data function must return (training, validation)")
        size = trial.params.get("batch_size", 128)
        training, validation = (Batches(part, size, self._dtype) for part in pair)
        shape = None if self._own_model else training.model_shape()

        seed_everything(trial.seed)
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
        make_optimizer = functools.partial(build_optimizer, params=trial.params)
        task = Task(
            self._loss, make_optimizer, torch.device(trial.device), clip_norm, self._is_mixed
        )
        return _Materials(model.to(self._dtype), task, training, validation)

    def describe_layout(self, trial: Trial, ranks: int) -> Iterator[str]:
        """What each stage would train. It needs only this process, and meets every refusal."""
        layout = Layout.of(self._parallel, ranks)
        model, task, training, _ = self._materials(trial)
        for piece, plan in enumerate(plan_for(model, layout, task, training.in_order())):
            stage, blocks = layout.stage_of(piece), f"blocks {plan.blocks[0]} to {plan.blocks[-1]}"
            split = "tiles of the image" if plan.is_tiled else "shares of the batch"
            how = f", in {stage.ranks} {split}" if stage.ranks > 1 else ""
            yield f"Stage {piece % len(layout.stages)}: {blocks}{how}"

    def __call__(self, trial: Trial) -> None:
        model, task, training, validation = self._materials(trial)
        learner: Solo | Hybrid
        if trial.world_size == 1 and self._parallel is None:
            learner = Solo(model, task)
        else:
            layout = Layout.of(self._parallel, trial.world_size)
            learner = Hybrid(model, layout, task, training.in_order())
        with contextlib.closing(learner):
            rate = learner.optimizer.param_groups[0]["lr"]
            trial.track(model=learner.model, optimizer=learner.optimizer)
            for step in trial.steps():
                epoch = _scheduled(training.shuffled(trial.seed, step), trial, step, learner, rate)
                trained, tested = learner.train(epoch), learner.validate(validation.in_order())
                trial.report(train_loss=trained.loss, val_loss=tested.loss)
                if tested.labels:
                    # NaN outputs still have an argmax, and would pass for a poor accuracy.
                    is_finite = math.isfinite(tested.loss)
                    trial.report(
                        val_accuracy=tested.hits / tested.labels if is_finite else math.nan
                    )


def _scheduled(epoch: Epoch, trial: Trial, step: int, learner: Solo | Hybrid, rate: float) -> Epoch:
    def set_rate(batch: int) -> None:
        start, end = (step - 1 + done / len(epoch.batches) for done in (batch, batch + 1))
        factor = rate_factor(trial.params, trial.max_steps, start, end)
        learner.optimizer.param_groups[0]["lr"] = rate * factor

    return Epoch(epoch.batches, epoch.load, epoch.seed, set_rate)
