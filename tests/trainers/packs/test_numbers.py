"""A member's numbers are those of its unpacked run."""

import pytest
import torch
from local import Local
from packing import assert_close, choice, recipe
from torch.fx.experimental.proxy_tensor import make_fx

from rungway.search.seeds import derive_seed
from rungway.spec.recipes import OPTIMIZERS
from rungway.trainers.packs import fusing, graphs
from rungway.trainers.packs.dropout import (
    DropoutCall,
    DropoutNoise,
    MemberDropout,
    limits_and_scales,
)
from rungway.trainers.packs.stack import Stack

SETTINGS = {
    "momentum": choice(0, 0.5, 0.9),
    "weight_decay": choice(0, 0.1),
    "lr_schedule": choice("constant", "cosine"),
    "warmup_steps": choice(0, 0.5),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_has_its_own_settings(searches, fused, optimizer):
    searches.assert_as_unpacked(SETTINGS | {"optimizer": optimizer, "clip_norm": choice(0.1, 9)})
    assert max(fused) == 4


@pytest.mark.parametrize(
    ("options", "space"),
    [
        ({"model": "lenet", "augment": ["flip", "crop"]}, {"width": 4}),
        ({"model": "resnet"}, {"depth": 8, "width": 2}),
        ({"model": "transformer", "data": "packed_nets:tokens"}, {"width": 8, "depth": 1}),
        ({"model": "mlp", "data": "packed_nets:numbers", "loss": "mse"}, {"width": 4}),
        ({"data": "packed_nets:numbers", "loss": "packed_nets:huber"}, {}),
        ({}, {"trait": "odd weights", "weight_decay": 0.1}),
        ({}, {"trait": "views"}),
        ({}, {"trait": "averages"}),
        ({"model": "packed_nets:padded", "data": "packed_nets:tokens"}, {}),
    ],
    ids=str,
)
def test_models_fuse_unchanged(searches, fused, options, space):
    space = space | {"optimizer": "sgd", "momentum": 0.5}
    packed = searches.assert_as_unpacked(space, trial=recipe(**options), limits={"trials": 3})
    assert max(fused, default=0) == 3, packed["packing"]


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.07)])
def test_lower_precisions_differ_by_rounding(searches, fused, precision, tolerance):
    trial = recipe(precision=precision, data="packed_nets:numbers", loss="packed_nets:huber")
    searches.assert_as_unpacked({"optimizer": "sgd"}, tolerance, trial=trial)
    assert max(fused) == 4


@pytest.mark.parametrize(
    "differences",
    [
        {"scale": choice(1, 2)},
        {"shift": choice(0, 1), "trait": choice("plain", "shifts")},
        {"trait": choice("plain", "freezes", "thaws")},
        {"batch_size": choice(8, 16)},
        {"optimizer": choice("sgd", "adam")},
        {"trait": choice("plain", "counts", "noisy", "branches", "reverses", "hooked")},
    ],
    ids=str,
)
def test_models_with_equal_weights_that_compute_otherwise_are_kept_apart(searches, differences):
    space, limits = {"trait": "plain"} | differences, {"trials": 16}
    searches.assert_as_unpacked(space, pack=16, limits=limits, try_first={"trait": "plain"})


def test_trials_that_would_share_a_global_setting_are_not_packed(searches):
    trial = recipe(model="packed_nets:sets_smoothing", loss="packed_nets:smoothed")
    ended = searches.assert_as_unpacked({"smoothing": choice(0, 0.1, 0.2)}, trial=trial)
    assert ended["packing"].startswith("off, as building a trial changes packed_nets.SETTINGS")


def test_verification_catches_a_rule_that_is_right_only_in_the_first_row(searches, monkeypatch):
    monkeypatch.setattr(fusing.FusedOps, "__torch_function__", lambda _, f, __, a, k={}: f(*a, **k))
    ended = searches.run(trial=recipe(model="packed_nets:padded", data="packed_nets:tokens"))
    assert "its numbers differ under torch's vmap" in ended["packing"]


def test_promotions_change_no_number_and_need_no_file(searches, fused, monkeypatch):
    changes = {"max_steps": 4, "limits": {"trials": 12}}
    whole = searches.unpacked(SETTINGS, **changes)
    monkeypatch.setattr(searches.harness.storage, "reading", None)
    for pauses in (True, False):
        scheduler = {"name": "asha", "eta": 2, "pause": pauses}
        numbers = searches.numbers(searches.run(SETTINGS, scheduler=scheduler, **changes))
        assert {len(own) for own in numbers.values()} == {1, 2, 4 + 2}
        assert_close(
            numbers, {n: {key: whole[n][key] for key in own} for n, own in numbers.items()}
        )
    assert max(fused) == 4


def test_clones_train_on_from_their_parents_at_their_own_settings(searches, tmp_path, monkeypatch):
    monkeypatch.setattr(searches.harness.storage, "reading", None)
    scheduler = {"name": "pbt", "population": 4, "interval": 1, "mutate": ["lr", "momentum"]}
    space = {"optimizer": "rmsprop", "momentum": choice(0, 0.5)}
    ended = searches.run(space, scheduler=scheduler, limits={}, max_steps=5)
    clones = [record for record in searches.records(ended) if record["parent"]]
    assert clones and searches.latest.most_held == 4
    for clone in clones:
        line = searches.harness.views.lineage(clone["id"], 100)["items"]
        spec = {"trial": recipe(), "metric": "val_loss", "max_steps": 5, "limits": {}}
        local = Local(
            tmp_path / clone["id"], scheduler=scheduler, space=ended["spec"]["space"], **spec
        )
        local.seeds = derive_seed(0, "trial", line[0]["number"]), derive_seed(0, "data")
        for ancestor in line:
            local.clone(**ancestor["params"])
            local.train(ancestor["end_step"])
        assert_close(clone["metrics"], local.metrics[clone["step"]])


def test_one_that_diverges_or_fails_touches_no_other(searches):
    wishes = [{}, {"lr": 1e300}, {"trait": "refuses"}]
    wishes = [{"lr": 0.01, "trait": "plain"} | wish for wish in wishes]
    space = {"optimizer": "sgd", "weight_decay": 0.1, "lr": choice(0.01, 0.02, 0.03, 1e300)}
    changes = {"try_first": wishes, "forbid": "trait == 'refuses' and lr != 0.01"}
    space["trait"] = choice("plain", "refuses")
    packed = searches.run(space, **changes)
    records, numbers = searches.records(packed), searches.numbers(packed)
    assert [r["state"] for r in records] == ["completed", "diverged", "failed", *["completed"] * 2]
    assert "ValueError: no such model" in records[2]["error"]
    unpacked = searches.unpacked(space, **changes)
    assert_close(*([each[n] for n in (0, 3, 4)] for each in (numbers, unpacked)))


def test_dropout_owes_nothing_to_the_other_members(searches, fused):
    space = {"dropout": choice(0, 0.2, 0.6)}
    wide, narrow = (searches.run(space, pack=size) for size in (6, 2))
    assert set(fused) == {6, 2}
    assert_close(numbers := searches.numbers(wide), searches.numbers(narrow))
    without = searches.unpacked(space | {"dropout": choice(0, 1e-300, 2e-300)})
    for record in searches.records(wide):
        gap = (
            numbers[record["number"]][1]["train_loss"] - without[record["number"]][1]["train_loss"]
        )
        assert (abs(gap) > 1e-6) == (record["params"]["dropout"] > 0)


def test_dropout_drops_at_each_members_rate_and_independently():
    rates, noise = [0, 0.1, 0.5, 0.9, 1], DropoutNoise()
    limits, scales = limits_and_scales([[rate] * 2 for rate in rates])
    keys = torch.randint(-(2**31), 2**31, (200,), generator=torch.Generator().manual_seed(0)).int()
    call = DropoutCall(torch.ones(400), 0, True, False, (400,))
    for rate, *own in zip(rates, limits, scales, strict=True):
        passes = [MemberDropout(noise, [True] * 2, key, *own) for key in keys]
        first, second = (torch.stack([each.apply(call) for each in passes]) for _ in range(2))
        assert first.mean() == pytest.approx(float(rate < 1), abs=0.04)
        first, second = (first == 0).float(), (second == 0).float()
        assert (first.mean(0) - rate).abs().max() < 0.15 > (first.mean(1) - rate).abs().max()
        for other in (second, first.roll(1, 0), first.roll(1, 1)):
            assert (first * other).mean() == pytest.approx(rate**2, abs=0.01)


def test_a_recorded_step_can_be_replayed_with_spare_rows(searches, monkeypatch):
    """As on a GPU, with a trace in a graph's place: neither runs the step's Python again."""
    captured, rows_for = [], graphs.rows_for

    def capture(_, step, fixed):
        captured.append(step)
        traces = []

        def replay():  # Tracing runs the step, which capturing does not.
            return traces[0](*fixed) if traces else traces.append(make_fx(step)(*fixed))

        return replay

    space = SETTINGS | {"dropout": choice(0.1, 0.3), "clip_norm": 1}
    changes = {"pack": 9, "limits": {"trials": 18}, "max_steps": 2}
    eager = searches.numbers(searches.run(space, **changes))
    monkeypatch.setattr(Stack, "_new_graphs", lambda _: graphs.CudaGraphs(torch.device("cuda")))
    monkeypatch.setattr(graphs.CudaGraphs, "_capture", capture)
    monkeypatch.setattr(graphs, "rows_for", lambda n, _: rows_for(n, torch.device("cuda")))
    assert graphs.rows_for(9, None) == 10
    assert_close(searches.numbers(searches.run(space, **changes)), eager)
    assert len(captured) == 4, "one for each size of batch, whoever comes and goes"

    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs.CudaGraphs, "_capture", refuse)
    assert_close(searches.numbers(searches.run(space, **changes)), eager)
