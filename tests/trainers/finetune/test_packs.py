"""Adapters that share a base's passes are ordinary trials."""

import adapter_packs
import packing
import peft
import pytest
import torch
from adapter_packs import SPACE, TARGETS, assert_as_peft, curves, search
from packing import choice

from rungway.trainers.packs import adapters
from rungway.trainers.packs.adapter_costs import PassCosts
from rungway.trainers.recipes.finetune import shared_base

slow = pytest.mark.slow
patient_packs, searches = packing.patient_packs, packing.searches

passes, seeds = adapter_packs.passes, adapter_packs.seeds


@pytest.mark.parametrize(
    ("kind", "rows", "space"),
    [
        ("llama", "chats", TARGETS),
        pytest.param("gpt2", "text", {"lora_alpha": choice(1, 9)}, marks=slow),
        pytest.param("bert", "labels", {}, marks=slow),
    ],
)
def test_adapters_that_differ_share_passes_and_get_pefts_losses(
    searches, passes, seeds, kind, rows, space
):
    ended = search(searches, SPACE | space, kind, rows)
    assert ended["packing"] == "up to 4 adapters on a worker's base"
    assert any(len(ranks) == 4 and len(set(ranks)) > 1 for ranks in passes)
    assert_as_peft(searches, ended, seeds)


@slow
def test_they_join_and_leave_under_asha(searches, passes, seeds, monkeypatch):
    monkeypatch.setitem(shared_base._PASS_TOKENS, "cpu", 40)
    ended = search(searches, scheduler="asha", limits={"trials": 9}, pack=3)
    records = searches.records(ended)
    assert {record["step"] for record in records} == {1, 3} and max(map(len, passes)) > 1
    assert any(len(record["attempts"]) > 1 for record in records)
    assert_as_peft(searches, ended, seeds)


@slow
def test_dropout_and_a_neighbour_that_diverges_or_fails_change_nothing(searches):
    space = SPACE | {"lora_dropout": 0.3, "lr": choice(0.01, 1e200), "lora_rank": choice(2, 0)}
    first = [{"lr": 0.01, "lora_rank": 2}, {"lr": 1e200, "lora_rank": 2}, {"lora_rank": 0}]
    keys = {"try_first": [*first, first[0] | {"batch_size": 3}], "limits": {"trials": 4}}
    keys["options"] = {"metrics": "finetuning:count_rows"}
    packed, alone = (searches.records(search(searches, space, pack=n, **keys)) for n in (4, False))
    assert [record["state"] for record in packed] == [
        "completed",
        "diverged",
        "failed",
        "completed",
    ]
    for at in (0, 3):
        one, other = (
            dict(peft.load_peft_weights(side[at]["checkpoint_url"])) for side in (packed, alone)
        )
        torch.testing.assert_close(one, other, rtol=0, atol=1e-6)
        assert packed[at]["history"][-1]["metrics"]["rows"] == 3


@slow
def test_a_population_mutates_in_a_pack(searches, passes):
    space = SPACE | TARGETS | {"lora_alpha": {"type": "int", "low": 2, "high": 20}}
    mutate = ["lr", "batch_size", "lora_alpha", "lr_schedule"]
    scheduler = {"name": "pbt", "population": 4, "interval": 1, "mutate": mutate}
    ended = search(searches, space, scheduler=scheduler, limits={}, max_steps=4)
    clones = [record for record in searches.records(ended) if record["parent"] is not None]
    assert curves(searches, ended) and clones and max(map(len, passes)) > 2
    for record in searches.records(ended):
        if record["state"] == "completed":
            assert torch.load(f"{record['checkpoint_url']}/progress.pt")["examples"] == 22


@slow
@pytest.mark.parametrize(
    ("costs", "memory", "said"),
    [
        (PassCosts(1, 0, 0.01), 1e9, "up to 22 adapters on a worker's base, which measured 4.3"),
        (PassCosts(1, 0, 0.01), 7e5, "up to 2 adapters"),
        (PassCosts(1, 0, 0.01), 1e3, "off, as memory holds no more"),
        (PassCosts(0.01, 0, 0.01), 1e9, "off, as sharing the base's passes measured only 1.0"),
    ],
)
def test_auto_follows_its_measurement_and_the_memory(searches, monkeypatch, costs, memory, said):
    measure = adapters.measure_costs

    def rigged(*arguments):
        assert measure(*arguments).seconds(1, 8) > 0
        return costs

    monkeypatch.setattr(adapters, "measure_costs", rigged)
    monkeypatch.setattr(adapters, "free_memory", lambda resources: memory)
    ended = search(searches, {"lr": SPACE["lr"], "batch_size": 2}, pack="auto", max_steps=1)
    assert ended["packing"].startswith(said) and ended["counts"]["completed"] == 5
    assert (searches.latest.most_held > 1) == said.startswith("up")


@slow
def test_a_model_that_mixes_neighbouring_tokens_is_not_packed(searches, passes):
    ended = search(searches, kind="lfm2", limits={"trials": 2})
    assert ended["packing"].startswith("off: adapters cannot share")
    assert set(map(len, passes)) == {1} and ended["counts"]["completed"] == 2
