"""Saving a Lightning Trainer through its own checkpoint, and putting that back.

A resumed fit sets itself up exactly as the first one did, and gets its state only when it is about
to train. Lightning's own `ckpt_path` would mark the loops as restarting. They would then skip
their plateau schedules for an epoch, and shuffle their data with other random numbers.
"""

import copy
import csv
import io
import os
import shutil
import sys
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from rungway.trainers.checkpoints import data_loaders
from rungway.trainers.checkpoints.tracking import Handle
from rungway.trainers.frameworks.hooks import Hooks
from rungway.trainers.frameworks.rank_buffers import own_buffers, restore_buffers
from rungway.trial import Trial

# What Lightning's own callbacks need in order to go on, and leave out of their `state_dict`.
_LEFT_OUT = {
    "ModelCheckpoint": (
        *("_last_global_step_saved", "_last_checkpoint_saved"),
        *("_defer_save_until_validation", "current_score"),
    ),
    "WeightAveraging": ("_latest_update_epoch",),
    "SpikeDetection": ("running_mean",),
    "LearningRateMonitor": ("lrs", "last_momentum_values", "last_weight_decay_values"),
}
_KEPT_APART = ("state_dict", "optimizer_states", "lr_schedulers", "loops", "hyper_parameters")


def is_a(thing: object, *kinds: str) -> bool:
    """Check an object's class by name, since Lightning's two packages each have their own."""
    return any(kind.__name__ in kinds for kind in type(thing).__mro__)


class FitState:
    """Saves and restores a Lightning fit. Create it when the fit is about to train."""

    def __init__(self, trial: Trial, hooks: Hooks, trainer: Any) -> None:
        self.position: data_loaders.EpochPosition | None = None
        """How far the epoch has got, where steps end within epochs."""
        self.is_over = False
        self._trial, self._hooks, self._trainer = trial, hooks, trainer
        self._module, self._loop = trainer.lightning_module, trainer.fit_loop
        self._saved: dict[str, Any] = {}  # from the checkpoint, by the names that are tracked
        self._taken: dict[str, Any] = {}  # for the next one
        self._last: dict[str, Any] | None = None  # from the end of the training

    @property
    def train_loaders(self) -> list[Any]:
        return _flattened(self._loop)

    @property
    def _all_loaders(self) -> list[Any]:
        return [*self.train_loaders, *_flattened(self._loop.epoch_loop.val_loop)]

    def stop_persistent_workers(self) -> None:
        data_loaders.without_persistence(self._all_loaders)

    def _callbacks(self, *kinds: str) -> list[Any]:
        return [callback for callback in self._trainer.callbacks if is_a(callback, *kinds)]

    # Resuming

    def track(self, own_callback: object) -> None:
        """Have the Trainer saved with every checkpoint, and restore it if the trial resumes."""
        trainer, hooks = self._trainer, self._hooks
        if cause := self._why_not_resumable():
            hooks.never_resume(cause)
            if hooks.is_resumed:
                hooks.start_over(f"{cause} was not saved")
        hooks.before_saving = self._take
        hooks.files.framework_files = self._needed_files
        schedules = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._trial.track(model=self._handle("model"), lightning=self._handle("lightning"))
        if self._saved:
            self._restore(self._saved["lightning"], self._saved.pop("model"))
        self._trial.track(
            **_numbered("optimizer", trainer.optimizers), **_numbered("schedule", schedules)
        )
        self._watch(own_callback)

    def _handle(self, name: str) -> Handle:
        def put(state: Any) -> None:
            self._saved[name] = state

        model = self._module if name == "model" else None
        return Handle(lambda: self._taken.pop(name), put, model is not None, model)

    def _why_not_resumable(self) -> str | None:
        trainer, is_mid_epoch = self._trainer, self.position is not None
        if pruning := self._callbacks("ModelPruning"):
            return f"the state of {type(pruning[0]).__name__}"
        if trainer.reload_dataloaders_every_n_epochs > (0 if is_mid_epoch else 1):
            return "a loader from reload_dataloaders_every_n_epochs"
        if is_mid_epoch and is_a(self._loop._data_fetcher, "_DataLoaderIterDataFetcher"):
            return "the place in an epoch of a training_step that takes dataloader_iter"
        if is_a(trainer.strategy, "DeepSpeedStrategy"):
            raise ValueError("under DeepSpeedStrategy, no rank has the whole state to save")
        return None

    def _watch(self, own_callback: object) -> None:
        trainer, attributes = self._trainer, self._hooks.attributes
        attributes.name("strategy", trainer.strategy)
        attributes.name("datamodule", trainer.datamodule or self)
        attributes.name("rungway", own_callback)
        for number, logger in enumerate(trainer.loggers):
            attributes.name(f"logger {number}", logger)
        attributes.watch("trainer", trainer, ["should_stop", "accumulate_grad_batches"], only=True)
        logged = ["_callback_metrics", "_first_loop_iter"]
        attributes.watch("metrics", trainer._logger_connector, logged, only=True)
        if self.position is not None:  # It holds the sums of what is logged `on_epoch`.
            attributes.watch("epoch", self._loop.epoch_loop, ["_results"], only=True)
        for number, callback in enumerate(c for c in trainer.callbacks if c is not own_callback):
            also = [
                name for kind, names in _LEFT_OUT.items() if is_a(callback, kind) for name in names
            ]
            attributes.watch(f"callback {number}", callback, also)

    def _restore(self, saved: dict[str, Any], weights: dict[str, Any]) -> None:
        self._module.load_state_dict(weights)
        self._hooks.files.restore_framework_files()
        self.restore_counters()
        if "checkpoint" not in saved:
            self._restore_format_1(saved["parts"])
            return
        if (
            saved["position"]
            and saved.get("ranks", self._trial.world_size) != self._trial.world_size
        ):
            raise ValueError(
                "an epoch cannot go on with another number of ranks; give `resources.ranks` one "
                "value, or let steps end with epochs"
            )
        self._rejoin_logs(saved["logs"])
        self._follow_rank_0(saved["checkpoint"]["callbacks"])
        for callback in self._callbacks("ModelCheckpoint"):
            folder = saved["checkpoint"]["callbacks"].get(callback.state_key, {}).get("dirpath")
            if folder and (self._hooks.files.is_private(folder) or not self._hooks.is_population):
                callback.dirpath = folder  # Otherwise a time in the name loses its best.
        for callback in self._callbacks("SpikeDetection"):
            callback.running = callback.running_mean  # Its `load_state_dict` has this misspelt.
        connector = self._trainer._checkpoint_connector
        connector._loaded_checkpoint = saved["checkpoint"] | {
            "state_dict": weights | saved["more weights"],
            "hyper_parameters": dict(self._module.hparams),
            "loops": {"fit_loop": saved["loop"]},
            "optimizer_states": [],
            "lr_schedulers": [],
        }
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector._loaded_checkpoint = {}
        self._loop._last_train_dl_reload_epoch = saved["reloaded"]
        self._loop.epoch_loop.val_loop._last_val_dl_reload_epoch = float("-inf")
        self._restart_callbacks()
        self._require_best_models()
        if self.position is not None and saved["position"]:
            self.position = data_loaders.EpochPosition(*saved["position"])

    def _follow_rank_0(self, states: dict[str, Any]) -> None:
        """Give every rank's ModelCheckpoint the paths of rank 0, which alone writes the files."""
        group, torch = self._hooks.rank_group, sys.modules["torch"]
        if group.size > 1:
            keys = {callback.state_key for callback in self._callbacks("ModelCheckpoint")}
            torch.save({key: states[key] for key in keys & states.keys()}, buffer := io.BytesIO())
            sent = io.BytesIO(group.broadcast(buffer.getvalue()))
            states |= torch.load(sent, map_location="cpu", weights_only=False)

    def _restore_format_1(self, parts: dict[str, Any]) -> None:
        """Restore a checkpoint of format 1.

        It held only each part's `state_dict`, from just after an epoch had been counted.
        """
        trainer, progress = self._trainer, self._loop.epoch_progress
        for epochs in (progress.total, progress.current):
            epochs.ready = epochs.completed
        own = {callback.state_key: callback for callback in trainer.callbacks}
        own |= {"precision": trainer.precision_plugin, "datamodule": trainer.datamodule}
        for name, part in own.items():
            if part is not None and parts.get(name):
                part.load_state_dict(parts[name])
        if averaging := self._callbacks("WeightAveraging"):
            self._hooks.start_over(
                f"its checkpoint lacks the state of {type(averaging[0]).__name__}"
            )
        self._restart_callbacks()
        self._require_best_models()

    def restore_counters(self) -> None:
        saved = self._saved["lightning"]["loop"]
        for path, counters in saved.items():
            if not path.endswith("state_dict"):
                attrgetter(path)(self._loop).load_state_dict(counters)
        epoch_loop = self._loop.epoch_loop
        epoch_loop.on_load_checkpoint(saved["epoch_loop.state_dict"])
        for loop in (self._loop, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()  # A `ckpt_path` of the user's has marked it as restarting.

    def finish_restoring(self) -> None:
        """Restore the parts that must wait until the loaders have been replayed."""
        saved = self._saved.pop("lightning", {})
        data_loaders.restore_generators(self._all_loaders, saved.get("generators", {}))
        restore_buffers(self._trainer.strategy.model, saved.get("buffers", {}))
        for name, gradient in saved.get("gradients", {}).items():
            weight = self._module.get_parameter(name)
            weight.grad = gradient.to(weight.device)

    def _restart_callbacks(self) -> None:
        """Rerun the callbacks that rebuild the optimizer and its schedule, before those load."""
        trainer, epochs = self._trainer, self._loop.epoch_progress.current
        built = [list(optimizer.param_groups) for optimizer in trainer.optimizers]
        for callback in self._callbacks("BaseFinetuning"):
            callback.on_fit_start(trainer, self._module)
        for optimizer, groups in zip(trainer.optimizers, built, strict=True):
            optimizer.param_groups[: len(groups)] = groups  # They hold a clone's own settings.
        for callback in self._callbacks("StochasticWeightAveraging"):
            if callback._scheduler_state is not None:
                now, epochs.processed = epochs.processed, callback._latest_update_epoch
                callback.on_train_epoch_start(trainer, self._module)
                epochs.processed = now

    def _require_best_models(self) -> None:
        for callback in self._callbacks("ModelCheckpoint"):
            path = callback.best_model_path
            if callback.monitor and path and "://" not in path and not os.path.exists(path):
                self._hooks.start_over(
                    "ModelCheckpoint's best model was not on its worker. Give it a dirpath in the "
                    "working folder, or on a disk that all workers share"
                )

    def _rejoin_logs(self, versions: dict[int, int | str]) -> None:
        """Have loggers write on in the folders that `outputs` has brought back."""
        files = self._hooks.files
        for number, logger in self._file_loggers():
            if number not in versions or not files.is_private(logger.log_dir):
                continue
            if logger.version != versions[number]:
                logger.finalize("success")
                shutil.rmtree(logger.log_dir, ignore_errors=True)
                logger._version, logger._experiment = versions[number], None
            if is_a(logger, "CSVLogger") and self._trainer.is_global_zero:
                table = Path(logger.experiment.metrics_file_path)  # Making it deletes that file.
                if files.restore_output(table):
                    with table.open(newline="") as file:
                        logger.experiment.metrics_keys = next(csv.reader(file), [])

    def _file_loggers(self) -> Iterator[tuple[int, Any]]:
        found = enumerate(self._trainer.loggers)
        return ((n, each) for n, each in found if is_a(each, "CSVLogger", "TensorBoardLogger"))

    # Saving

    def end_training(self) -> None:
        """Keep the state for the last checkpoint, before Lightning's hooks wind the fit up."""
        if self._last is None:
            self._take()
            self._last, self._taken = copy.deepcopy(self._taken["lightning"]), {}
            self._hooks.end_training()

    def _take(self) -> None:
        weights = self._module.state_dict()
        self._taken = {"model": weights, "lightning": {"loop": self._loop.state_dict()}}
        if self.is_over:
            self._taken["lightning"] = self._last or self._taken["lightning"]
            return
        for _, logger in self._file_loggers():
            logger.save()
        self._loop.epoch_loop._results.batch = None  # The next batch takes its place.
        checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(False)
        # A callback puts the weights that were validated here, such as an average of them.
        theirs = checkpoint.get("state_dict", {})
        if not self._hooks.is_resumable:
            self._taken["model"] = theirs
            return
        weights.update({name: value for name, value in theirs.items() if name in weights})
        position = self.position
        self._taken["lightning"] |= {
            "checkpoint": {k: v for k, v in checkpoint.items() if k not in _KEPT_APART},
            "more weights": {name: value for name, value in theirs.items() if name not in weights},
            "logs": {number: logger.version for number, logger in self._file_loggers()},
            "ranks": self._trial.world_size,
            "reloaded": self._loop._last_train_dl_reload_epoch,
            "position": position and position.fetches and (position.fetches, position.generators),
            "generators": data_loaders.generators_of(self._all_loaders),
            "buffers": own_buffers(self._trainer.strategy.model, self._trial.rank),
            "gradients": self._pending_gradients(),
        }

    def _pending_gradients(self) -> dict[str, Any]:
        """Return the gradients that have been accumulated and not yet applied."""
        is_mid_epoch = self.position is not None and self.position.fetches > 0
        if self._module.automatic_optimization and not (
            is_mid_epoch and self._loop._should_accumulate()
        ):
            return {}
        weights = self._module.named_parameters()
        return {name: weight.grad for name, weight in weights if weight.grad is not None}

    def _needed_files(self) -> Iterator[str]:
        for each in self._callbacks("ModelCheckpoint"):
            # By default it keeps only the last epoch's, which the next epoch replaces.
            if each.monitor or each.save_last or each._every_n_epochs != 1:
                yield from filter(None, [*each.best_k_models, each.best_model_path])
                yield from filter(None, [each.last_model_path])


def _flattened(loop: Any) -> list[Any]:
    return list(loop._combined_loader.flattened) if loop._combined_loader is not None else []


def _numbered(name: str, things: list[Any]) -> dict[str, object]:
    return {f"{name}_{index}" if index else name: thing for index, thing in enumerate(things)}
