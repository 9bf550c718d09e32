"""Trainings whose layout the planner chooses."""

import contextlib

import torch
from architectures import sgd

from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.distributed import world_size
from rungway.trainers.parallel.layouts.planner import Planner, PlannerContext
from rungway.trainers.parallel.task import BatchLoss, Task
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
