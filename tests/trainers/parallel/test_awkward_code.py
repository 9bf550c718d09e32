"""Hand-written models and losses are trained exactly, or refused with the line at fault."""

import functools

import awkward
import pytest
import torch
from architectures import Architecture, Training, sgd, train_together

from rungway.trainers.parallel.hybrid import plan_for
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.task import BatchLoss, Epoch, Task

pytestmark = pytest.mark.slow

CODE = awkward.MODELS | awkward.LOSSES
LAYOUTS = {
    "data": {"data": 2, "microbatches": 2, "recompute": True},
    "layer": {"layer": 2},
    "interleaved": {"layer": 2, "microbatches": 2, "schedule": "interleaved"},
}
_SPLITS_AND_CUTS = (
    *("HookedFeatures", "KeptInABlock", "KeptForTheLoss", "InPlace", "FillsATensor"),
    *("CustomFunction", "PartlyFrozen", "Checkpointed", "GivesADataclass", "TimeFirstInside"),
    *("SharedBlock", "HoldsALock", "Guarded", "NeverDropsLayers", "ListsOnlyItsTrunk"),
    *("PassesPairs", "OneSampleFirst"),
)
_SPLITS = (
    *("StaleView", "Routed", "WeightsInTheLoss", "selected_mean", "masked_mean", "mean_by_lengths"),
    *("mean_of_sequences", "shifted", "shifted_left", "weighted_classes", "ignoring_zero"),
    "sum_and_count",
)
_CUTS = ("StaleView", "BranchesOnTheBatch", "TimeFirstBatches", "summed", "with_a_faint_product")
EXACT = [
    *((name, "interleaved", None) for name in _SPLITS_AND_CUTS),
    *((name, "data", None) for name in (*_SPLITS_AND_CUTS, *_SPLITS)),
    *((name, "layer", None) for name in _CUTS),
    ("KeptForTheLoss", "interleaved", "predict"),
    ("sum_and_count", "data", "predict"),
    ("masked_mean", "data", "evaluate"),
]
# The first batch cannot show these faults, and the batch that does is refused before its update.
LATE = {
    ("MixesAfterOneSample", "data", None): "`cumsum` at awkward.py.* mixes the samples",
    ("mixed_means", "data", None): r"not the mean.* awkward.py:\d+, `return token_loss",
}


def training(name, layout, first_call):
    return Training(CODE[name], LAYOUTS[layout], first_call=first_call)


@functools.cache
def results():
    cases = [*EXACT, *LATE]
    return dict(zip(cases, train_together([training(*case) for case in cases]), strict=True))


@pytest.mark.parametrize("case", EXACT, ids=str)
def test_it_is_exact(case):
    training(*case).assert_exact(results()[case])


@pytest.mark.parametrize("case", LATE, ids=str)
def test_a_fault_that_a_later_batch_shows_is_refused_on_every_rank(case):
    for outcome in results()[case]:
        with pytest.raises(LayoutError, match=LATE[case]):
            raise outcome


@pytest.mark.parametrize(
    ("name", "layout", "cause", "remedy"),
    [
        ("StaleView", "interleaved", r"`x.mul_\(2\)` writes to a tensor", "data"),
        ("TimeFirstBatches", "data", r"cumsum\(0\)` mixes the samples", "layer"),
        ("BranchesOnTheBatch", "data", "> 2.5:` branches on a number", "layer"),
        ("SkipsOnTheInput", "data", "> 10:` branches on a number", "layer"),
        ("DropsLayers", "layer", "torch.rand.* is skipped at random", "data"),
        ("DropsLayersOnTheHost", "layer", "random.random.* is skipped at random", "data"),
        ("WeightsInTheLoss", "layer", "`return token_loss.* uses a weight", "data"),
        ("summed", "data", "not the mean.*`def summed", "layer"),
        ("random_sum", "data", "not the mean.*`def random_sum", "layer"),
        ("root_of_a_mean", "data", "not the mean.*`def root_of_a_mean", "layer"),
        ("with_a_faint_product", "data", "not the mean.*1e-6", "layer"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_it_is_refused_with_its_line_and_a_layout_that_would_work(name, layout, cause, remedy):
    model, batches = Training(CODE[name]).build()
    task = Task(BatchLoss(CODE[name].loss), sgd, torch.device("cpu"))
    with pytest.raises(LayoutError, match=f"{cause}.*{remedy}: 2}}` would work") as refusal:
        plan_for(model, Layout.of(LAYOUTS[layout], 2), task, Epoch.of(batches[0]))
    assert "awkward.py:" in str(refusal.value)


def test_a_checkpoint_around_several_nodes_draws_the_same_masks_again():
    parts = Architecture(awkward.DropsOutInACheckpoint, awkward.sequences, awkward.token_loss)
    first, second = Training(parts, LAYOUTS["layer"]).split()
    assert first["losses"] == second["losses"]
