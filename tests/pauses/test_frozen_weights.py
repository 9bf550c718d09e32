"""A model with frozen weights stores them once."""

import pytest
import torch
from pausing import Run, assert_pauses_change_nothing

BASE_BYTES = 4 * 512 * 512


def adapted(trial, meddle=lambda base, step: None):
    base, adapter = torch.nn.Linear(512, 512, bias=False), torch.nn.Linear(512, 1)
    torch.nn.init.normal_(base.weight, 0, 0.04, torch.Generator().manual_seed(0))
    model = torch.nn.Sequential(base.requires_grad_(False), adapter)
    optimizer = torch.optim.Adam(model.parameters(), trial.params["x"])
    trial.track(model=model, optimizer=optimizer)
    for step in trial.steps():
        meddle(base, step)
        optimizer.zero_grad()
        (loss := model(torch.randn(2, 512)).square().mean()).backward()
        optimizer.step()
        trial.report(loss=loss)


@pytest.mark.parametrize("url", [None, "memory://frozen"], ids=["disk", "object store"])
def test_a_checkpoint_costs_only_what_was_trained(tmp_path, url):
    paused = assert_pauses_change_nothing(tmp_path, adapted, url=url)
    assert paused.saved["checkpoint"]["size"] < BASE_BYTES / 20
    assert paused.states()["model"]["0.weight"].shape == (512, 512)


def test_trials_share_one_copy(tmp_path):
    run = Run(tmp_path, adapted).pausing()
    run.number, run.saved, run.params = 1, None, {"x": 0.5}
    run.straight()
    stored = (run.folder / "checkpoints").rglob("*")
    assert BASE_BYTES < sum(p.stat().st_size for p in stored if p.is_file()) < 1.3 * BASE_BYTES


@pytest.mark.parametrize(
    "meddle",
    [
        lambda base, step: base.weight.data.mul_(0.9),
        lambda base, step: base.weight.detach().numpy().__setitem__((0, 0), step),
        lambda base, step: step == 2 and base.weight.copy_(base.weight.flip(0)),
        lambda base, step: step == 2 and base.requires_grad_(True),
    ],
    ids=["as an average", "through numpy", "permuted", "unfrozen"],
)
def test_frozen_weights_that_change_after_all_are_saved_as_they_are(tmp_path, meddle):
    assert_pauses_change_nothing(tmp_path, lambda trial: adapted(trial, meddle))
