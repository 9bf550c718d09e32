import os
import struct

import pytest
import torch
from local import Local, cache
from postgres import need

from rungway.spec.recipes import OPTIMIZERS
from rungway.trainers.common.errors import LoadError
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.supervised.datasets import DEBIAN_FASHION_MNIST, read_built_in


def recipe(folder, params, max_steps=3, **options):
    trial = {"recipe": {"model": "mlp", "data": "digits"} | options}
    return Local(folder, params=params, trial=trial, metric="val_loss", max_steps=max_steps)


@pytest.mark.parametrize(
    ("options", "params"),
    [({}, {"optimizer": name, "lr": 0.01, "momentum": 0.9, "dropout": 0.2}) for name in OPTIMIZERS]
    + [
        ({"model": "lenet"}, {"lr": 0.005, "dropout": 0.2}),
        ({"model": "resnet"}, {"depth": 8, "width": 4, "lr": 0.01}),
        ({"precision": "float64"}, {}),
        ({"precision": "bfloat16"}, {}),
    ],
)
def test_it_learns_and_a_pause_changes_no_number(tmp_path, options, params):
    local = recipe(tmp_path, params, **options)
    straight = local.train(3)
    local.forget()
    assert local.train(1, 2, 3) == straight
    assert straight[3]["train_loss"] < straight[1]["train_loss"]


def test_the_winner_loads_with_plain_torch_and_scores_what_was_reported(tmp_path):
    params = {"width": 32, "lr": 0.01}
    local = recipe(tmp_path, params)
    reported = local.train(3)[3]["val_accuracy"]
    model = build_model("mlp", params, (1, 8, 8), 10).eval()
    model.load_state_dict(torch.load(local.checkpoint / "model.pt"))
    images, labels = read_built_in("digits", None, cache(tmp_path))(22, {})[1][:]
    assert reported == (model(images).argmax(1) == labels).sum().item() / len(labels) > 0.8


def test_the_users_own_model_and_data(tmp_path, monkeypatch):
    (tmp_path / "own_nets.py").write_text(
        "import torch\n"
        "def build(params): return torch.nn.Linear(3, 1)\n"
        "def load(params):\n"
        "    rows = [(x, x.sum()) for x in torch.randn(100, 3, dtype=torch.float64)]\n"
        "    return torch.utils.data.random_split(rows, [70, 30])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = {"model": "own_nets:build", "data": "own_nets:load", "loss": "mse"}
    local = recipe(tmp_path, {"optimizer": "sgd", "lr": 0.1, "batch_size": 8}, **options)
    straight = local.train(3)
    local.forget()
    assert local.train(1, 3) == straight
    assert straight[3].keys() == {"train_loss", "val_loss"} and straight[3]["val_loss"] < 0.01


def test_an_exploding_model_diverges_even_when_accuracy_is_the_metric(tmp_path):
    trial = {"recipe": {"model": "mlp", "data": "digits"}}
    local = Local(
        tmp_path, params={"optimizer": "sgd", "lr": 1e20}, trial=trial, metric="val_accuracy"
    )
    local.train(9)
    assert local.outcomes == ["diverged"]


def test_fashion_mnist_from_debian(tmp_path):
    need(os.path.isdir(DEBIAN_FASHION_MNIST), "dataset-fashion-mnist")
    local = recipe(tmp_path, {"width": 32}, max_steps=1, data="fashion-mnist")
    assert local.train(1)[1]["val_accuracy"] > 0.7


def test_fashion_mnist_from_a_folder(tmp_path):
    with pytest.raises(LoadError, match=r"trial\.recipe\.data_dir"):
        read_built_in("fashion-mnist", str(tmp_path), cache(tmp_path))
    images = struct.pack(">4I", 0x803, 6, 2, 2) + bytes([255] * 24)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(images)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(
        struct.pack(">2I", 0x801, 6) + bytes(range(6))
    )
    training, validation = read_built_in("fashion-mnist", str(tmp_path), cache(tmp_path))(0, {})
    assert torch.equal(training[:][0], torch.ones(5, 1, 2, 2))
    assert sorted(training[:][1].tolist() + validation[:][1].tolist()) == list(range(6))
