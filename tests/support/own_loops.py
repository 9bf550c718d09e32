"""A function that trains through `trial.parallelize`, and the checks that every rank runs on it."""

import copy
import dataclasses
import functools

import pytest
import torch
from frameworks_on_ranks import GangRun
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import rungway

SCHEDULES = {
    "lambda": lambda adam, lr: lr_scheduler.LambdaLR(adam, lambda update: 1 / (2 + update)),
    "cycle": lambda adam, lr: lr_scheduler.OneCycleLR(adam, lr, total_steps=12),
    "plateau": lambda adam, lr: lr_scheduler.ReduceLROnPlateau(adam, patience=0, threshold=0.9),
}
PBT = {"scheduler": {"name": "pbt", "population": 2, "interval": 2, "mutate": ["x"]}, "limits": {}}
STAGES = {"layer": 2, "microbatches": 2, "cuts": [3]}


def network(dropout=0.0):
    layers = [nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 8), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(8, 3)).double()


def rows(count=20):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 4, dtype=torch.float64, generator=generator)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def cross_entropy(outputs, batch):
    return functional.cross_entropy(outputs, batch[1])


def sgd(weights):
    return torch.optim.SGD(weights, 0.1, momentum=0.9)


def train(trial, kind="lambda", dropout=0.0, splits_early=False):
    model, rate = network(dropout), trial.params["x"]
    trainer = trial.parallelize(
        model, optimizer=lambda weights: torch.optim.AdamW(weights, rate), loss=cross_entropy
    )
    loader = DataLoader(rows(), 8, shuffle=True)
    if splits_early:
        trainer.evaluate(loader)
    schedule = SCHEDULES[kind](trainer.optimizer, rate)
    trial.track(schedule=schedule)
    for step in trial.steps():
        if step == 2 and dropout:
            model[2].p = 0.5
        first_rate = trainer.optimizer.param_groups[0]["lr"]
        for batch in loader:
            loss = trainer.step(batch)
            if kind != "plateau":
                schedule.step()
        value = trainer.evaluate(DataLoader(rows(), 7))
        if kind == "plateau":
            schedule.step(value)
        if trial.rank == 0:
            torch.rand(1)  # The next shuffle must still agree.
        trial.report(loss=value, last=float(loss), rate=first_rate)


def on(ranks, parallel):
    return {"resources": {"ranks": ranks}, "parallel": parallel}


def assert_same_with_pauses(make_run):
    straight, paused = make_run().straight(), make_run().pausing()
    assert paused.starts == [0, 1, 2, 3] and not paused.warnings, paused.warnings
    assert paused.metrics == straight.metrics, (paused.metrics, straight.metrics)
    torch.testing.assert_close(paused.states(), straight.states(), rtol=0, atol=0)


def pauses(folder):
    cases = [
        ("lambda", {"data": 2, "shard_optimizer": True}, False),
        ("cycle", STAGES, True),
        ("plateau", {"tensor": 2}, False),
    ]
    for kind, parallel, early in cases:
        function = functools.partial(train, kind=kind, dropout=0.2, splits_early=early)
        assert_same_with_pauses(functools.partial(GangRun, folder, function, **on(2, parallel)))


def continued(folder, function, saved, experiment, layouts, clone=None):
    """Go on from a checkpoint of one rank, with a step under each layout."""
    run = GangRun(folder, function, **on(2, "auto"), **(PBT if clone else {}))
    run.checkpoints = type(run.checkpoints)(run.storage, experiment)
    run.saved, run.starts = saved, [0]
    if clone:
        run.clone(x=clone)
    for parallel in layouts:
        run.spec["parallel"] = parallel
        run.train(run.saved["step"] + 1)
        run.is_inherited = False
    return run.metrics, run.saved


def each_continued(cases):
    return [continued(*case) for case in cases]


@dataclasses.dataclass
class Weighted:
    """A cross entropy with class weights, as a mean or as a sum with its count."""

    is_sum: bool

    def __call__(self, outputs, batch):
        weights = torch.tensor([0.2, 1, 5], dtype=torch.float64)
        if not self.is_sum:
            return functional.cross_entropy(outputs, batch[1], weights)
        total = functional.cross_entropy(outputs, batch[1], weights, reduction="sum")
        return total, weights[batch[1]].sum()


def evaluations(parallel):
    for is_sum in (False, True):
        torch.manual_seed(0)
        model = network()
        expected = Weighted(False)(model(rows()[:][0]), rows()[:]).item()
        trainer = rungway.parallelize(
            model, optimizer=sgd, loss=Weighted(is_sum), parallel=parallel, device="cpu"
        )
        ragged = [rows()[part] for part in (slice(9), slice(9, 10), slice(10, 20))]
        assert trainer.evaluate(ragged) == pytest.approx(expected, abs=1e-12)
        trainer.close()


def own_checkpoints(parallel):
    def start(parallel):
        return rungway.parallelize(
            network(0.3), optimizer=sgd, loss=cross_entropy, parallel=parallel, device="cpu"
        )

    trainer, batch = start(parallel), rows()[:]
    trainer.step(batch)
    state, generator = trainer.state_dict(), torch.get_rng_state()
    expected = [float(trainer.step(batch)) for _ in range(3)]
    for each in (trainer, start(parallel)):
        each.load_state_dict(state)
        torch.set_rng_state(generator)
        assert [float(each.step(batch)) for _ in range(3)] == expected
        each.close()
    if state:
        network().load_state_dict(state["model"])


def misuse():
    model, (inputs, labels) = network(), rows(40_000)[:]
    trainer = rungway.parallelize(
        model, optimizer=sgd, loss=cross_entropy, parallel=STAGES, device="cpu"
    )
    trainer.step(rows()[:])
    for call in (model, model[0], model[5], copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=r"trainer\.predict"):
            call(inputs)
    for save in (model.state_dict, trainer.optimizer.state_dict, nn.Sequential(model).state_dict):
        with pytest.raises(RuntimeError, match=r"trainer\.state_dict"):
            save()
    assert network()(inputs).isfinite().all()
    inputs[0, 1] += torch.distributed.get_rank()
    with pytest.raises(ValueError, match="different batches"):
        trainer.step((inputs, labels))
    trainer.close()


def without_a_service():
    for parallel in ({"data": 2}, STAGES):
        evaluations(parallel)
        own_checkpoints(parallel)
    misuse()
