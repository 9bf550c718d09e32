"""A clone gets its parent's state, and trains with its own parameters."""

import pytest
import torch
from local import Local
from torch.optim import lr_scheduler

PBT = {"scheduler": {"name": "pbt", "population": 2, "interval": 2, "mutate": "x"}, "limits": {}}
SCHEDULES = {
    "step": lambda o, p: lr_scheduler.StepLR(o, 1, gamma=p.get("gamma", 0.5)),
    "cosine": lambda o, p: lr_scheduler.CosineAnnealingLR(o, 9),
    "warm-up from 0": lambda o, p: lr_scheduler.LambdaLR(o, lambda step: step / 9),
    "one cycle": lambda o, p: lr_scheduler.OneCycleLR(o, p["lr"], total_steps=10),
    "sequential": lambda o, p: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.CosineAnnealingLR(o, 6)], [3]
    ),
}


def trainer(make_schedule=None, apart=False, kind=torch.optim.SGD, decay_by_hand=1):
    def main(trial):
        params, model = trial.params, torch.nn.Linear(1, 1, bias=False).double()
        optimizer = kind(model.parameters(), lr=params["lr"], momentum=params.get("momentum", 0.9))
        if apart:
            trial.track(optimizer=optimizer)
        schedule = {"schedule": make_schedule(optimizer, params)} if make_schedule else {}
        trial.track(**schedule, model=model, optimizer=optimizer)
        group = optimizer.param_groups[0]
        for _ in trial.steps():
            trial.report(loss=0, lr=group["lr"], momentum=group["momentum"], before=model.weight)
            model.weight.grad = torch.ones_like(model.weight)
            optimizer.step()
            trial.report(after=model.weight)
            group["lr"] *= decay_by_hand
            for each in schedule.values():
                trial.report(logged=each.get_last_lr()[0])
                each.step()

    return main


def cloned(folder, main, parent, **changes):
    """Two steps as the parent, two as the clone, and then a plain resume."""
    folder.mkdir(exist_ok=True)
    local = Local(folder, main, params=parent, **PBT)
    local.train(2)
    local.clone(**changes)
    return local.train(4, 8)


def test_a_rate_of_0_1_decayed_to_0_025_becomes_0_03_at_0_12(tmp_path):
    steps = cloned(tmp_path, trainer(SCHEDULES["step"]), {"lr": 0.1}, lr=0.12)
    assert [steps[n]["lr"] for n in (2, 3, 4, 5)] == pytest.approx([0.05, 0.03, 0.015, 0.0075])
    assert steps[3]["before"] == steps[2]["after"]
    velocity = 1 + 0.9 + 0.81  # two of the three terms are the parent's
    assert steps[3]["before"] - steps[3]["after"] == pytest.approx(0.03 * velocity)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_clone_follows_the_schedule_that_its_own_rate_would_have(tmp_path, name):
    main = trainer(SCHEDULES[name])
    steps = cloned(tmp_path / "clone", main, {"lr": 0.1}, lr=0.12)
    (tmp_path / "straight").mkdir()
    straight = Local(tmp_path / "straight", main, params={"lr": 0.12}).train(8)
    for key in ("lr", "momentum", "logged"):
        assert [steps[n][key] for n in range(3, 9)] == pytest.approx(
            [straight[n][key] for n in range(3, 9)]
        )


class OwnSchedule:
    def __init__(self, optimizer, params):
        self.optimizer, self.state = optimizer, {"base": params["lr"], "steps": 0}
        self.state_dict, self.load_state_dict = self.state.copy, self.state.update

    def get_last_lr(self):
        return [self.optimizer.param_groups[0]["lr"]]

    def step(self):
        self.state["steps"] += 1
        self.optimizer.param_groups[0]["lr"] = self.state["base"] / (1 + self.state["steps"])


@pytest.mark.parametrize(
    ("schedule", "change"),
    [
        (lambda o, p: lr_scheduler.LinearLR(o, p["k"] / 20, total_iters=2), {"k": 3}),
        (lambda o, p: lr_scheduler.LambdaLR(o, lambda n: min(1, (n + 1) / p["k"])), {"k": 5}),
        (lambda o, p: lr_scheduler.OneCycleLR(o, 0.1, 20, div_factor=p["k"]), {"k": 25}),
        (lambda o, p: lr_scheduler.CyclicLR(o, 0.01, p["k"] / 10, 3), {"k": 3}),
        (OwnSchedule, {"lr": 0.12}),
    ],
    ids=["linear", "lambda", "one cycle", "cyclic", "own"],
)
def test_a_clone_follows_a_schedule_whose_shape_has_changed(tmp_path, schedule, change):
    main, parent = trainer(schedule), {"lr": 0.1, "k": 2}
    steps = cloned(tmp_path / "clone", main, parent, **change)
    straight = Local(tmp_path, main, params=parent | change).train(8)
    assert [steps[n]["lr"] for n in range(3, 9)] == pytest.approx(
        [straight[n]["lr"] for n in range(3, 9)]
    )


def test_an_optimizer_may_be_tracked_before_its_schedule_is_built(tmp_path):
    steps = cloned(tmp_path, trainer(SCHEDULES["step"], apart=True), {"lr": 0.1}, lr=0.12)
    assert (steps[3]["lr"], steps[3]["logged"]) == pytest.approx((0.03, 0.03))


def test_a_rate_decayed_by_hand_keeps_its_decay(tmp_path):
    steps = cloned(tmp_path, trainer(decay_by_hand=0.5), {"lr": 0.1}, lr=0.12)
    assert steps[3]["lr"] == pytest.approx(0.03)


def test_a_schedules_own_parameter_is_not_undone(tmp_path):
    steps = cloned(tmp_path, trainer(SCHEDULES["step"]), {"lr": 0.1}, gamma=0.1, momentum=0.5)
    assert [steps[n]["lr"] for n in (3, 4, 5)] == pytest.approx([0.025, 0.0025, 0.00025])
    assert steps[8]["momentum"] == 0.5


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop])
def test_momentum_can_leave_zero(tmp_path, kind):
    steps = cloned(tmp_path, trainer(kind=kind), {"lr": 0.1, "momentum": 0}, momentum=0.5)
    assert steps[8]["momentum"] == 0.5


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_recipes_clone_trains_with_its_new_parameters(tmp_path, optimizer):
    recipe = {"trial": {"recipe": {"model": "mlp", "data": "digits"}}, "metric": "val_loss"}
    local = Local(tmp_path, params={"optimizer": optimizer, "lr": 0.01}, **PBT, **recipe)
    local.train(2)
    local.clone(lr=1e-12, dropout=0.9)
    steps = local.train(3)
    assert steps[3]["val_loss"] == pytest.approx(steps[2]["val_loss"])
    assert steps[3]["train_loss"] > steps[2]["train_loss"]
