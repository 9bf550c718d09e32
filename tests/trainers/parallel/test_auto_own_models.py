"""The planner on a user's own model and batches."""

import gc
import math

import pytest
import torch
import transformers as hf
from architectures import Training, own_loss
from planned import plan_with_a_penalty, train_automatically
from ranks import on_ranks
from torch import nn
from torch.nn import functional

from rungway.common.storage import open_storage
from rungway.trainers.common.errors import TryAgain
from rungway.trainers.common.memory import tracing
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.hybrid import plan_for
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.planner import Planner, PlannerContext
from rungway.trainers.parallel.layouts.ranking import Ranker
from rungway.trainers.parallel.task import BatchLoss, Epoch, Task
from rungway.trainers.parallel.trainer import FixedLayout, ParallelTrainer

WORDS = 2000  # so many that the loss takes most of the memory


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes))


def text(length, samples=8):
    ids = torch.randint(WORDS, (samples, length))
    return {"input_ids": ids, "labels": ids}


def task_of(loss=own_loss):
    return Task(BatchLoss(loss), torch.optim.AdamW, torch.device("cpu"))


def context_in(folder):
    return PlannerContext(Profiles(open_storage(str(folder))), {}, "e", 0)


def ranked(model, task, batch, ranks):
    return Ranker(model, task, Epoch.of(batch), ranks, CommunicationCost(), math.inf).rank()


def test_one_ranking_serves_batches_of_any_length_that_it_left_room_for(tmp_path, monkeypatch):
    rank, ranked_for = Ranker.rank, []
    monkeypatch.setattr(Ranker, "rank", lambda self: ranked_for.append(length) or rank(self))
    for length in (9, 5, 18, 40, 9):
        Planner(llama(), task_of(), Epoch.of(text(length)), 1, context_in(tmp_path)).choose(1)
    assert ranked_for == [9, 40]


def test_one_rank_that_ran_out_of_memory_goes_on_in_less_from_another_batch(tmp_path):
    first, second = (
        Planner(llama(), task_of(), Epoch.of(text(length)), 1, context_in(tmp_path))
        for length in (50, 31)
    )
    assert first.choose(worker_failures=0) is None
    assert isinstance(first.after_running_out(), TryAgain)
    assert second.choose(worker_failures=0)["microbatches"] > 1


def outside_loss(outputs, batch):
    return functional.cross_entropy(outputs.logits.flatten(0, 1), batch[1].flatten())


@pytest.mark.slow
@pytest.mark.parametrize("loss", [own_loss, outside_loss])
def test_memory_allows_for_the_loss_and_for_batches_twice_as_long(loss):
    def batch_of(length):
        batch = text(length)
        return batch if loss is own_loss else ({"input_ids": batch["input_ids"]}, batch["labels"])

    layouts = ranked(llama(), task_of(loss), batch_of(32), 1)["layouts"]
    few = [each for each in layouts if each["parallel"].get("microbatches", 1) <= 2]
    assert len(few) == 4
    for layout in few:
        trainer = None
        gc.collect()
        with tracing(torch.device("cpu")) as use:
            layouts = FixedLayout(layout["parallel"])
            trainer = ParallelTrainer(llama(), task_of(loss), layouts, lambda: (0,))
            trainer.step(batch_of(32)), trainer.step(batch_of(64))
        assert layout["memory"] == pytest.approx(use.peak, rel=0.2), layout


class Graph(nn.Module):
    """Takes the nodes of one graph, and a list of its edges."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, nodes, edges):
        for layer in self.layers:
            nodes = layer(nodes.index_add(0, edges[0], nodes[edges[1]])).tanh()
        return nodes


def squares(outputs, batch):
    return outputs.square().mean()


def test_a_batch_that_cannot_be_split_is_kept_whole(tmp_path):
    batch = {"nodes": torch.randn(5, 4), "edges": torch.randint(5, (2, 9))}
    planner = Planner(Graph(), task_of(squares), Epoch.of(batch), 2, context_in(tmp_path))
    keys = {key for each in planner.preview()["layouts"] for key in each["parallel"]}
    assert "layer" in keys and not keys & {"data", "microbatches"}


def test_a_first_batch_without_labels_is_planned_without_the_loss(tmp_path):
    epoch = Epoch.of({"input_ids": text(8)["input_ids"]})
    planner = Planner(llama(), task_of(), epoch, 2, context_in(tmp_path), scores=False)
    assert {"data": 2} in [each["parallel"] for each in planner.preview()["layouts"]]


@pytest.mark.slow
def test_sharded_weights_are_predicted_to_take_less_memory_and_more_communication():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(24)))
    batch, whole = torch.randn(4, 128), 16 * sum(weight.numel() for weight in model.parameters())
    by_data = {
        str(each["parallel"]): each for each in ranked(model, task_of(squares), batch, 4)["layouts"]
    }
    plain, sharded = (by_data[str({"data": 4} | more)] for more in ({}, {"shard_weights": True}))
    assert plain["memory"] > whole and whole / 4 < sharded["memory"] < 0.4 * whole
    assert sharded["seconds"] * sharded["talking"] > 2 * plain["seconds"] * plain["talking"]


def test_an_optimizer_that_needs_whole_weights_rules_out_layouts_that_cut_them():
    task = Task(BatchLoss(squares), torch.optim.Adafactor, torch.device("cpu"))
    ranking = ranked(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), task, torch.ones(2, 4), 2)
    keys = {key for each in ranking["layouts"] for key in each["parallel"]}
    assert keys >= {"data", "layer"} and not keys & {"tensor", "shard_weights"}


class ChecksInEvaluation(nn.Module):
    """Can be cut for training, but not for evaluation."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(512, 512), nn.Linear(512, 512)

    def forward(self, inputs):
        if not self.training and (inputs * self.first.bias).isnan().any():
            raise ValueError("NaN")
        return self.second(self.first(inputs))


def test_a_pick_that_fails_its_last_rehearsal_gives_way_to_the_next(tmp_path, monkeypatch):
    rank = Ranker.rank

    def stages_first(ranker):
        ranking = rank(ranker)
        for layout in ranking["layouts"]:
            layout["seconds"] = 1 if "layer" in layout["parallel"] else 2
        assert min(layout["seconds"] for layout in ranking["layouts"]) == 1
        return ranking

    monkeypatch.setattr(Ranker, "rank", stages_first)
    given = ChecksInEvaluation(), task_of(squares), Epoch.of(torch.randn(4, 512))
    planner = Planner(*given, 2, context_in(tmp_path))
    chosen = planner.choose(worker_failures=0)
    assert "layer" not in chosen and plan_for(given[0], Layout.of(chosen, 2), *given[1:])
    assert any("evaluation" in each["why"] for each in planner.preview()["refusals"])


@pytest.mark.slow
def test_timed_runs_leave_the_training_exact():
    trainings = [Training(name) for name in ("llama", "unet", "resnet")]
    by_rank = on_ranks(2, train_automatically, trainings)
    for training, results in zip(trainings, zip(*by_rank, strict=True), strict=True):
        training.assert_exact(results)


@pytest.mark.slow
def test_timed_runs_give_no_memory_and_no_gradients_to_the_model_itself():
    for measured, touched in on_ranks(2, plan_with_a_penalty):
        assert measured == ["empty"] and touched == []
