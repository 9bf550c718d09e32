"""Saving a Hugging Face Trainer, and putting it back where it was in its data.

A resumed Trainer is handed its own `TrainerState`, and sets itself up as it did the first time.
The weights and the rest follow when it is about to make its first update.
"""

import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from rungway.trainers.checkpoints import data_loaders
from rungway.trainers.frameworks.hooks import Hooks
from rungway.trainers.frameworks.rank_buffers import own_buffers, restore_buffers
from rungway.trial import Trial

_RUNNING_SUMS = (
    "_total_loss_scalar",
    "_initial_global_step",
    "_tr_loss",
    "_globalstep_last_logged",
)


class TrainerProgress:
    """The Trainer's counters and log, its place in the data, and the state of its callbacks."""

    def __init__(self, trial: Trial, hooks: Hooks, trainer: Any) -> None:
        self.restored: TrainerState | None = None
        self.reported: set[str] = set()
        """The names that the Trainer's own evaluations have given."""
        self._trial, self._hooks, self._trainer = trial, hooks, trainer
        self._saved: dict[str, Any] = {}
        self._handover: tempfile.TemporaryDirectory[str] | None = None
        self._position = data_loaders.EpochPosition()
        self._epoch = -1
        self._replayed: Iterator[Any] | None = None  # It stands in for the Trainer's iterator.
        self._is_to_replay = False
        self._last: dict[str, Any] | None = None  # from the end of the training
        self.had_ended = False
        """Whether it resumes from the end of a shorter run, before which no batch was loaded."""
        fetch = trainer.get_batch_samples
        trainer.get_batch_samples = lambda *arguments: self._fetch(fetch, *arguments)
        # The generators of persistent loader processes could not be saved.
        trainer.args.dataloader_persistent_workers = False

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        return self._last or {
            "state": dataclasses.asdict(self._trainer.state),
            "callbacks": [callback.state().get("attributes", {}) for callback in self._stateful],
            "reported": sorted(self.reported),
            "position": (position.fetches, position.generators),
            "generators": data_loaders.generators_of(self._loaders),
            "buffers": own_buffers(self._trainer.model_wrapped, self._trial.rank),
            "sums": {
                n: float(getattr(self._trainer, n))
                for n in _RUNNING_SUMS
                if hasattr(self._trainer, n)
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self.restored = state, TrainerState(**state["state"])
        self.reported = set(state.get("reported", ()))
        self.had_ended = state.get("has_ended", False)

    def end_training(self) -> None:
        """Keep the state for the last checkpoint, as if the next update's batches were loaded."""
        done, length = self._trainer.state.global_step, self._updates_per_epoch
        self._hooks.is_resumable &= self._epoch * length + self._position.fetches == done
        if done % length == 0:
            self._position = data_loaders.EpochPosition()
        self._position.mark(self._loaders)
        self._last = self.state_dict() | {"has_ended": True, "generators": {}}

    @property
    def _stateful(self) -> list[Any]:
        return [
            c for c in self._trainer.callback_handler.callbacks if isinstance(c, ExportableState)
        ]

    @property
    def _loaders(self) -> list[Any]:
        return [self._trainer.callback_handler.train_dataloader]

    # Resuming

    def hand_over(self) -> str | None:
        """Return a folder that the Trainer can resume from, if the trial has been saved."""
        trainer, arguments, hooks = self._trainer, self._trainer.args, self._hooks
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise ValueError("under DeepSpeed or FSDP, no rank has the whole state to save")
        self._check_devices()
        hooks.before_saving = self._check_position
        hooks.files.framework_files = self._best_files
        self._trial.track(trainer=self)
        if arguments.load_best_model_at_end and not hooks.files.is_private(arguments.output_dir):
            hooks.messages.warn(
                "the Trainer's output_dir lies outside the working folder. Trials that share one "
                "overwrite each other's best model; use a relative path"
            )
        if self.restored is None:
            return None
        hooks.files.restore_framework_files()
        best = self.restored.best_model_checkpoint
        if arguments.load_best_model_at_end and best and not os.path.isdir(best):
            hooks.start_over("its best model was not on its worker; use a relative output_dir")
        arguments.eval_on_start = arguments.ignore_data_skip = False
        arguments.restore_callback_states_from_checkpoint = False  # It would use older states.
        trainer._load_from_checkpoint = lambda *_, **__: None
        self._is_to_replay = "position" in self._saved  # Format 1 left that to the Trainer.
        self._handover = tempfile.TemporaryDirectory()
        self.restored.save_to_json(os.path.join(self._handover.name, TRAINER_STATE_NAME))
        return self._handover.name

    def _check_devices(self) -> None:
        arguments, ranks = self._trainer.args, self._trial.world_size
        if arguments.world_size != ranks:
            raise ValueError(
                f"the Trainer has {arguments.world_size} processes, and the trial {ranks}. Make "
                'the TrainingArguments inside the function, with use_cpu=trial.device == "cpu"'
            )
        if arguments.n_gpu > 1:
            self._hooks.messages.warn(
                f"the Trainer runs DataParallel on {arguments.n_gpu} GPUs, so a batch holds "
                f"{arguments.n_gpu} times per_device_train_batch_size, and an epoch has that many "
                "times fewer updates. To train on the same batch with DDP, set "
                f"`resources.ranks: {arguments.n_gpu}` and `resources.gpus: 1`"
            )
        if not self._trainer.is_model_parallel:
            self._hooks.warn_of_idle_gpus("the Trainer", self._trial)

    def track(self, own_callback: object) -> None:
        """Track the Trainer's parts before the first update, and restore what it was not handed."""
        trainer, attributes = self._trainer, self._hooks.attributes
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        if "Dummy" in type(optimizer).__name__ or "lomo" in str(trainer.args.optim).lower():
            name = getattr(trainer.args.optim, "value", trainer.args.optim)
            self._hooks.never_resume(f"the state of optim={name}")
            self._trial.track(model=trainer.model)
            return
        scaler = getattr(trainer.accelerator, "scaler", None)
        self._trial.track(
            model=trainer.model,
            optimizer=trainer.optimizer,
            schedule=trainer.lr_scheduler,
            **({"scaler": scaler} if scaler else {}),
        )
        for name in ("args", "accelerator", "processing_class", "data_collator"):
            attributes.name(name, getattr(trainer, name) or self)
        attributes.name("rungway", own_callback)
        attributes.watch("trainer", trainer)
        for number, callback in enumerate(trainer.callback_handler.callbacks):
            if callback is not own_callback:
                attributes.watch(f"callback {number}", callback)
        saved, self._saved = self._saved, {}
        for callback, own in zip(self._stateful, saved.get("callbacks", ()), strict=bool(saved)):
            vars(callback).update(own)
        for name, value in saved.get("sums", {}).items():
            now = getattr(trainer, name)
            setattr(trainer, name, now.fill_(value) if name == "_tr_loss" else type(now)(value))
        restore_buffers(trainer.model_wrapped, saved.get("buffers", {}))
        data_loaders.restore_generators(self._loaders, saved.get("generators", {}))

    # The data

    def begin_training(self) -> None:
        self._epoch = int(self._trainer.state.global_step // self._updates_per_epoch) - 1

    def begin_epoch(self) -> None:
        self._epoch += 1
        # Only after a resume are there updates of this epoch already.
        done = self._trainer.state.global_step % self._updates_per_epoch if self._saved else 0
        self._position, self._replayed = data_loaders.EpochPosition(done), None

    @property
    def _updates_per_epoch(self) -> int:
        (loader,), together = self._loaders, self._trainer.args.gradient_accumulation_steps
        return max(math.ceil(len(loader) / together), 1) if has_length(loader) else 2**53

    def _fetch(self, fetch: Callable[..., Any], iterator: Any, count: int, *rest: Any) -> Any:
        """Replace `get_batch_samples`, which loads the batches of one update."""
        if self._is_to_replay:
            self._is_to_replay = False
            self._replay(fetch, *rest)
        self._position.mark(self._loaders)
        return fetch(self._replayed or iterator, count, *rest)

    def _replay(self, fetch: Callable[..., Any], *rest: Any) -> None:
        """Replay the epoch's fetches so far.

        The Trainer's own skipping would draw other random numbers, for the order and in collators.
        """
        (loader,), together = self._loaders, self._trainer.args.gradient_accumulation_steps
        fetches, generators = self._saved["position"]
        # The step ended when the next update's batches had been loaded. They are loaded next.
        position = data_loaders.EpochPosition(fetches - 1, generators)
        shard = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for each in (loader, shard):
            getattr(each, "set_epoch", int)(self._epoch)
        position.rewind(self._loaders, 0)
        self._replayed = iter(loader)
        position.replay(self._loaders, lambda _: fetch(self._replayed, together, *rest))
        position.rewind(self._loaders, position.fetches)
        self._position = position

    def _check_position(self) -> None:
        """Turn resuming off if an epoch ended early.

        The Trainer derives its epoch from its count of updates, which works only for whole epochs.
        """
        trainer = self._trainer
        expected = self._epoch * self._updates_per_epoch + self._position.fetches - 1
        is_training = trainer.is_in_train and not trainer.control.should_training_stop
        if is_training and expected != trainer.state.global_step:
            self._hooks.never_resume("the place in data whose epochs end before their length")

    # The best model

    def share_best_model(self) -> None:
        """Give all ranks the best model. Only rank 0 has loaded it, from its own folder."""
        if self._trial.world_size > 1 and self._trainer.args.load_best_model_at_end:
            for tensor in self._trainer.model.state_dict().values():
                if isinstance(tensor, torch.Tensor):
                    torch.distributed.broadcast(sent := tensor.contiguous(), src=0)
                    tensor.copy_(sent)

    def _best_files(self) -> Iterator[Path]:
        state, arguments = self._trainer.state, self._trainer.args
        if arguments.load_best_model_at_end and state.best_model_checkpoint:
            files = Path(state.best_model_checkpoint).rglob("*")
            yield from (file for file in files if file.name != OPTIMIZER_NAME)
