"""Ways of writing a training loop, straight and with a pause after every step."""

import copy
import itertools
import random

import numpy
import pytest
import torch
from pausing import Run, assert_pauses_change_nothing
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Augmented(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + 0.1 * (torch.randn(4) + random.random() + numpy.random.rand())


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))


def error(model, batch=ROWS):
    return (model(batch) - batch[:, :1]).square().mean()


def loop(trial, model=None, loader=None, each_step=None, optimizer=None, **tracked):
    model = model or network()
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), trial.params["x"])
    trial.track(model=model, optimizer=optimizer, **tracked)
    loader = loader or DataLoader(Augmented(), 4, shuffle=True)
    for step in trial.steps():
        for batch in loader:
            optimizer.zero_grad()
            error(model.train(), batch).backward()
            optimizer.step()
        extra = each_step and each_step(step)
        trial.report(extra if isinstance(extra, dict) else {}, loss=error(model.eval()).item())
    return model


def scheduled(trial):
    optimizer = torch.optim.SGD((model := network()).parameters(), trial.params["x"], 0.9)
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 3)]
    schedule = lr_scheduler.SequentialLR(optimizer, parts, [2])
    loop(trial, model, None, lambda _: schedule.step(), optimizer, schedule=schedule)


def averaged(trial):
    average = swa_utils.AveragedModel(model := network(), use_buffers=True)
    loop(trial, model, each_step=lambda _: average.update_parameters(model), average=average)
    trial.report(averaged=error(average.eval()).item())


def unfreezing(trial):
    model = network()
    model[0].requires_grad_(False)
    loop(trial, model, each_step=lambda step: step == 2 and model[0].requires_grad_(True))


def freezing(trial):
    model = network()
    loop(trial, model, each_step=lambda step: step == 2 and model[0].requires_grad_(False))


def less_dropout(trial):
    model = network()
    loop(trial, model, each_step=lambda _: setattr(model[2], "p", model[2].p / 2))


def rate_by_hand(trial):
    optimizer = torch.optim.Adam((model := network()).parameters(), trial.params["x"])
    (group,) = optimizer.param_groups
    loop(trial, model, None, lambda _: group.update(lr=group["lr"] / 2), optimizer)


def counting_layer(trial):
    class Annealed(nn.Module):
        calls = 0

        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(()), persistent=False)

        def forward(self, values):
            self.calls += 1
            self.mean = 0.9 * self.mean + 0.1 * values.mean().detach()
            return (values - self.mean) * (1 + 1 / self.calls)

    loop(trial, nn.Sequential(network(), Annealed()))


def lazy_layers(trial):
    model = nn.Sequential(nn.LazyLinear(5), nn.utils.spectral_norm(nn.Linear(5, 1)))
    loop(trial, model)


def persistent_workers(trial):
    loop(trial, loader=DataLoader(Augmented(), 4, True, num_workers=1, persistent_workers=True))


def own_generator(trial):
    generator = torch.Generator().manual_seed(trial.seed)
    sampler = WeightedRandomSampler(torch.arange(1, 17), 8, generator=generator)
    loop(trial, loader=DataLoader(Augmented(), 4, sampler=sampler), order=generator)


def best_so_far(trial):
    model, best = network(), {"loss": 1e9, "step": 0}

    def keep(step):
        if (loss := abs(step - 2)) < best["loss"]:
            best.update(loss=loss, step=step)
            torch.save(model.state_dict(), trial.checkpoint_dir / "kept.pt")
        return {"best_step": best["step"]}

    loop(trial, model, each_step=keep, best=best)
    model.load_state_dict(torch.load(trial.checkpoint_dir / "kept.pt"))
    trial.note(best=best)


def two_players(trial):
    maker, judge = network(), network()
    optimizers = [torch.optim.Adam(each.parameters(), trial.params["x"]) for each in (maker, judge)]
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    trial.track(model=maker, model_2=judge, scaler=scaler)
    trial.track(optimizer=optimizers[0], optimizer_2=optimizers[1])
    for _ in trial.steps():
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                score = judge(maker(torch.randn(8, 4)).repeat(1, 4)).float().sin().mean()
            scaler.scale(sign * score).backward()
            scaler.step(optimizer)
            scaler.update()
        trial.report(loss=score, scale=scaler.get_scale())


def tracked_at_first_use(trial):
    model, optimizer = network(), None
    trial.track(model=model)
    for _ in trial.steps():
        if optimizer is None:
            trial.track(optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        optimizer.zero_grad()
        error(model).backward()
        optimizer.step()
        trial.report(loss=error(model))


def estimator(trial):
    from sklearn.linear_model import SGDRegressor

    trial.track(estimator=(model := SGDRegressor(eta0=trial.params["x"])))
    for _ in trial.steps():
        model.partial_fit(ROWS.numpy(), ROWS[:, 0].numpy())
        trial.report(loss=float(model.coef_.sum()))


STYLES = (
    *(loop, scheduled, averaged, unfreezing, freezing, less_dropout, rate_by_hand, counting_layer),
    *(lazy_layers, persistent_workers, own_generator, best_so_far, two_players),
    *(tracked_at_first_use, estimator),
)


@pytest.mark.parametrize("style", STYLES)
def test_a_style(tmp_path, style):
    assert (
        assert_pauses_change_nothing(tmp_path, lambda trial: style(trial) and None).warnings == []
    )


def test_the_comparison_notices_a_counter_that_is_not_tracked(tmp_path):
    def main(trial):
        counter = itertools.count()
        loop(trial, each_step=lambda _: {"count": next(counter)})

    with pytest.raises(AssertionError):
        assert_pauses_change_nothing(tmp_path, main)


def test_an_attribute_that_cannot_be_saved_is_named(tmp_path):
    def main(trial):
        model = network()
        loop(trial, model, each_step=lambda step: setattr(model, "scale", lambda: step))

    assert Run(tmp_path, main).pausing().warned("Sequential.scale")


def climbing(trial, validates=lambda step: True):
    """Each step adds 1 to w, and the loss is least at w = 2."""
    model = nn.ParameterDict({"w": torch.zeros(())})
    trial.track(model=model, best=(best := copy.deepcopy(model)))
    for step in trial.steps():
        model["w"].data += 1
        if validates(step):
            trial.report(loss=abs(step - 2) + 1, accuracy=-step)
        if step == 2:
            best.load_state_dict(model.state_dict())
    return model, best


def test_weights_that_are_loaded_back_are_ranked_by_their_own_values(tmp_path):
    def main(trial):
        model, best = climbing(trial)
        model.load_state_dict(best.state_dict())

    paused = assert_pauses_change_nothing(tmp_path, main)
    assert paused.last == {"loss": 1, "accuracy": -2} and paused.states()["model"]["w"] == 2


def test_a_report_after_the_loop_replaces_the_value_with_a_warning(tmp_path):
    paused = assert_pauses_change_nothing(tmp_path, lambda t: (climbing(t), t.report(loss=0))[1])
    assert paused.last["loss"] == 0 and paused.warned("a report after the loop replaces")


def test_a_trial_waits_at_its_first_value_past_a_rung(tmp_path):
    run = Run(tmp_path, lambda t: climbing(t, lambda step: step % 3 == 0) and None, max_steps=9)
    assert run.pausing().starts == [0, 3, 6] and run.last["loss"] == 8 and not run.warnings


def test_training_past_the_last_validation_is_named(tmp_path):
    run = Run(tmp_path, lambda trial: climbing(trial, lambda step: step == 3) and None)
    assert run.straight().warned("training goes on after the last report of loss")


def test_a_value_from_before_the_loop_is_never_ranked(tmp_path):
    def main(trial):
        trial.report(loss=0, weights=7)
        climbing(trial, lambda step: step > 1)

    paused = assert_pauses_change_nothing(tmp_path, main)
    assert paused.metrics[1] == {"weights": 7} and paused.starts[1] == 2
