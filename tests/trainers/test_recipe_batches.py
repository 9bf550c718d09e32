"""The recipe on dicts, padded batches and sequences, with the user's own metrics."""

import pytest
import text_recipes
import torch
from ranks import on_ranks
from specs import spec
from text_recipes import in_a_gang, recipe, trained
from torch.nn.functional import cross_entropy

from rungway.spec.errors import SpecError
from rungway.trainers.common import randomness
from rungway.trainers.recipes.supervised.metrics import joined


def assert_same(one, other, tolerance=1e-10):
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


def winner_and_validation(local, model):
    model.double().eval().load_state_dict(torch.load(local.checkpoint / "model.pt"))
    with randomness.seeded(local.seeds[1]):
        items = text_recipes.sentences({})[1]
    return model, [text_recipes.padded(part) for part in (items[:8], items[8:])]


@pytest.mark.parametrize("collate", ["padded_with_names", "padded_pair"])
def test_padded_batches_score_as_plain_torch_does_and_survive_a_pause(tmp_path, collate):
    local = recipe(tmp_path, collate=collate, metrics="whole_set", metric="median")
    straight = trained(local)
    local.forget()
    assert trained(local, 1, 2) == straight
    model, batches = winner_and_validation(local, text_recipes.Tagger())
    logits = torch.cat([model(b["input_ids"])[b["labels"] >= 0] for b in batches]).detach()
    labels = torch.cat([b["labels"][b["labels"] >= 0] for b in batches])
    losses = cross_entropy(logits, labels, reduction="none")
    expected = {"val_loss": losses.mean(), "mean": losses.mean(), "median": (-losses).median()}
    expected |= {"val_accuracy": (logits.argmax(1) == labels).double().mean(), "samples": 11}
    assert_same({n: straight[2][n] for n in expected}, {n: float(v) for n, v in expected.items()})
    assert straight[2]["train_loss"] < straight[1]["train_loss"]


@pytest.mark.slow
def test_a_causal_models_own_loss_is_used_and_its_accuracy_is_shifted(tmp_path):
    local = recipe(tmp_path, model="llama", collate="padded")
    found = trained(local)[2]
    model, batches = winner_and_validation(local, text_recipes.llama({}))
    counts = [b["labels"][:, 1:] >= 0 for b in batches]
    pairs = list(zip(batches, counts, strict=True))
    logits = torch.cat([model(**b).logits[:, :-1][own] for b, own in pairs]).detach()
    labels = torch.cat([b["labels"][:, 1:][own] for b, own in pairs])
    assert found["val_loss"] == pytest.approx(float(cross_entropy(logits, labels)), abs=1e-6)
    assert found["val_accuracy"] == int((logits.argmax(1) == labels).sum()) / len(labels)


@pytest.mark.parametrize("length", [text_recipes.TOKENS, 4])
def test_classes_may_come_second_or_last_even_with_as_many_positions(tmp_path, length):
    def run(name, **keys):
        return trained(recipe(tmp_path / name, {"length": length}, **keys))

    second = run("second", model="ClassesSecond", data="square")
    assert second[2]["val_loss"] < second[1]["val_loss"] and "val_accuracy" in second[2]
    assert_same(run("last", data="square"), second)
    assert_same(run("dicts", data="square_dicts"), second)
    assert_same(run("dicts second", model="ClassesSecond", data="square_dicts"), second)


@pytest.mark.slow
def test_a_model_output_stands_for_its_logits(tmp_path):
    wrapped = trained(recipe(tmp_path / "a", model="Wrapped", data="square"))
    assert_same(wrapped, trained(recipe(tmp_path / "b", data="square")))


def test_a_tie_that_the_model_cannot_settle_is_not_silent(tmp_path, capsys):
    local = recipe(tmp_path / "dicts", model="FixedLength", data="square_dicts")
    local.train(1)
    assert "set the recipe's `class_dim`" in local.error
    trained(recipe(tmp_path / "pairs", model="FixedLength", data="square"))
    assert "read as (batch, classes, time)" in capsys.readouterr().out
    told = recipe(tmp_path / "told", model="FixedLength", data="square_dicts", class_dim=-1)
    assert_same(trained(told), trained(recipe(tmp_path / "free", data="square")))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "a `collate` function that pads them"),
        ({"collate": "builtins:len"}, "`collate` must return (inputs, targets) or a dict"),
        ({"data": "square", "metrics": "operator:is_"}, "`metrics` must return a dict of numbers"),
        ({"collate": "padded", "model": "gpu_recipes:Kernelled"}, "its `forward` takes (inputs)"),
        ({"collate": "padded", "augment": "flip"}, "`augment` needs items of (image, target)"),
    ],
)
def test_a_mistake_is_named(tmp_path, keys, message):
    local = recipe(tmp_path, **keys)
    local.train(1)
    assert message in local.error


def test_a_diverged_model_is_not_shown_to_the_users_metrics(tmp_path):
    params = {"lr": 1e300, "weight_decay": 1}
    local = recipe(tmp_path, params, data="square", metrics="operator:is_", metric="median")
    local.train(2)
    assert local.outcomes == ["diverged"]


def test_only_the_users_metrics_open_the_specs_metric():
    digits = {"model": "mlp", "data": "digits"}
    assert spec(trial={"recipe": digits | {"metrics": "own:f1"}}, metric="f1").metric == "f1"
    for keys, metric in [
        ({}, "f1"),
        ({"collate": "a:b"}, "val_loss"),
        ({"class_dim": 1}, "val_loss"),
    ]:
        with pytest.raises(SpecError, match=r"does not report it|is for your own"):
            spec(trial={"recipe": digits | keys}, metric=metric)


def test_batches_are_joined_with_padding():
    def batch(length):
        ones = torch.ones(1, length, dtype=torch.int64)
        return {"labels": ones, "input_ids": ones, "text": [str(length)]}

    whole = joined([batch(1), batch(2)], are_targets=True)
    assert whole["labels"].tolist() == [[1, -100], [1, 1]] and whole["text"] == ["1", "2"]
    assert whole["input_ids"].tolist() == [[1, 0], [1, 1]]


@pytest.mark.slow
def test_two_ranks_report_what_one_does(tmp_path):
    data, stages, tensor = {"data": 2}, {"layer": 2, "microbatches": 3}, {"tensor": 2}
    pictures = {"model": "mlp", "data": "gpu_recipes:pictures"}
    recipes = [
        ({"collate": "padded_with_names", "metrics": "whole_set"}, [data, stages, tensor]),
        ({"collate": "padded_pair", "metrics": "whole_set"}, [data, stages]),
        ({"collate": "padded", "loss": "summed"}, [data]),
        ({"data": "square", "metrics": "whole_set"}, [data, stages]),
        ({"data": "square", "model": "Wrapped"}, [data, stages]),
        ({"model": "llama", "collate": "padded", "metrics": "whole_set"}, [data, stages, tensor]),
        (pictures | {"loss": "gpu_recipes:weighted_module"}, [data, stages]),
        (pictures | {"loss": "ignoring"}, [data, stages]),
    ]
    cases = [(layout, keys) for keys, layouts in recipes for layout in layouts]
    results = iter(on_ranks(2, in_a_gang, tmp_path / "gang", cases)[0])
    for number, (keys, layouts) in enumerate(recipes):
        alone = trained(recipe(tmp_path / str(number), **keys))
        tolerance = 1e-5 if keys.get("model") == "llama" else 1e-10  # It casts to float32.
        for layout in layouts:
            found = next(results)
            for step in (1, 2):
                assert found[step] == pytest.approx(alone[step], abs=tolerance), (keys, layout)
