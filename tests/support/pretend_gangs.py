"""Trains layouts in spawned ranks on the pretend device, and records their calls for replay."""

import contextlib
import dataclasses
from unittest import mock

import nccl_model
import pretend_gpu
import splitting
import torch
from grouping import live_groups
from ranks import on_ranks
from torch import nn

from rungway.trainers.parallel import distributed
from rungway.trainers.parallel.hybrid import HybridTrainer
from rungway.trainers.parallel.pipeline import Pipeline
from rungway.trainers.parallel.task import Epoch
from rungway.trainers.parallel.updates import Updater


@contextlib.contextmanager
def _waits_in_batches(gpu):
    waits = []

    def watched(method):
        def call(*arguments, **options):
            before = len(gpu.waits)
            result = method(*arguments, **options)
            waits.extend(gpu.waits[before:])
            return result

        return call

    with (
        mock.patch.object(Pipeline, "run", watched(Pipeline.run)),
        mock.patch.object(Updater, "step", watched(Updater.step)),
    ):
        yield waits


def _train_each(cases):
    results = []
    with pretend_gpu.pretend() as gpu:
        for case in cases:
            with nccl_model.recording() as calls, _waits_in_batches(gpu) as waits:
                result = splitting.train_split(dataclasses.replace(case, device="cuda"), 1, None)
            results.append(result | {"calls": calls, "waits": waits, "groups": len(live_groups())})
    return results


def train_in_turn(cases):
    """Train each case for an epoch on one warm gang. Return, for each, the results of all ranks."""
    return list(zip(*on_ranks(cases[0].layout.ranks, _train_each, cases), strict=True))


def _train_each_model(trainings):
    results = []
    with pretend_gpu.pretend() as gpu:
        for training in trainings:
            with nccl_model.recording() as calls, _waits_in_batches(gpu) as waits:
                result = dataclasses.replace(training, device="cuda").on_a_rank()
            results.append(result | {"calls": calls, "waits": waits})
    return results


def train_models_in_turn(trainings):
    """Do what `train_in_turn` does, for `Training`s with the same number of ranks."""
    return list(zip(*on_ranks(trainings[0].ranks, _train_each_model, trainings), strict=True))


def _shared_communicator():
    """Send all messages on the default group."""
    post = distributed.Exchange.__init__
    return mock.patch.object(
        distributed.Exchange,
        "__init__",
        lambda *arguments: post(*arguments[:-1], distributed.world_group()),
    )


def _receives_first():
    """Ask for the next input before computing, as on the CPU."""
    order = Pipeline._in_own_order

    def early(pipeline, actions):
        with mock.patch.object(pipeline, "_device", torch.device("cpu")):
            return list(order(pipeline, actions))

    return mock.patch.object(Pipeline, "_in_own_order", early)


def _unconnected_groups():
    return mock.patch.object(distributed, "all_reduce", lambda tensor, group: tensor)


FAULTS = {
    None: contextlib.nullcontext,
    "shared communicator": _shared_communicator,
    "receives first": _receives_first,
    "unconnected groups": _unconnected_groups,
}


def _record_each(runs):
    recordings = []
    with pretend_gpu.pretend():
        for parallel, fault in runs:
            case = splitting.Case("mlp", parallel, device="cuda")
            layout, (_, task, _) = case.layout, case.build()
            layout = dataclasses.replace(layout, cuts=tuple(range(1, layout.total_chunks)))
            model = nn.Sequential(*(nn.Conv2d(2, 2, 3, 1, 1) for _ in range(layout.total_chunks)))
            epoch = Epoch(
                [torch.arange(2 * layout.microbatches)],
                lambda at: (torch.ones(len(at), 2, 4, 4), torch.ones(len(at), 2, 4, 4)),
            )
            with (
                FAULTS[fault](),
                nccl_model.recording() as calls,
                contextlib.closing(HybridTrainer(model, layout, task, epoch)) as trainer,
            ):
                # Rank 0's rehearsal of the tiles is no part of a batch.
                calls[:] = [call for call in calls if not isinstance(call, nccl_model.Compute)]
                # The first batch of a shape also tells all ranks the shapes that cross the cuts.
                before = len(calls)
                trainer.train(epoch)
                del calls[before:]
                trainer.train(epoch)
            recordings.append(calls)
    return recordings


def record_one_batch(ranks, runs):
    """Record one batch through equal stages, for each `parallel` block and fault in `runs`."""
    return list(zip(*on_ranks(ranks, _record_each, runs), strict=True))
