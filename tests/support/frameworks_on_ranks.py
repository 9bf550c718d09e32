"""Checks of the frameworks that every rank of a gang runs together, under `ranks.on_ranks`."""

import functools
import os
import tempfile
from pathlib import Path

import pretend_gpu
import pytest
import torch
import torch.distributed as dist
from framework_trials import PBT, ROWS, fit, layers, module_of, train, trainer_of
from local import cache
from pausing import Run

from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.gang.follower import NullChannel
from rungway.trainers.gang.rank_group import RankGroup
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.function import FunctionRunner
from rungway.trainers.process.global_state import ProcessState
from rungway.trainers.process.workspace import Workspace


def of_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


class GlooGroup(RankGroup):
    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def broadcast(self, value):
        return of_all_ranks(value)[0]

    def gather(self, value):
        values = of_all_ranks(value)
        return [] if self.rank else values

    def fail(self, trial, ending, is_early):
        raise AssertionError(ending["error"])


class GangRun(Run):
    """A `Run` on every rank, each with its own working folder. All get rank 0's records."""

    def __init__(self, folder, function, **changes):
        self.group, self.steps = GlooGroup(), []
        super().__init__(folder, function, url=str(folder), **changes)
        name = self.group.broadcast(self.folder.name)
        self.checkpoints = type(self.checkpoints)(self.storage, name)

    def report(self, report):
        self.steps.append(report["step"])
        super().report(report)

    def train(self, stop_step):
        scratch = Path(tempfile.mkdtemp(dir=self.folder))
        workspace = Workspace(scratch, None, {}, self.folder)
        channel = NullChannel() if self.group.rank else self
        parts = (WorkerSpec.of(self.spec), self.checkpoints, channel, scratch, cache(scratch))
        context = Context(*parts, rank_group=self.group, workspace=workspace)
        with workspace.for_trial(self.number, self.group.rank), ProcessState().restored():
            FunctionRunner(context, self.function).run(self.job(stop_step))
        records = ("saved", "metrics", "notes", "warnings", "endings", "steps")
        vars(self).update(self.group.broadcast({name: getattr(self, name) for name in records}))
        return self


def place_on(*nodes):
    """Set the variables that a gang's worker has, when its ranks lie on these nodes."""
    rank = dist.get_rank()
    place = {"RANK": rank, "WORLD_SIZE": len(nodes), "GROUP_RANK": nodes[rank]}
    place["LOCAL_RANK"] = nodes[:rank].count(nodes[rank])
    place["LOCAL_WORLD_SIZE"] = nodes.count(nodes[rank])
    place["OMP_NUM_THREADS"] = 1
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")


def same_with_pauses(folder, function, **changes):
    straight = GangRun(folder, function, **changes).straight()
    paused = GangRun(folder, function, **changes).pausing()
    assert paused.starts == [0, 1, 2, 3] and paused.steps == straight.steps == [1, 2, 3, 4]
    assert paused.metrics == straight.metrics, (paused.metrics, straight.metrics)
    torch.testing.assert_close(paused.states(), straight.states(), rtol=0, atol=0)
    return paused


def lightning_pauses(folder):
    from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    place_on(0, 0)
    plain = same_with_pauses(folder, fit)
    assert plain.last["updates"] == 16 and plain.warnings == []
    within = {"val_check_interval": 3, "check_val_every_n_epoch": None}
    same_with_pauses(folder, functools.partial(fit, accumulate_grad_batches=2, **within))

    def with_more_state(trial):
        callbacks = EMAWeightAveraging(use_buffers=False), EarlyStopping("loss", patience=9)
        fit(trial, *callbacks)

    same_with_pauses(folder, with_more_state)
    same_with_pauses(
        folder, lambda trial: fit(trial, strategy=DDPStrategy(broadcast_buffers=False))
    )
    cloned = GangRun(folder, fit, **PBT).train(2)
    cloned.clone(x=0.005)
    assert cloned.straight().last["lr"] == pytest.approx(plain.last["lr"] / 10)

    def best(trial, mode):
        keeper = ModelCheckpoint(monitor="lr", mode=mode, save_last=True)
        trainer = fit(trial, keeper, enable_checkpointing=True, logger=True)
        assert len(set(of_all_ranks(keeper.best_model_path))) == 1
        if trial.rank:  # As on another node, where rank 0's files are out of reach.
            keeper.best_model_path = "/elsewhere/best.ckpt"
        trial.report(trainer.test(ckpt_path="best", verbose=False)[0])

    place_on(0, 1)
    first = same_with_pauses(folder, functools.partial(best, mode="max"))
    last = same_with_pauses(folder, functools.partial(best, mode="min"))
    assert first.last["loss"] == first.metrics[1]["loss"] != last.last["loss"]
    assert last.last["test"] == pytest.approx(last.last["loss"])

    partial = GangRun(folder, lambda trial: fit(trial, module=module_of()(sync_dist=False)))
    assert partial.straight().warned("counts for loss. Log with sync_dist=True")

    def undivided(trial):
        trainer_of(accelerator="cpu")
        trial.report(loss=0)

    assert GangRun(folder, undivided).straight().warned("on all the data on every rank")

    shrunk = GangRun(folder, functools.partial(fit, **within)).train(1)
    del os.environ["LOCAL_RANK"]
    assert "another number of ranks" in Run.train(shrunk, 2).endings[-1]["reason"]


def lightning_placement(folder):
    import lightning
    import lightning_fabric
    import pytorch_lightning  # noqa: F401

    def assert_divided(seen):
        assert sorted(torch.cat(of_all_ranks(torch.cat(seen)))) == sorted(ROWS[:, 0])

    def check(trainer):
        assert (trainer.global_rank, trainer.world_size) == (dist.get_rank(), 3)
        assert trainer.is_global_zero == (dist.get_rank() == 0)
        assert_divided(trainer.lightning_module.seen)

    def with_callback(trial, **options):
        check(fit(trial, **options))

    def without_callback(trial, **options):
        (trainer := trainer_of(max_epochs=1, **options)).fit(module_of()())
        check(trainer)
        trial.report(loss=0)

    def with_fabric(trial, kind, **options):
        (fabric := kind(accelerator="cpu", **options)).launch()
        model, seen = fabric.setup(layers()), []
        for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(ROWS, 4)):
            fabric.backward(model(batch).sum())
            seen.append(batch[:, 0])
        assert fabric.global_rank == trial.rank
        assert_divided(seen)
        trial.report(loss=0)

    def alone(trial):
        if trial.rank == 0:
            (trainer := trainer_of(devices=1)).test(module_of()(), verbose=False)
            trial.report(loss=trainer.world_size)

    for nodes in ((0, 0, 1), (0, 1, 1)):
        place_on(*nodes)
        for function, options in (
            (with_callback, {}),
            (with_callback, {"devices": 3}),
            (with_callback, {"devices": 1}),
            (with_callback, {"devices": 2, "num_nodes": 2, "strategy": "ddp_spawn"}),
            (with_callback, {"devices": 3, "package": "pytorch_lightning"}),
            (without_callback, {"devices": 3}),
            (with_fabric, {"kind": lightning.Fabric, "devices": 3}),
            (with_fabric, {"kind": lightning_fabric.Fabric, "strategy": "ddp_spawn"}),
            (alone, {}),
        ):
            GangRun(folder, functools.partial(function, **options), max_steps=1).straight()

    def prepares(trial, path):
        class Downloading(module_of()):
            def prepare_data(self):
                with path.open("a") as file:
                    file.write(f"{trial.rank}\n")

            def setup(self, stage):
                trial.note(seen=of_all_ranks(sorted(path.read_text().split())))

        fit(trial, module=Downloading())

    for path, seen in ((Path("data"), [["0"], ["1"], ["2"]]), (folder / "data", [["0", "1"]] * 3)):
        run = GangRun(folder, functools.partial(prepares, path=path), max_steps=1).straight()
        assert run.notes == {"seen": seen}, run.notes


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in torch.randperm(len(self.rows)).tolist() * 3)


def trainer_pauses(folder):
    def paused(**options):
        return same_with_pauses(folder, functools.partial(train, **options), metric="eval_loss")

    place_on(0, 0)
    plain = paused()
    assert plain.last["updates"] == 8 and plain.warnings == []
    unasked = GangRun(folder, functools.partial(train, use_cpu=False), metric="eval_loss")
    assert unasked.straight().metrics == plain.metrics
    place_on(0, 1)
    paused(gradient_accumulation_steps=2, num_train_epochs=3, ddp_broadcast_buffers=False)
    paused(data=Stream, max_steps=8)
    by_steps = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2}
    best = paused(load_best_model_at_end=True, greater_is_better=True, save_steps=2, **by_steps)
    assert best.last["eval_loss"] == plain.metrics[1]["eval_loss"] > plain.last["eval_loss"]


def on_pretend_gpus(folder):
    def with_lightning(trial):
        trainer = fit(trial, devices=trial.world_size)
        trial.note(devices=of_all_ranks(trainer.strategy.root_device.index))

    def alone(trial):
        trial.note(devices=of_all_ranks(trainer_of(devices=1).strategy.root_device.index))
        trial.report(loss=0)

    gang = {"resources": {"gpus": 1, "ranks": 2}}
    for nodes, devices in (((0, 0), [0, 1]), ((0, 1), [0, 0])):
        place_on(*nodes)
        with pretend_gpu.pretend(devices=len(set(devices))):
            torch.cuda.set_device(devices[dist.get_rank()])
            for function in (alone, with_lightning):
                run = GangRun(folder, function, max_steps=2, **gang).pausing()
                assert run.notes == {"devices": devices}
            run = GangRun(folder, train, metric="eval_loss", max_steps=2, **gang).pausing()
            assert run.last["updates"] == 8
    with pretend_gpu.pretend(devices=2):
        run = GangRun(folder, fit, max_steps=1, resources={"gpus": 2, "ranks": 2}).straight()
        assert run.warned("uses one of each rank's 2 GPUs")
