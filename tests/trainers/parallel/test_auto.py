"""The planner, in one process but for the layouts that are trained."""

import gc
import math
import random

import pytest
import torch
from local import Local
from specs import spec
from splitting import Case, assert_same, plain, split

from rungway.common.storage import open_storage
from rungway.trainers.common.memory import tracing
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.hybrid import HybridTrainer
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.layouts import planner, timed_runs
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.planner import Planner, PlannerContext
from rungway.trainers.parallel.layouts.ranking import Ranker
from rungway.trainers.parallel.task import Epoch
from rungway.trainers.recipes.models import build_model

OWN = {"trial": {"recipe": {"model": "own:build", "data": "digits"}}, "metric": "val_loss"}


def ranked(model, task, epoch, ranks, **communication):
    return Ranker(model, task, epoch, ranks, CommunicationCost(**communication), math.inf).rank()


@pytest.mark.parametrize("name", ["convnet", "fancy", "tied"])
def test_its_layouts_are_valid_and_train_as_one_process_with_whole_batches(name):
    whole = Case(name, {})
    ranking = ranked(*whole.build(), ranks=2)
    blocks = sorted((layout["parallel"] for layout in ranking["layouts"]), key=str)
    for block in blocks:
        spec(**OWN, resources={"ranks": 2}, parallel=block)
        assert block.get("schedule") != "pipedream"
    assert any("microbatches" in block for block in blocks) == (name == "tied")
    assert all(each["what"] and each["why"] for each in ranking["refusals"])
    for block in random.Random(0).sample(blocks, 2):
        assert_same(split(Case(name, block))[0], plain(whole))


def test_planning_leaves_the_model_and_the_generators_as_they_were():
    model, task, epoch = Case("dropout", {}).build()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    generator = torch.get_rng_state()
    Planner(model, task, epoch, 1, PlannerContext(Profiles(), {}, "e", 0, 10)).choose(
        worker_failures=1
    )
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_slow_link_turns_it_from_summing_large_gradients():
    _, task, _ = Case("mlp", {}).build()
    model = build_model("mlp", {"width": 512, "depth": 4}, (512,), 5)
    epoch = Epoch([torch.arange(4)], lambda at: (torch.ones(len(at), 512), at))
    layouts = ranked(model, task, epoch, 2, seconds_a_byte=1e-5)["layouts"]
    by_data = next(each for each in layouts if each["parallel"] == {"data": 2})
    assert "data" not in layouts[0]["parallel"] and by_data["talking"] > 0.9


@pytest.mark.parametrize(
    ("name", "params", "shape"),
    [("mlp", {"width": 256}, (64,)), ("resnet", {"depth": 8}, (3, 16, 16))],
)
def test_memory_is_predicted_within_a_fifth(name, params, shape):
    _, task, _ = Case("mlp", {}).build()
    epoch = Epoch([torch.arange(32)], lambda at: (torch.ones(len(at), *shape), at % 5))
    layouts = ranked(build_model(name, params, shape, 5), task, epoch, 1)["layouts"]
    few = [each for each in layouts if each["parallel"].get("microbatches", 1) <= 2]
    assert len(few) >= 2
    for layout in few:
        model = learner = None
        gc.collect()  # Or what the last one frees would count for this one.
        with tracing(task.device) as use:
            model = build_model(name, params, shape, 5)
            learner = HybridTrainer(model, Layout.of(layout["parallel"], 1), task, epoch)
            learner.train(epoch), learner.train(epoch)
        assert layout["memory"] == pytest.approx(use.peak, rel=0.2), layout


def test_a_ranking_is_remembered_for_a_shape_and_no_other(tmp_path, monkeypatch):
    context, rank, ranked_for = (
        PlannerContext(Profiles(open_storage(str(tmp_path))), {}, "e", 0, 10),
        Ranker.rank,
        [],
    )
    monkeypatch.setattr(Ranker, "rank", lambda self: ranked_for.append(name) or rank(self))
    for name in ("mlp", "mlp", "segmenter", "mlp"):
        Planner(*Case(name, {}).build(), 1, context).choose(worker_failures=1)
    assert ranked_for == ["mlp", "segmenter"]


def test_a_recipe_finds_the_ranking_that_an_earlier_release_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "hardware", lambda: "a machine")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    layout = {"parallel": {"data": 2}, "seconds": 1, "measured": 2, "memory": 3}
    stored = {"ranks": 2, "valid": 1, "layouts": [layout], "refusals": []}
    profiles = Profiles(open_storage(str(tmp_path)))
    key = "286b33591d733c016196b628192a821402d415332a8f1554c79824a7b6ca340b"
    profiles.write("layouts", key, stored)
    context = PlannerContext(profiles, {}, "e", 0, 10)
    assert Planner(*Case("mlp", {}).build(), 2, context).preview() == stored


def timed(blocks, predicted, actual, updates):
    """Return the layouts after their timed runs, and the predicted seconds that those took."""
    pairs = zip(blocks, predicted, strict=True)
    layouts, spent = [{"parallel": b, "seconds": s, "measured": None} for b, s in pairs], []

    def timer(tried, count):
        spent.extend(each["seconds"] * (count + 1) for each in tried)
        return [actual[blocks.index(each["parallel"])] for each in tried]

    timed_runs.measure(layouts, updates, timer)
    return layouts, sum(spent)


@pytest.mark.parametrize(
    ("updates", "tried"), [(50, []), (200, [0, 2]), (10_000, [0, 1, 2]), (None, [0, 1, 2])]
)
def test_timed_runs_take_at_most_a_tenth_of_a_training(updates, tried):
    blocks = [{"data": 2}, {"data": 2, "microbatches": 2}, {"layer": 2}, {"tensor": 2}]
    seconds = (1, 1.1, 1.5, 9)
    layouts, spent = timed(blocks, seconds, (1, 1.1, 1.2, 9), updates)
    assert [at for at, layout in enumerate(layouts) if layout["measured"]] == tried
    assert spent <= (updates or 300) / 10


def test_timed_runs_reach_the_members_of_a_family_that_was_underrated():
    blocks = [{"tensor": 4, "microbatches": count} for count in range(1, 9)]
    blocks += [{"layer": 4, "microbatches": count} for count in (8, 4, 2)]
    predicted = [0.05 + 0.001 * at for at in range(len(blocks))]
    layouts, _ = timed(blocks, predicted, [0.1] * 8 + [0.07, 0.068, 0.06], 10_000)
    assert min(layouts, key=lambda each: each["measured"] or math.inf)["parallel"] == blocks[-1]


GREEDY = """
import torch

class Greedy(torch.nn.Conv2d):
    def forward(self, images):
        if self.training and len(images) > self.room:
            torch.empty(2**50)
        return super().forward(images)

def build(params):
    first = Greedy(1, 64, 3)
    first.room = params["room"]
    return torch.nn.Sequential(first, torch.nn.Flatten(), torch.nn.Linear(64 * 36, 10))
"""


@pytest.mark.parametrize(("room", "outcome"), [(100, "completed"), (1, "failed")])
def test_a_trial_that_runs_out_of_memory_goes_on_in_less_while_there_is_less(
    tmp_path, monkeypatch, room, outcome
):
    (tmp_path / "greedy.py").write_text(GREEDY)
    monkeypatch.syspath_prepend(tmp_path)
    changes = OWN | {"trial": {"recipe": {"model": "greedy:build", "data": "digits"}}}
    params = {"room": room, "batch_size": 256}
    local = Local(tmp_path, params=params, **changes, parallel="auto", max_steps=1)
    for _ in range(10):
        local.train(1)
        if local.outcomes[-1] != "interrupted":
            break
    assert "out of memory" in local.endings[0]["warning"]
    assert local.outcomes[-1] == outcome
