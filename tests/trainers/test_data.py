"""Text and image folders, with the models, schedules and clipping that go with them."""

import math

import pytest
import torch
from local import Local, cache
from PIL import Image

from rungway.trainers.common.errors import LoadError
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.supervised.datasets import read_built_in
from rungway.trainers.recipes.supervised.optimization import rate_factor

TEXT = "the café sat on the mat\n" * 200


def recipe(folder, params, max_steps=3, **options):
    return Local(
        folder, params=params, trial={"recipe": options}, metric="val_loss", max_steps=max_steps
    )


@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_a_language_model_learns_a_text_and_a_pause_changes_no_number(tmp_path, model):
    (tmp_path / "text").write_text(TEXT)
    params = {"width": 32, "depth": 1, "context": 16, "batch_size": 16, "lr": 0.02, "dropout": 0.1}
    params |= {"clip_norm": 1, "lr_schedule": "cosine", "warmup_steps": 0.5}
    local = recipe(tmp_path, params, model=model, data="text", data_file=str(tmp_path / "text"))
    straight = local.train(3)
    local.forget()
    assert local.train(1, 2, 3) == straight
    assert straight[3]["val_accuracy"] > 0.8


@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_a_language_model_cannot_see_ahead(model):
    network, tokens = build_model(model, {"width": 8}, (6,), 11).eval(), torch.arange(6)[None]
    changed = network(tokens) != network(tokens.where(tokens != 4, 0))
    assert changed.any(1)[0].tolist() == [False] * 4 + [True] * 2


def test_a_text_reads_alike_however_it_was_saved(tmp_path):
    def read(content):
        (tmp_path / "text").write_bytes(content)
        own = cache(tmp_path, experiment=str(content))
        return read_built_in("text", str(tmp_path / "text"), own)(0, {"context": 8})[0].tensors[0]

    assert read(TEXT.replace("\n", "\r\n").encode("utf-8-sig")).equal(read(TEXT.encode()))
    for content in (TEXT.encode("latin-1"), TEXT.encode("utf-16"), "a b".encode("utf-16-le")):
        with pytest.raises(LoadError, match="save it as UTF-8"):
            read(content)
    with pytest.raises(ValueError, match="a context of 8 needs 90"):
        read(b"too short")


def paint(folder, count):
    for name, colour in (("red", (250, 0, 0)), ("blue", (0, 0, 250))):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            kind, suffix = [("RGB", "JPG"), ("RGBA", "png"), ("P", "gif")][number % 3]
            image = Image.new("RGB", (20 + number, 30), colour).convert(kind)
            image.save(folder / name / f"{number}.{suffix}")
        for clutter in ("._0.jpg", ".DS_Store", "notes.txt"):
            (folder / name / clutter).write_text("no image")
    (folder / ".ipynb_checkpoints").mkdir()


def test_alexnet_learns_an_image_folder(tmp_path):
    paint(tmp_path / "images", 10)
    params = {"width": 8, "image_size": 16, "batch_size": 4, "lr": 0.001, "dropout": 0}
    options = {"model": "alexnet", "data": "image-folder", "data_dir": str(tmp_path / "images")}
    assert recipe(tmp_path, params, 8, **options).train(8)[8]["val_accuracy"] == 1


@pytest.mark.parametrize("side", [8, 63, 64, 224])
def test_alexnet_fits_any_image(side):
    model = build_model("alexnet", {"width": 1}, (3, side, side + 5), 7)
    assert model(torch.zeros(1, 3, side, side + 5)).shape == (1, 7)


def test_an_image_folder_may_bring_its_own_split_and_names_a_bad_file(tmp_path):
    paint(tmp_path / "train", 3)
    paint(tmp_path / "val", 2)
    training, validation = read_built_in("image-folder", str(tmp_path), cache(tmp_path))(0, {})
    assert (len(training), len(validation), training.classes) == (6, 4, ["blue", "red"])
    (tmp_path / "val/red/broken.png").write_text("no image")
    with pytest.raises(ValueError, match=r"broken\.png"):
        read_built_in("image-folder", str(tmp_path), cache(tmp_path))(1, {})
    with pytest.raises(LoadError, match="two or more classes"):
        read_built_in("image-folder", str(tmp_path / "train/red"), cache(tmp_path))


@pytest.mark.parametrize(
    ("name", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, (1 + math.sqrt(0.5)) / 2, 0.5, (1 - math.sqrt(0.5)) / 2]),
        ("step", [0.5, 1, 1, 1, 0.1, 0.01]),
    ],
)
def test_learning_rate_schedules(name, factors):
    params = {"lr_schedule": name, "warmup_steps": 2}
    assert [rate_factor(params, 6, step, step + 1) for step in range(6)] == pytest.approx(factors)


def test_clipping_bounds_how_far_the_weights_move(tmp_path):
    def loss(**params):
        return recipe(tmp_path / str(params), params, model="mlp", data="digits").train(1)[1][
            "val_loss"
        ]

    sgd = {"optimizer": "sgd", "lr": 0.5}
    assert loss(**sgd, clip_norm=1e-9) == pytest.approx(loss(optimizer="sgd", lr=0)) != loss(**sgd)
