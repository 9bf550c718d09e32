"""Trials whose checkpoints are written in shards. Every rank of a gang runs these checks."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from architectures import ARCHITECTURES, causal_loss
from framework_trials import PBT
from frameworks_on_ranks import GangRun, of_all_ranks
from pausing import Run
from torch import nn
from torch.distributed.fsdp import fully_shard

from rungway.common import frozen_tensors
from rungway.common.checksums import CHECKSUMS
from rungway.common.storage import checkpoint_key
from rungway.trainers.kinds.function import Unwind


def gpt2(is_empty):
    with torch.device("meta" if is_empty else "cpu"):
        return ARCHITECTURES["gpt2"].build().double()


def language(trial, is_empty=True, weights=None, idle_steps=0):
    trainer = trial.parallelize(
        gpt2(is_empty),
        optimizer=lambda own: torch.optim.AdamW(own, trial.params["x"] / 10, eps=1e-3),
        loss=causal_loss,
        weights=weights,
    )
    schedule = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.8)
    trial.track(schedule=schedule)
    torch.manual_seed(0)
    batches = ARCHITECTURES["gpt2"].batches()
    for step in trial.steps():
        loss = 0.0
        if step > idle_steps:
            loss = float(trainer.step(batches[step - 1]))
            schedule.step()
        trial.report(loss=loss, lr=trainer.optimizer.param_groups[0]["lr"])


def with_a_forgotten_weight(trial):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].extra = nn.Parameter(torch.ones(2))
    trainer = trial.parallelize(model, optimizer=torch.optim.SGD, loss=lambda out, _: out.mean())
    with pytest.raises(ValueError, match=r"1\.extra was built without memory"):
        trainer.step((torch.ones(4, 2), torch.ones(4)))
    raise Unwind


def lay_out(run, **parallel):
    """Give a run's next job another layout."""
    run.spec["parallel"] = parallel
    return run


def stored(run):
    name = run.saved["checkpoint"]["name"]
    return Path(run.storage.locate(checkpoint_key(run.checkpoints.experiment, name)))


def assert_same_training(run, expected, tolerance=1e-10):
    losses = [[each["loss"] for each in r.metrics.values()] for r in (run, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=0, abs=tolerance)
    torch.testing.assert_close(run.states(), expected.states(), rtol=0, atol=tolerance)


def hand_over(run):
    """Return what another process needs to go on with a run."""
    return {name: getattr(run, name) for name in ("saved", "metrics", "starts")} | {
        "experiment": run.checkpoints.experiment
    }


def take_over(run, records):
    vars(run).update(records)
    run.checkpoints = type(run.checkpoints)(run.storage, run.experiment)
    return run


def bytes_read(run, stop_step):
    """Train on, and return how much of the shards this rank has read."""
    sizes, kind = [], type(run.storage)
    read = kind.read_range

    def counting(self, key, start, stop):
        sizes.append(stop - start)
        return read(self, key, start, stop)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "read_range", counting)
        run.train(stop_step)
    return sum(sizes)


def empty_model_on_four_ranks(folder, begun, pretrained):
    """Go on from one rank, under another layout at each step. Return the runs for comparison."""
    run = take_over(GangRun(folder, language, max_steps=4), begun)
    lay_out(run, layer=2, tensor=2).train(2)
    files = [
        path.stat().st_size
        for path in stored(run).rglob("*")
        if path.is_file() and path.name != CHECKSUMS
    ]
    assert run.saved["checkpoint"]["size"] == sum(files)
    shards = [path.stat().st_size for path in stored(run).glob(frozen_tensors.SHARDS)]
    assert len(shards) == 8 and max(shards) < 0.25 * sum(shards)
    assert 0 < bytes_read(lay_out(run, data=4, shard_weights=True), 3) < 0.35 * sum(shards)

    fresh = lay_out(GangRun(folder, language), data=2, layer=2, shard_optimizer=True).straight()
    loaded = GangRun(folder, functools.partial(language, weights=pretrained, idle_steps=1))
    lay_out(loaded, data=2, tensor=2, shard_weights=True).train(1).train(2)
    loaded.function = functools.partial(language, weights=folder / "not needed again")
    whole = GangRun(folder, functools.partial(language, is_empty=False), **PBT)
    lay_out(whole, data=4).train(1)
    assert not list(stored(whole).glob(frozen_tensors.SHARDS))
    lay_out(whole, data=4, shard_weights=True).train(2).clone(x=0.005)
    lay_out(whole, layer=2, data=2).straight()
    lay_out(GangRun(folder, with_a_forgotten_weight, max_steps=1), data=2, layer=2).train(1)
    return [hand_over(each) for each in (run, fresh, loaded.straight(), whole)]


def own_loop(trial, mesh=None, normalizes=False):
    """A loop around the user's own FSDP2, which without a `mesh` is a plain one."""
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(7) if normalizes else nn.Tanh()
    model = nn.Sequential(nn.Linear(5, 7), norm, nn.Linear(7, 1)).double()
    rows = torch.randn(8, 6, dtype=torch.float64).chunk(trial.world_size)[trial.rank]
    if mesh:
        mesh = dist.init_device_mesh("cpu", mesh, mesh_dim_names=("copy", "shard")[-len(mesh) :])
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), trial.params["x"])
    trial.track(model=model, optimizer=optimizer)

    def loss():
        return (model(rows[:, :5]) - rows[:, 5:]).square().mean()

    for _ in trial.steps():
        model.train()
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        model.eval()
        with torch.no_grad():
            losses = of_all_ranks(float(loss())) if mesh else [float(loss())]
        trial.report(loss=sum(losses) / len(losses), lr=optimizer.param_groups[0]["lr"])


def own_fsdp_on_four_ranks(folder, begun):
    normalized = functools.partial(own_loop, mesh=(4,), normalizes=True)
    straight, paused = (GangRun(folder, normalized, max_steps=3) for _ in range(2))
    assert_same_training(paused.pausing(), straight.straight(), tolerance=0)
    assert paused.starts == [0, 1, 2] and not paused.warnings and not straight.warnings

    run = take_over(GangRun(folder, functools.partial(own_loop, mesh=(4,)), **PBT), begun).train(2)
    run.function = functools.partial(own_loop, mesh=(2, 2))
    run.clone(x=0.005)

    def on_half_of_the_ranks(trial):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))
        with pytest.raises(TypeError, match="its mesh has 2 of the 4 ranks"):
            trial.track(model=fully_shard(nn.Linear(2, 2), mesh=mesh["shard"]))
        trial.report(loss=0)

    GangRun(folder, on_half_of_the_ranks, max_steps=1).straight()
    return hand_over(run.train(3))


def on_one_rank(folder, function, records=None, **changes):
    run = Run(folder, function, url=str(folder), **changes)
    return take_over(run, records) if records else run
