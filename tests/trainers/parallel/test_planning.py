"""Cutting a model, ordering its work, and refusing what would not be exact."""

import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks
from splitting import Case, convnet, mlp, plan, sharded_by_torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rungway.trainers.parallel import planning
from rungway.trainers.parallel.counting import Count
from rungway.trainers.parallel.hybrid import plan_for
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.planning import ModelInspector
from rungway.trainers.parallel.schedule import Action, build_schedule
from rungway.trainers.parallel.task import Epoch, Loss, Task
from rungway.trainers.parallel.tracing.skeleton import is_absent
from rungway.trainers.recipes.models import build_model


class Do(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def around(*layers):
    return nn.Sequential(
        nn.Conv2d(2, 2, 1), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 5)
    )


STRAY = nn.Parameter(torch.ones(()))


def normed(function):
    block = Do(function)
    block.norm = nn.BatchNorm2d(2)
    return block


def twice(layer):
    return around(layer, layer)


@pytest.mark.parametrize(
    ("model", "parallel", "cause"),
    [
        (around(nn.Conv2d(2, 2, 15, padding=7)), {"spatial": 5}, "5 x 25 is smaller than the halo"),
        (around(nn.MaxPool2d(8)), {"spatial": 5}, "block 1 .MaxPool2d.: an image of 3 x 3 is too"),
        (around(Do(lambda _, x: x.roll(1, 2))), {"spatial": 2}, "block 1 .Do.: `roll` cannot"),
        (around(Do(lambda _, x: torch.cat([x, x], 2))), {"spatial": 2}, "`cat` cannot"),
        (around(Do(lambda _, x: x.flip(2))), {"spatial": 2}, "`flip` cannot"),
        (around(Do(lambda _, x: x[:, [1, 0]])), {"spatial": 2}, "`indexing` by a tensor"),
        (around(Do(lambda _, x: x.softmax(-1))), {"spatial": 2}, "`softmax` cannot"),
        (mlp(), {"spatial": 2}, "nothing to tile"),
        (mlp(), {"stages": [{}, {"ranks": 2, "split": "image"}]}, "too few blocks take an image"),
        (around(Do(lambda _, x: x - x.mean(0))), {"data": 2}, "block 1 .Do. mixes the samples"),
        (around(Do(lambda m, x: x + m.calls.add_(1) * 0)), {"data": 2}, "changes a buffer"),
        (around(nn.BatchNorm2d(2, momentum=None)), {"layer": 2, "bidirectional": True}, "momentum"),
        (twice(nn.BatchNorm2d(2)), {"layer": 2, "cuts": [2]}, "the same BatchNorm"),
        (twice(nn.Conv2d(2, 2, 1)), {"layer": 2, "cuts": [2], "schedule": "pipedream"}, "tie"),
        (around(), {"layer": 5}, "at most 4 chunks"),
        (around(), {"layer": 2, "cuts": [4]}, "must lie below 4"),
        (
            around(Do(lambda _, x: SimpleNamespace(x=x)), Do(lambda _, held: held.x)),
            {"layer": 2, "cuts": [2]},
            "no cut can follow block 1",
        ),
        (around(Do(lambda _, x: x - x.mean(0))), {"microbatches": 2}, "mixes the samples"),
        (
            around(Do(lambda _, x: x[:, :1].sigmoid_() + x)),
            {"spatial": 2},
            "in place on a slice",
        ),
        (around(Do(lambda _, x: x * STRAY)), {"layer": 2}, "not among its own parameters"),
        (
            around(normed(lambda m, x: checkpoint(m.norm, x, use_reentrant=False))),
            {"data": 2},
            "use `recompute`",
        ),
        (
            around(normed(lambda m, x: m.norm(x) if torch.rand(()) < 0.99 else x)),
            {"data": 2},
            "skip its BatchNorm",
        ),
        (around(nn.LazyConv2d(2, 1)), {"data": 2}, "a lazy layer"),
        (around(), {"tensor": 6}, "no layer can be split 6 ways"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_layout_that_cannot_work_is_refused_with_the_cause(model, parallel, cause):
    with pytest.raises(LayoutError, match=cause):
        plan(model, parallel)


def test_a_loss_that_is_no_mean_is_refused():
    def summed(outputs, targets):
        return functional.cross_entropy(outputs, targets, reduction="sum")

    with pytest.raises(LayoutError, match="not the mean"):
        plan(mlp(), {"data": 2}, summed)
    assert plan(mlp(), {"data": 2}, nn.CrossEntropyLoss(label_smoothing=0.1))


def test_class_weights_are_found_though_the_data_is_sorted_by_class():
    case, labels = Case("mlp", {"data": 2}), torch.arange(500) // 100
    model, task, epoch = case.build()
    epoch = Epoch(
        torch.arange(500).split(8), lambda at, load=epoch.load: (load(at % 19)[0], labels[at])
    )
    loss = Loss(nn.CrossEntropyLoss(torch.arange(1.0, 6).double()))
    inspector = ModelInspector(model, Task(loss, task.make_optimizer, task.device), epoch)
    counter = inspector.counter(inspector.check(case.layout), is_strict=True)
    counter.observe(epoch.sample())
    assert counter.candidates == [Count(1, class_weights=(1, 2, 3, 4, 5))]


def test_large_images_are_planned_on_a_corner_that_halves_as_they_do():
    model, sides = build_model("resnet", {"depth": 8, "width": 2}, (1, 1, 1), 3), set()
    model[0].register_forward_pre_hook(
        lambda _, given: (
            sides.add(given[0].shape[2:])
            if type(given[0]) is torch.Tensor and not is_absent(given[0])
            else None
        )
    )
    case, images = Case("mlp", {"layer": 2, "spatial": 2, "cuts": [4]}), torch.randn(2, 1, 557, 516)
    epoch = Epoch([torch.arange(2)], lambda rows: (images[rows], rows))
    plans = plan_for(model, case.layout, case.build()[1], epoch)
    crossing = [plans[0].trace.activations[number].shape for number in plans[0].outputs]
    assert crossing == [(2, 4, 151, 130)]
    assert sides == {(301, 260)}


def test_planning_changes_neither_the_model_nor_the_random_numbers():
    case, model = Case("convnet", {"layer": 2, "spatial": 2}), convnet().double()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    _, task, epoch = case.build()
    generator = torch.get_rng_state()
    plan_for(model, case.layout, task, epoch)
    assert generator.equal(torch.get_rng_state())
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("parallel", "costs", "sizes"),
    [
        ({"layer": 2}, [1, 1, 1, 1, 4], [4, 1]),
        ({"layer": 3}, [4, 1, 3, 2, 2], [1, 2, 2]),
        ({"stages": [{"ranks": 4}, {}]}, [2, 2, 2, 2, 2], [4, 1]),
    ],
)
def test_stages_are_balanced_by_measured_cost(monkeypatch, parallel, costs, sizes):
    clock = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    class Costly(nn.Identity):
        def forward(self, x):
            clock[0] += self.cost
            return x

        def extra_repr(self):
            return str(self.cost)

    model = nn.Sequential(*(Costly() for _ in costs))
    for block, cost in zip(model, costs, strict=True):
        block.cost = cost
    assert [len(chunk.blocks) for chunk in plan(model, parallel, lambda x, _: x.mean())] == sizes


def layout(stages, **block):
    return Layout.of({"layer": stages} | block, stages)


@pytest.mark.parametrize(
    ("block", "slots"),
    [
        ({"schedule": "gpipe"}, 14),
        ({"schedule": "1f1b"}, 14),
        ({"schedule": "interleaved"}, 22),  # of half the length
        ({"bidirectional": True}, 10),
    ],
)
def test_four_stages_and_four_microbatches_take_the_published_slots(block, slots):
    assert max(slot.end for slot in build_schedule(layout(4, **block), 4, backward_cost=1)) == slots


@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 3), min_size=2, max_size=5),
    st.integers(1, 11),
    st.sampled_from(["gpipe", "1f1b", "interleaved"]),
    st.booleans(),
)
def test_a_schedule_has_every_action_once_and_in_a_workable_order(
    widths, count, schedule, mirrored
):
    stages = [{"ranks": ranks, "split": "batch"} for ranks in widths]
    made = Layout.of(
        {"stages": stages, "schedule": schedule, "bidirectional": mirrored}, sum(widths)
    )
    table = build_schedule(made, count)
    for microbatch in range(count):
        own = [slot for slot in table if slot.action.microbatch == microbatch]
        direction, chunks = own[0].action.direction, range(made.total_chunks)
        assert [slot.action for slot in own] == [
            *(Action("forward", microbatch, chunk, direction) for chunk in chunks),
            *(Action("backward", microbatch, chunk, direction) for chunk in reversed(chunks)),
        ]
    if schedule == "1f1b" and not mirrored:
        held = [0] * made.total_chunks
        for _, _, action in table:
            held[action.chunk] += 1 if action.kind == "forward" else -1
            assert held[action.chunk] <= made.total_chunks - action.chunk


def test_state_that_torch_has_sharded_is_recognised():
    causes = on_ranks(2, sharded_by_torch)[0]
    assert causes == ["DTensor", "DTensor", "ZeroRedundancyOptimizer", None]


def test_pipedream_is_cut_by_its_weights_however_the_blocks_are_timed(monkeypatch):
    def first_stage(schedule, seconds):
        monkeypatch.setattr(planning, "_timings", {})
        monkeypatch.setattr(planning, "time_blocks", lambda *_: seconds)
        sizes = [2 * 29 * 25, 4, 700, 4, 5]
        model = nn.Sequential(nn.Flatten(), *map(nn.Linear, sizes, sizes[1:]))
        return plan(model, {"layer": 2, "microbatches": 2, "schedule": schedule})[0].blocks

    timings = [9, 1, 1, 1, 1], [1, 1, 1, 1, 9]
    assert [first_stage("1f1b", seconds) for seconds in timings] == [range(1), range(4)]
    assert [first_stage("pipedream", seconds) for seconds in timings] == [range(2), range(2)]
