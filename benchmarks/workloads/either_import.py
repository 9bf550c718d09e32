"""Searches for an MLP on Fashion-MNIST with Optuna's or Ray Tune's API, under either import."""

import importlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from work import fashion_mnist

EPOCHS, TRAINING = 9, 4000


def losses(widths: list[int], dropout: float, optimizer: str, lr: float) -> Iterator[float]:
    torch.set_num_threads(1)
    images, labels = fashion_mnist("train", TRAINING + 2000)
    model = nn.Sequential()
    for inputs, outputs in zip([784, *widths], widths, strict=False):
        model.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
    model.append(nn.Linear(widths[-1], 10))
    steps = getattr(torch.optim, optimizer)(model.parameters(), lr=lr)
    for _ in range(EPOCHS):
        model.train()
        for batch in torch.split(torch.randperm(TRAINING), 64):
            steps.zero_grad()
            cross_entropy(model(images[batch]), labels[batch]).backward()
            steps.step()
        with torch.no_grad():
            loss = cross_entropy(model.eval()(images[TRAINING:]), labels[TRAINING:]).item()
        yield loss


def on_optuna(job: dict[str, Any], folder: Path) -> tuple[float, int]:
    optuna = importlib.import_module("rungway.optuna" if job["is_rungway"] else "optuna")

    def objective(trial: Any) -> float:
        layers = range(trial.suggest_int("layers", 1, 3))
        curve = losses(
            [trial.suggest_int(f"width{at}", 16, 512, log=True) for at in layers],
            trial.suggest_float("dropout", 0, 0.6),
            trial.suggest_categorical("optimizer", ["Adam", "RMSprop", "SGD"]),
            trial.suggest_float("lr", 1e-5, 1, log=True),
        )
        for epoch, loss in enumerate(curve):
            trial.report(loss, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return loss

    # Each has its own default methods, and only the seed is given.
    seeded = {"sampler": optuna.samplers.TPESampler(seed=job["seed"])}
    study = optuna.create_study(**{"spec": {"seed": job["seed"]}} if job["is_rungway"] else seeded)
    study.optimize(objective, timeout=job["seconds"], n_jobs=2)
    return study.best_value, len(study.trials)


def on_tune(job: dict[str, Any], folder: Path) -> tuple[float, int]:
    tune = importlib.import_module("rungway.tune" if job["is_rungway"] else "ray.tune")

    def train(config: dict[str, Any]) -> None:
        widths = [config["width"]] * config["layers"]
        for loss in losses(widths, config["dropout"], config["optimizer"], config["lr"]):
            tune.report({"loss": loss})

    space = {"layers": tune.randint(1, 4), "width": tune.lograndint(16, 513)}
    space |= {"dropout": tune.uniform(0, 0.6), "lr": tune.loguniform(1e-5, 1)}
    space |= {"optimizer": tune.choice(["Adam", "RMSprop", "SGD"])}
    options: dict[str, Any] = {"scheduler": tune.schedulers.ASHAScheduler(max_t=EPOCHS)}
    options |= {"num_samples": -1, "time_budget_s": job["seconds"], "reuse_actors": True}
    more: dict[str, Any] = {"spec": {"seed": job["seed"]}}
    if not job["is_rungway"]:
        import ray

        ray.init("local", include_dashboard=False, _temp_dir=str(folder))
        more, searcher = {}, tune.search.BasicVariantGenerator(random_state=job["seed"])
        options["search_alg"] = searcher
    results = tune.Tuner(
        train,
        param_space=space,
        tune_config=tune.TuneConfig(metric="loss", mode="min", **options),
        run_config=tune.RunConfig(storage_path=str(folder / "results"), verbose=0),
        **more,
    ).fit()
    trials = sum("loss" in (result.metrics or {}) for result in results)
    return results.get_best_result().metrics["loss"], trials


def main(folder: Path) -> None:
    job, began = json.loads((folder / "job.json").read_text()), time.monotonic()
    loss, trials = {"optuna": on_optuna, "tune": on_tune}[job["tool"]](job, folder)
    figures = {"loss": loss, "trials": trials, "seconds": time.monotonic() - began}
    (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
