"""LoRA fine-tuning, written as an ordinary function trial."""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from rungway.trainers.common import randomness
from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.spec import WorkerSpec, from_json
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.models import KeptModel
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.kinds.layouts import TrialLayouts
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.parallel.backends import cuda_flags
from rungway.trainers.parallel.distributed import run_on_rank_zero
from rungway.trainers.recipes.finetune.adapter import Adapter, Targets
from rungway.trainers.recipes.finetune.examples import Indices
from rungway.trainers.recipes.finetune.options import FinetuneOptions
from rungway.trainers.recipes.finetune.pretrained import Pretrained
from rungway.trainers.recipes.finetune.run import AdapterRun
from rungway.trainers.recipes.finetune.schedule import Schedule
from rungway.trainers.recipes.finetune.shared_base import SharedBase
from rungway.trainers.recipes.finetune.split import SplitRun
from rungway.trainers.recipes.finetune.tokenizing import Corpus, tokenize, validation_rows
from rungway.wire import LayoutRanking

_CHANGED = "the data has changed during the search, so earlier and later results do not compare"


class FinetuneTrainer:
    """The trial function of the `finetune` recipe. It holds the worker's base and data."""

    def __init__(self, spec: WorkerSpec, cache: DataCache) -> None:
        self._options = options = from_json(FinetuneOptions, spec.trial.recipe)
        self._own_metrics = resolve(options.metrics) if options.metrics else None
        self._pretrained = pretrained = Pretrained(options)
        self.corpus: Corpus = cache.share(
            ("finetune data", options),
            lambda: tokenize(
                options, pretrained.tokenizer, pretrained.max_length, pretrained.classes
            ),
        )
        classes, goals = self.corpus.class_names, spec.goals
        names = {*goals.objectives, *goals.constraints}
        if "val_accuracy" in names and not (classes or self._own_metrics):
            raise LoadError("only rows with a `label` have a `val_accuracy`; use `val_loss`")
        self._is_split = spec.resources.ranks > 1 or isinstance(spec.parallel, Mapping)
        self.device = torch.device("cuda" if spec.resources.gpus else "cpu")
        self._home = torch.device("cpu") if self._is_split else self.device
        load = functools.partial(pretrained.load, classes, self.corpus.examples.padding)
        keep = functools.partial(KeptModel, cache, ("finetune base", options), load, 0, self._home)
        self._kept = keep()
        # A split model could not be restored in mid-job, if the function merged into its weights.
        self._kept_for_metrics = keep() if self._is_split else self._kept
        self._split = functools.cache(functools.partial(self.corpus.split, options.validation_rows))
        self._rows = functools.cache(
            lambda seed: validation_rows(options, self.corpus, self._split(seed)[1])
        )
        self._shared: SharedBase | None = None
        self._targets: Targets | None = None
        # What is wrong with the model or the data then ends the search at once, and not by trials.
        self._split(0)
        with self.backend_flags():
            self.targets if self._is_split else self.shared  # noqa: B018

    def backend_flags(self) -> contextlib.AbstractContextManager[None]:
        if self.device.type != "cuda":
            return contextlib.nullcontext()
        return cuda_flags(self._options.precision == "tf32", None)

    @property
    def targets(self) -> Targets:
        if self._targets is None:
            classes = self.corpus.class_names
            self._targets = Targets(self._kept.lend(), classes, self._options.revision)
        return self._targets

    @property
    def shared(self) -> SharedBase:
        if self._shared is None:
            self._shared = SharedBase(self.targets, self.corpus.examples)
        return self._shared

    def validation(self, trial: RunningTrial) -> Indices:
        held: Indices = self._split(trial.data_seed)[1]
        return held

    def build(self, trial: RunningTrial) -> AdapterRun:
        options, params = self._options, trial.params
        indices = self._split(trial.data_seed)[0]
        epochs = options.epochs * (trial.max_steps / trial.spec.planned_steps)
        schedule = Schedule(indices, epochs, trial.max_steps, params, trial.seed)
        adapter = Adapter(self.targets, params, trial.seed, self._home)
        return AdapterRun(adapter, schedule, params, trial.seed, self.device, options.precision)

    def track(self, trial: RunningTrial, run: AdapterRun, **views: object) -> None:
        """Track a run, and so restore it. `views` stand in for a split adapter and optimizer."""
        now = {"scale": run.adapter.scale, "data": self.corpus.checksum}
        run.progress |= now
        own = {"adapter": run.adapter, "optimizer": run.optimizer}
        trial.track(progress=run.progress, **own | views)
        run.adapter.convert_from(run.progress["scale"])  # A clone may have another alpha.
        changed = [_CHANGED] * (run.progress["data"] != now["data"])
        for warning in (*self.corpus.warnings, *changed):
            trial.hooks.messages.warn(warning)
        run.progress |= now

    def __call__(self, trial: RunningTrial) -> None:
        run, validation = self.build(trial), self.validation(trial)
        with contextlib.ExitStack() as cleanup, self.backend_flags():
            if self._is_split:
                self._train_split(trial, run, cleanup)
                return
            self.track(trial, run)
            for step in trial.steps():
                (metrics,) = self.shared.train_step({run: step}, validation)
                trial.report(self.with_own_metrics(trial, run.adapter.weights, metrics))

    def _train_split(
        self, trial: RunningTrial, run: AdapterRun, cleanup: contextlib.ExitStack
    ) -> None:
        split = self._split_run(run)
        views = split.start(trial)
        cleanup.callback(split.close)
        self.track(trial, run, **views)
        for step in trial.steps():
            metrics = split.train_step(step, self.validation(trial))
            if self._own_metrics:
                own = functools.partial(self.with_own_metrics, trial, split.gathered(), metrics)
                metrics = run_on_rank_zero(own)
            trial.report(metrics)

    def _split_run(self, run: AdapterRun) -> SplitRun:
        return SplitRun(run, self._kept.lend(), self.corpus.examples)

    def rank_layouts(self, trial: RunningTrial, ranks: int) -> LayoutRanking:
        """Rank the layouts that `parallel: auto` would choose from, using only this process."""
        planned = self._split_run(self.build(trial)).to_plan()
        return TrialLayouts(trial, ranks, trial.spec.parallel).rank(*planned)

    def describe_layout(self, trial: RunningTrial, ranks: int) -> Iterator[str]:
        """Describe what each stage would train, using only this process."""
        planned = self._split_run(self.build(trial)).to_plan()
        return TrialLayouts(trial, ranks, trial.spec.parallel).describe(*planned)

    def with_own_metrics(
        self, trial: RunningTrial, weights: Mapping[str, Tensor], metrics: dict[str, float]
    ) -> dict[str, float]:
        """Add what the user's `metrics` function says of an adapter with these weights."""
        if self._own_metrics is None:
            return metrics
        if not math.isfinite(metrics["val_loss"]):  # It might fail, and hide the divergence.
            return {trial.spec.metric: math.nan} | metrics
        adapter = Adapter(self.targets, trial.params, 0, self._home)
        adapter.load_state_dict(weights)
        rows = copy.deepcopy(self._rows(trial.data_seed))
        try:
            with randomness.seeded(0), torch.no_grad():
                model = adapter.inside(self._kept_for_metrics.lend())[0].eval()
                found: Any = self._own_metrics(model, self._pretrained.tokenizer, rows)
        finally:
            if not self._kept.is_intact():  # The function has merged the adapter into it.
                self._targets = self._shared = None
        if not isinstance(found, Mapping) or not all(
            isinstance(value, SupportsFloat) for value in found.values()
        ):
            raise TypeError(f"`metrics` must return a dict of numbers, not {found!r:.80}")
        return metrics | {name: float(value) for name, value in found.items()}
