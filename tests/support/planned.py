"""Trainings whose layout the planner chooses."""

import contextlib
import math
from unittest import mock

import torch
from architectures import sgd
from torch import nn

from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.distributed import world_size
from rungway.trainers.parallel.layouts import timed_runs
from rungway.trainers.parallel.layouts.planner import Planner, PlannerContext
from rungway.trainers.parallel.task import BatchLoss, Epoch, Task
from rungway.trainers.parallel.tracing.skeleton import absent, is_absent
from rungway.trainers.parallel.trainer import ParallelTrainer


class Automatic:
    def choose(self, model, task, epoch, scores=True):
        context = PlannerContext(Profiles(), {}, "e", 0, updates=400)
        return Planner(model, task, epoch, world_size(), context, scores).choose(0)

    def after_running_out(self):
        return None


def train_automatically(trainings):
    results = []
    for training in trainings:
        model, batches = training.build()
        task = Task(BatchLoss(training.parts.loss), sgd, torch.device("cpu"), training.clip_norm)
        with contextlib.closing(ParallelTrainer(model, task, Automatic(), lambda: (0,))) as trainer:
            results.append(training.train(trainer, batches))
    return results


def plan_with_a_penalty():
    """Plan a model whose loss holds one of its weights, and then a model without memory.

    Return which of them were timed, and the weights that got a gradient or memory.
    """
    measured, touched = [], []

    def time_the_first(layouts, updates, timer):
        plain = [each for each in layouts if each["parallel"] == {"data": 2}]
        if timer(plain, 2)[0] < math.inf:
            measured.append("penalized" if has_memory else "empty")

    for has_memory in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        for weight in () if has_memory else model.parameters():
            weight.data = absent(weight.shape, weight.dtype, weight.device)

        def loss(outputs, batch, model=model, has_penalty=has_memory):
            return outputs.square().mean() + (model[-1].bias.square().sum() if has_penalty else 0)

        task = Task(BatchLoss(loss), torch.optim.AdamW, torch.device("cpu"))
        context = PlannerContext(Profiles(), {}, "e", 0, updates=400)
        planner = Planner(model, task, Epoch.of(torch.randn(4, 8)), world_size(), context)
        with mock.patch.object(timed_runs, "measure", time_the_first):
            planner.choose(0)
        touched += [
            name
            for name, weight in model.named_parameters()
            if weight.grad is not None or is_absent(weight) == has_memory
        ]
    return measured, touched
