"""`trial.base_model` loads once, and no trial passes anything on through it."""

import pytest
import torch
from local import Local, cache
from torch import nn

from rungway.trainers.data.models import KeptModel


def load(calls, width=4):
    with open(calls, "a") as file:
        file.write("x")
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 4, False))
    model.tied = model[0].weight
    return model


def wraps(model):
    model[0] = nn.Sequential(model[0], nn.Tanh())
    model[2].register_forward_hook(lambda *arguments: arguments[-1] + 1)
    model.requires_grad_(False).half()


def runs(model):
    model(torch.randn(3, 4, device=model.tied.device)).sum().backward()


def merges(model):
    model[2].weight.data[1, 1] += 1e-3


def trains(model):
    runs(model)
    torch.optim.SGD(model.parameters(), 0.1).step()


def check_in_turn(folder, gpus):
    outputs, harms = [], [wraps, runs, merges, trains, runs]

    def main(trial):
        model = trial.base_model(load, str(folder / "calls"))
        assert model.tied is model[0].weight and model.tied.device.type == trial.device
        assert model.training and model.tied.requires_grad and model.tied.grad is None
        outputs.append(model.eval()(torch.ones(1, 4, device=trial.device)).tolist())
        harms[len(outputs) - 1](model.train())
        trial.report(loss=0)

    run = Local(folder, main, max_steps=1, resources={"gpus": gpus})
    run.train(*[1] * len(harms))
    assert run.outcomes == ["completed"] * len(harms), run.error
    assert outputs == outputs[:1] * len(harms)
    return len((folder / "calls").read_text())


def test_every_trial_gets_the_model_as_it_was_loaded(tmp_path):
    assert check_in_turn(tmp_path, gpus=0) == 1


def test_on_a_device_it_is_loaded_again_only_after_a_change(gpu, tmp_path):
    assert check_in_turn(tmp_path, gpus=1) == 3


def test_two_models_of_a_trial_are_apart_and_other_arguments_give_another(tmp_path):
    def main(trial):
        teacher, student = (trial.base_model(load, str(tmp_path / "calls"), 4) for _ in "ab")
        assert teacher[2].weight.equal(student[2].weight)
        merges(student)
        assert not teacher[2].weight.equal(student[2].weight)
        wide = trial.base_model(load, str(tmp_path / "calls"), width=trial.params["width"])
        trial.report(loss=wide[0].out_features)

    run = Local(tmp_path, main, max_steps=1, params={"width": 5})
    assert run.train(1)[1] == {"loss": 5}
    run.params = {"width": 6}
    assert run.train(1)[1] == {"loss": 6} and (tmp_path / "calls").read_text() == "xxx"


@pytest.mark.parametrize(("cap", "loads"), [(None, 1), (10, 2)])
def test_workers_map_one_file_if_it_fits(tmp_path, cap, loads):
    calls = tmp_path / "calls"
    kept = [
        KeptModel(cache(tmp_path, cap), "name", lambda: load(calls), 3, torch.device("cpu"))
        for _ in "ab"
    ]
    one, other, again = kept[0].lend(), kept[1].lend(), kept[1].lend()
    assert len(calls.read_text()) == loads and one.tied.equal(other.tied)
    assert again.tied.data_ptr() == other.tied.data_ptr()
    merges(one)
    assert not kept[0].is_intact() and kept[1].is_intact()


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda trial: trial.base_model(nn.Linear(1, 1)), "takes the function that loads"),
        (lambda trial: trial.base_model(dict), "must be a torch.nn.Module"),
    ],
)
def test_a_wrong_call_is_explained(tmp_path, call, said):
    (run := Local(tmp_path, call)).train(1)
    assert said in run.error
