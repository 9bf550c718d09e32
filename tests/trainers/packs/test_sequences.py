"""Packs on logits with their classes last, and on recipes that they cannot fuse."""

import pytest
from packing import recipe

SQUARE = {"model": "text_recipes:Tagger", "data": "text_recipes:square"}


def test_logits_with_their_classes_last_are_fused(searches, fused):
    searches.assert_as_unpacked(trial=recipe(**SQUARE), max_steps=2)
    assert max(fused) > 1


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"data": "text_recipes:square_dicts"}, "dict batches or `collate`"),
        ({"metrics": "text_recipes:whole_set"}, "`metrics`"),
        pytest.param({"model": "text_recipes:Wrapped"}, "not one tensor", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_fused_trains_alone_and_says_why(searches, fused, keys, reason):
    experiment = searches.run(trial=recipe(**SQUARE | keys), max_steps=1, limits={"trials": 3})
    assert reason in experiment["packing"] and not fused
    assert [record["state"] for record in searches.records(experiment)] == ["completed"] * 3
