"""What every rank of a gang runs to fine-tune under one layout after another."""

import finetuning  # noqa: F401  The spec names its metric.
from frameworks_on_ranks import GangRun, place_on
from local import cache

from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.recipes.finetune.training import FinetuneTrainer


def moving_between_layouts(folder, keys, layouts, experiment, saved):
    place_on(0, 0)
    metrics = {}
    for layout in layouts:
        run = GangRun(folder, None, resources={"ranks": 2}, parallel=layout, **keys)
        run.function = FinetuneTrainer(WorkerSpec.of(run.spec), cache(folder / "node"))
        run.checkpoints = type(run.checkpoints)(run.storage, experiment)
        run.saved, run.starts = saved, [0] * saved["step"]
        saved = run.train(saved["step"] + 1 + (layout == layouts[0])).saved
        metrics |= run.metrics
        with run.checkpoints.open(saved["checkpoint"]["name"]) as files:
            assert not list(files.rglob("model*"))
    return saved, metrics
