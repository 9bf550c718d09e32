"""A base that is split over ranks trains as on one, and its checkpoints are the same."""

import pytest
import ranks
import torch
from finetuning import assert_same_losses, settings, trainer_for
from finetuning_on_ranks import moving_between_layouts
from pausing import Run

LAYOUTS = [
    {"layer": 2, "microbatches": 2},
    {"tensor": 2},
    {"data": 2, "shard_weights": True, "recompute": True},
    "auto",
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rows"), [("llama", "completions"), ("bert", "labels")])
def test_a_trial_moves_between_layouts_and_gets_the_losses_of_one_rank(tmp_path, kind, rows):
    options = {"metrics": "finetuning:count_rows"} if kind == "llama" else {}
    keys = settings(tmp_path, kind, rows, **options) | {"max_steps": 7}
    keys["params"] = {"lr": 0.003, "batch_size": 3, "clip_norm": 1, "lora_rank": 2}
    trainer = trainer_for(tmp_path, {key: keys[key] for key in keys.keys() - {"params"}})
    straight = Run(tmp_path, trainer, **keys).straight()
    moved = Run(tmp_path, trainer, url=str(tmp_path), **keys).train(1)
    arguments = (tmp_path, keys, LAYOUTS, moved.folder.name, moved.saved)
    moved.saved, metrics = ranks.on_ranks(2, moving_between_layouts, *arguments)[0]
    assert sorted(metrics) == [2, 3, 4, 5, 6]
    moved.starts += [0] * len(LAYOUTS)
    moved.straight()
    assert_same_losses(moved.metrics | metrics, straight.metrics)
    torch.testing.assert_close(moved.states(), straight.states(), rtol=1e-3, atol=1e-6)
