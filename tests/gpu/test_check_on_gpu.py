"""`rungway check` on a GPU lets noise pass, and still finds what a pause loses."""

import math
import os
import sys
from unittest import mock

import numpy
import pretend_gpu
import pytest
import torch
from specs import spec

from rungway.cli.specs import job_for
from rungway.trainers.check.differences import distance
from rungway.trainers.check.session import CheckFailed, CheckSession, CheckTarget
from rungway.trainers.check.verdict import CheckRequest, check

SAME = "same numbers after a pause"

# The bias before the BatchNorm gets only noise as its gradient, and Adam makes full steps of that.
TRAINING = """
import itertools, os, torch
from torch import nn

jobs, kernels = itertools.count(), torch.Generator()

def main(trial):
    job = next(jobs)
    kernels.manual_seed(SEED * 100 + job)
    def noisy(tensor):
        return tensor + NOISE * torch.randn(tensor.shape, generator=kernels).to(tensor.device)

    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    trial.track(model=model, **TRACKED)
    history = []
    for step in trial.steps():
        inputs = torch.randn(16, 4, device=trial.device)
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        for weight in model.parameters():
            weight.grad = noisy(weight.grad)
        optimizer.step()
        history.append(step)
        trial.report(loss=noisy(loss), balance=noisy(loss * 0))
        MORE
"""


def training(seed=0, noise=1e-7, tracked="dict(optimizer=optimizer)", more="pass"):
    blanks = {"SEED": seed, "NOISE": noise, "TRACKED": tracked, "MORE": more}
    code = TRAINING
    for blank, value in blanks.items():
        code = code.replace(blank, str(value))
    return code


@pytest.fixture
def checked(gpu, tmp_path, monkeypatch):
    """Checks some code, with every job in this process, which is many times faster."""
    monkeypatch.setattr(CheckSession, "_train_elsewhere", CheckSession.train_here)
    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(code, gpus=1):
        (tmp_path / "on_a_gpu.py").write_text(code)
        trial = {"function": "on_a_gpu:main"}
        own, job = job_for(spec(trial=trial, max_steps=4, resources={"gpus": gpus}), {"x": 0.5})
        with mock.patch.dict(os.environ):
            return check(CheckTarget(own, None, tmp_path), CheckRequest(job), print)

    yield run
    sys.modules.pop("on_a_gpu", None)


@pytest.mark.parametrize("seed", range(3))
def test_noise_passes(checked, seed):
    assert SAME in checked(training(seed))


def test_a_prediction_that_noise_tips_in_one_run_passes(checked):
    assert SAME in checked(training(more="trial.report(accuracy=0.5 + (job == 2) / 100)"))


@pytest.mark.parametrize("noise", [1e-7, 1e-4])
def test_an_untracked_optimizer_fails(checked, noise):
    code = training(noise=0, tracked={}, more=f"trial.report(loss=loss + {noise} * job)")
    with pytest.raises(CheckFailed, match=r"loss is .* after a pause(.|\n)*Not saved:.*optimizer"):
        checked(code)


def test_a_lost_variable_fails_among_noisy_weights(checked):
    with pytest.raises(CheckFailed, match=r"seen is 2\.0 when trained straight"):
        checked(training(more="trial.report(seen=len(history))"))


def test_files_are_compared_if_the_device_gives_the_same_numbers(checked):
    more = "(trial.checkpoint_dir / 'log').write_text(str(history))"
    with pytest.raises(CheckFailed, match="These files differ after a pause: log"):
        checked(training(noise=0, more=more))


@pytest.mark.parametrize("gpu", ["pretend"], indirect=True)
@pytest.mark.parametrize(
    ("visible", "gpus", "seen"), [(None, 1, "0"), (None, 2, "0,1"), ("5,3,1", 0.5, "5")]
)
def test_it_sees_only_the_devices_asked_for(checked, monkeypatch, visible, gpus, seen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    more = f"assert os.environ['CUDA_VISIBLE_DEVICES'] == {seen!r}"
    assert SAME in checked(training(noise=0, more=more), gpus)


@pytest.mark.parametrize("gpu", ["pretend"], indirect=True)
def test_it_holds_a_trial_to_its_share_of_the_memory(checked):
    code = training(more="torch.empty(2**26, device='cuda')")
    with pytest.raises(CheckFailed, match="out of memory"):
        checked(code, gpus=0.01)


def test_distance_allows_for_rounding_and_for_nothing_else():
    weights = torch.tensor([5.0, 0.0, math.inf, math.nan])
    assert 0 < distance(weights, weights + 4e-6) < 1e-5
    assert 0 < distance(weights.numpy(), weights.numpy() + numpy.float32(4e-6)) < 1e-5
    assert 0 < distance(torch.ones(2).bfloat16(), torch.tensor([1, 1.005]).bfloat16()) < 1e-9
    assert distance(weights, weights + 0.01) > 1e-3
    assert distance(weights, weights.nan_to_num()) == math.inf
    assert distance({"count": torch.tensor(10**6)}, {"count": torch.tensor(10**6 + 1)}) == math.inf


@pytest.mark.slow
def test_the_command_resumes_in_new_processes(live):
    code = training(noise=0, more="assert torch.cuda.device_count() == 1")
    variables = pretend_gpu.environment() | {"CUDA_VISIBLE_DEVICES": "0,1"}
    project = live.project(code, max_steps=2, resources={"gpus": 1})
    assert SAME in live.cli("check", project, "--params", '{"x": 0.5}', **variables).stdout
