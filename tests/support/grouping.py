"""What the tests of process groups and of gathering run on each rank."""

import contextlib
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from splitting import Case
from torch import nn

from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.collectives.communicator import timeout_of
from rungway.trainers.parallel.collectives.methods import COLLECTIVES
from rungway.trainers.parallel.distributed import use_profiles
from rungway.trainers.parallel.hybrid import HybridTrainer
from rungway.trainers.parallel.layouts import planner, timed_runs
from rungway.trainers.parallel.task import Epoch


def live_groups():
    """Return the process groups that torch holds on this rank, with the default one."""
    return list(dist.distributed_c10d._world.pg_map)


def _trainer(parallel):
    case = Case("mlp", parallel)
    model, task, epoch = case.build()
    return HybridTrainer(model, case.layout, task, epoch), epoch


def after_each_trial(layouts):
    """Return the groups' names and timeouts, and the number of open files, after each layout."""
    methods = {collective: ["shared/128K"] for collective in COLLECTIVES}
    rows = [{"ranks": 2, "methods": methods, "seconds": [1]}]
    use_profiles({"host": {"sizes": [64], "rows": rows, "link": [(1, 1)]}})
    found = []
    for parallel in layouts:
        trainer, epoch = _trainer(parallel)
        with contextlib.closing(trainer):
            trainer.train(epoch)
        timeouts = {group.group_name: timeout_of(group) for group in live_groups()}
        found.append((timeouts, psutil.Process().num_fds()))
    return found


def losses_of_open_trainers(layouts):
    trainers = [_trainer(parallel) for parallel in layouts]
    return [trainer.train(epoch).loss for trainer, epoch in trainers]


def groups_while_choosing():
    """Return, in order, the number of groups after each timed run and at each look at memory."""
    events = []

    def noting(name, function):
        def call(*arguments):
            result = function(*arguments)
            events.append((name, len(live_groups())))
            return result

        return call

    def time_each_dimension(layouts, updates, timer):
        for degree in ("data", "layer", "tensor"):
            layout = next(each for each in layouts if degree in each["parallel"])
            (layout["measured"],) = timer([layout], 2)

    context = planner.PlannerContext(Profiles(), {}, "e", 0, 10**6)
    with (
        mock.patch.object(planner, "room_for_a_rank", noting("memory", planner.room_for_a_rank)),
        mock.patch.multiple(
            timed_runs,
            seconds_an_update=noting("timed", timed_runs.seconds_an_update),
            measure=time_each_dimension,
        ),
    ):
        planner.Planner(*Case("mlp", {}).build(), 2, context).choose(0)
    return events


def bytes_of_a_checkpoint():
    """Return the bytes that this rank writes to gather a state, and those of its own weights.

    The second of three stages has nearly all of them, under two names.
    """
    case = Case("mlp", {"layer": 3, "cuts": [1, 3]})
    middle = [nn.Linear(500, 500, bias=False) for _ in range(2)]
    middle[1].weight = middle[0].weight
    model = nn.Sequential(nn.Linear(2, 500), *middle, nn.Linear(500, 2))
    epoch = Epoch([torch.arange(2)], lambda at: (torch.ones(len(at), 2), at))
    trainer = HybridTrainer(model, case.layout, case.build()[1], epoch)
    sent, convert = [], dist.distributed_c10d._object_to_tensor

    def measured(*arguments, **options):
        sent.append(convert(*arguments, **options))
        return sent[-1]

    with mock.patch.object(dist.distributed_c10d, "_object_to_tensor", measured):
        trainer.model.state_dict()
    own = sum(weight.nbytes for weight in trainer.local_model.weights)
    return sum(message.nbytes for message, _ in sent), own  # Padding resizes them in place.
