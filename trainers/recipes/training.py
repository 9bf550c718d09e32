"""Supervised training, an epoch a step, written as an ordinary function trial."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._dynamo  # The first optimizer would import it, and slow the first trial by seconds.
from torch import Tensor, nn

from rungway.trainers.kinds.loading import resolve
from rungway.trainers.randomness import seed_everything
from rungway.trainers.recipes.batches import Batches
from rungway.trainers.recipes.datasets import read_built_in
from rungway.trainers.recipes.models import build_model
from rungway.trial import Trial

_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": nn.functional.cross_entropy,
    # Left to broadcast, outputs of (n, 1) against targets of (n,) would give a wrong loss.
    "mse": lambda out, target: nn.functional.mse_loss(out.reshape_as(target), target.to(out.dtype)),
    "l1": lambda out, target: nn.functional.l1_loss(out.reshape_as(target), target.to(out.dtype)),
}
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}


def build_optimizer(model: nn.Module, params: Mapping[str, Any]) -> torch.optim.Optimizer:
    name = str(params.get("optimizer", "adam")).lower()
    read = ["lr", "weight_decay"] + ["momentum"] * (name in ("sgd", "rmsprop"))
    options = {key: params[key] for key in read if key in params}
    return _OPTIMIZERS[name](model.parameters(), **options)


class RecipeTrainer:
    def __init__(self, recipe: Mapping[str, Any]) -> None:
        model, data, loss = recipe["model"], recipe["data"], recipe["loss"]
        self._model_name = model
        self._own_model = resolve(model) if ":" in model else None
        self._loss = resolve(loss) if ":" in loss else _LOSSES[loss]
        self._data: Callable[[Trial], Any]
        if ":" in data:
            load = resolve(data)
            self._data = lambda trial: load(trial.params)
        else:
            split = read_built_in(data, recipe.get("data_dir"))
            self._data = lambda trial: split(trial.data_seed)
        self._dtype = torch.float64 if recipe["precision"] == "float64" else torch.float32
        self._is_mixed = recipe["precision"] == "bfloat16"

    def __call__(self, trial: Trial) -> None:
        seed_everything(trial.data_seed)
        pair = self._data(trial)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("the recipe's data function must return (training, validation)")
        size = trial.params.get("batch_size", 128)
        training, validation = (Batches(part, size, trial.device, self._dtype) for part in pair)
        shape = None if self._own_model else training.model_shape()

        seed_everything(trial.seed)
        if self._own_model:
            model = self._own_model(trial.params)
        else:
            assert shape
            model = build_model(self._model_name, trial.params, *shape)
        if not isinstance(model, nn.Module):
            raise TypeError(f"the recipe's model function returned {model!r:.60}, not an nn.Module")
        model.to(trial.device, self._dtype)
        optimizer = build_optimizer(model, trial.params)
        trial.track(model=model, optimizer=optimizer)

        for epoch in trial.steps():
            model.train()
            total = torch.zeros((), dtype=torch.float64, device=trial.device)
            for inputs, targets in training.shuffled(trial.seed, epoch):
                loss, _ = self._forward(model, inputs, targets)
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()
                total.add_(loss.detach(), alpha=len(targets))
            trial.report(train_loss=total / training.count, **self._validate(model, validation))

    def _forward(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self._is_mixed):
            outputs = model(inputs)
        if self._is_mixed:
            outputs = outputs.float()
        return self._loss(outputs, targets), outputs

    @torch.no_grad()
    def _validate(self, model: nn.Module, validation: Batches) -> dict[str, float]:
        model.eval()
        total, correct, labels = 0.0, 0, 0
        for inputs, targets in validation.in_order():
            loss, outputs = self._forward(model, inputs, targets)
            total += loss.item() * len(targets)
            if not targets.is_floating_point() and outputs.ndim == targets.ndim + 1:
                correct += int((outputs.argmax(1) == targets).sum())
                labels += targets.numel()
        metrics = {"val_loss": total / validation.count}
        if labels:
            # NaN outputs still have an argmax, and would pass for a poor accuracy.
            metrics["val_accuracy"] = correct / labels if math.isfinite(total) else math.nan
        return metrics
