"""Packs of adapters on a device."""

import adapter_packs
import packing
import pytest
from adapter_packs import SPACE, assert_as_peft, curves, search

from rungway.trainers.recipes.finetune import shared_base

patient_packs, searches = packing.patient_packs, packing.searches
passes, seeds = adapter_packs.passes, adapter_packs.seeds


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rows"), [("mistral", "completions"), ("modernbert", "labels")])
def test_on_a_device_they_get_pefts_losses_and_never_wait_in_an_update(
    gpu, searches, passes, seeds, monkeypatch, kind, rows
):
    update = shared_base.SharedBase.update

    def guarded(*arguments):
        with gpu.no_waits():
            return update(*arguments)

    monkeypatch.setattr(shared_base.SharedBase, "update", guarded)
    keys = {"resources": {"gpus": 1}, "pack": 3, "scheduler": "asha", "limits": {"trials": 3}}
    ended = search(searches, SPACE, kind, rows, **keys)
    trainer = searches.latest.runner.function
    assert trainer.shared.model.device.type == "cuda" and max(map(len, passes)) == 3
    assert_as_peft(searches, ended, seeds)
    noisy = search(searches, SPACE | {"lora_dropout": 0.5}, kind, rows, **keys)
    assert curves(searches, noisy) != curves(searches, ended)
