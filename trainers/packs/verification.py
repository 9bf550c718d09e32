"""Checking that packs give the right numbers on a device, and recording that they do."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rungway.trainers.common import randomness
from rungway.trainers.common.profiles import Profiles, hardware
from rungway.trainers.packs.epochs import EpochPlan, EpochResult, fused_epoch
from rungway.trainers.packs.fusability import fusability_of, verified_stack
from rungway.trainers.packs.graphs import CudaStream, take_turns
from rungway.trainers.packs.signatures import Unfusable, tensors_of
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.task import LOSSES, Loss, Task
from rungway.trainers.recipes.supervised.batches import Batches
from rungway.trainers.recipes.supervised.optimization import build_optimizer
from rungway.trainers.recipes.supervised.sources import TensorSource
from rungway.trainers.recipes.supervised.training import TrainingSetup

_KIND = "packs"
_CPU = torch.device("cpu")
_MEMBERS, _LEAVING, _DIVERGING = 4, 0, 2
_STEPS, _SAMPLES, _BATCH = 2, 72, 16  # Each step captures a graph, and replays it on new data.


def _dense(dropout: float = 0) -> nn.Module:
    hidden = nn.Linear(64, 32), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(32, 4))


def _convolutional() -> nn.Module:
    first = nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh()
    return nn.Sequential(*first, nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(64, 4))


class _Case(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    params: dict[str, Any]
    dtype: torch.dtype = torch.float64
    tolerance: float = 1e-7
    """The largest error, as a share of what training changed."""
    allows_tf32: bool = False


_SGD = {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.01, "clip_norm": 1}
_CASES = (
    _Case("a dense network", _dense, {"optimizer": "adamw"}),
    _Case("a network with dropout", functools.partial(_dense, 0.3), _SGD),
    _Case("a convolutional network", _convolutional, _SGD),
    # A GPU has other kernels for these, in which a member's NaNs could reach its neighbours.
    _Case("a convolutional network in float32", _convolutional, _SGD, torch.float32, 0.01),
    _Case("a convolutional network in TF32", _convolutional, _SGD, torch.float32, 0.05, True),
)


def differences(device: torch.device) -> list[str]:
    """Train a small pack beside plain runs, and describe each thing that differed.

    Its stacks run at once, each with its own stream and CUDA graphs. In each of them, one member
    diverges and one leaves early. An error of the device itself is raised.
    """
    found: list[str] = []
    for _, cases in itertools.groupby(_CASES, lambda case: case.allows_tf32):
        with randomness.seeded(0):
            found += _differences_in(list(cases), device)
    return found


def record(profiles: Profiles, device: torch.device, *, is_right: bool = True) -> None:
    """Store whether packs are right on this kind of device. `pack: auto` packs only if they are."""
    profiles.write(_KIND, kind_of(device), is_right)


def is_recorded(profiles: Profiles, device: torch.device) -> bool:
    """Return whether packs were found to be right on this kind of device."""
    return profiles.read(_KIND, kind_of(device)) is True


def kind_of(device: torch.device) -> str:
    """Name a device together with the software that decides its kernels."""
    if device.type != "cuda":
        return f"{hardware()}, torch {torch.__version__}"
    name = torch.cuda.get_device_name(device)
    return f"{name}, torch {torch.__version__}, CUDA {torch.version.cuda}"


def _differences_in(cases: list[_Case], device: torch.device) -> list[str]:
    with _task(cases[0], {}, device).backend_flags():
        try:
            groups = [_Group(case, device) for case in cases]
        except Unfusable as refusal:
            return [f"a small network cannot be fused, as {refusal}"]
        _train_fused(groups)
        return [found for group in groups for found in _compare(group)]


def _task(case: _Case, params: dict[str, Any], device: torch.device) -> Task:
    make_optimizer = functools.partial(build_optimizer, params=params)
    loss, clip_norm = Loss(LOSSES["cross_entropy"]), params.get("clip_norm")
    return Task(loss, make_optimizer, device, clip_norm, allows_tf32=case.allows_tf32)


class _Group:
    """The members of one case, which are built alike on every device."""

    def __init__(self, case: _Case, device: torch.device) -> None:
        self.case = case
        torch.default_generator.manual_seed(0)
        images = torch.randn(_SAMPLES, 1, 8, 8, dtype=case.dtype)
        source = TensorSource((images, images.flatten(1)[:, :4].argmax(1)), None, None, None)
        source.is_lasting = True
        source.on(device)
        self.batches = Batches(source, _BATCH, case.dtype)
        self.initial = [case.build().to(case.dtype) for _ in range(_MEMBERS)]
        self.params = [case.params | {"lr": 0.01 * (1 + n)} for n in range(_MEMBERS)]
        for weight in self.initial[_DIVERGING].parameters():
            weight.detach().fill_(math.nan)
        self.tasks = [_task(case, params, device) for params in self.params]
        model, optimizer = copy.deepcopy(self.initial[0]), case.params["optimizer"]
        setup = TrainingSetup(model, self.tasks[0], self.batches, self.batches, optimizer)
        self.fusability = fusability_of(setup)
        if self.fusability.refusal:
            raise Unfusable(self.fusability.refusal)
        self.stack, self.stream = verified_stack(setup, self.fusability), CudaStream(device)
        self.learners = [self.new_learner(number) for number in range(_MEMBERS)]
        self.losses: list[list[float]] = [[] for _ in self.learners]

    def new_learner(self, number: int) -> SingleProcessLearner:
        return SingleProcessLearner(copy.deepcopy(self.initial[number]), self.tasks[number])

    def plans(self, step: int) -> list[EpochPlan]:
        """Fill the stack for a step, and plan it."""
        self.stack.set_members([each for n, each in enumerate(self.learners) if step <= _steps(n)])
        rates = self.fusability.dropout_rates
        return [
            EpochPlan(n, step, _STEPS, self.params[n], self.params[n]["lr"], rates)
            for n in map(self.learners.index, self.stack.members)
        ]

    def note(self, results: list[EpochResult]) -> None:
        for learner, result in zip(self.stack.members, results, strict=True):
            self.stack.write_back(learner)
            self.losses[self.learners.index(learner)] += [result.trained.loss, result.tested.loss]


def _steps(number: int) -> int:
    return _STEPS - (number == _LEAVING)


def _train_fused(groups: list[_Group]) -> None:
    for step in range(1, _STEPS + 1):
        epochs = [
            (each.stream, fused_epoch(each.stack, each.plans(step), each.batches, each.batches))
            for each in groups
        ]
        for group, results in zip(groups, take_turns(epochs), strict=True):
            if isinstance(results, Exception):
                raise results
            group.note(results)


def _expected(group: _Group) -> list[tuple[SingleProcessLearner, list[float]]]:
    """Train each member again, without graphs or streams, and return it with its losses."""
    if any(group.fusability.dropout_rates):  # Only another stack draws the same masks.
        on_host = _Group(group.case, _CPU)
        _train_fused([on_host])
        return list(zip(on_host.learners, on_host.losses, strict=True))
    trained = []
    for number in range(_MEMBERS):
        learner, losses = group.new_learner(number), []
        for step in range(1, _steps(number) + 1):
            losses.append(learner.train(group.batches.shuffled(number, step)).loss)
            losses.append(learner.validate(group.batches.in_order()).loss)
        trained.append((learner, losses))
    return trained


def _compare(group: _Group) -> Iterator[str]:
    name = group.case.name
    if error := group.stack.graph_error:
        yield f"{name} could not be captured in a CUDA graph ({error})"
    errors: dict[str, list[Tensor]] = {"weights": [], "losses": []}
    for number, (plain, losses) in enumerate(_expected(group)):
        if number != _DIVERGING:
            start, fused = _flat(group.initial[number]), _flat(group.learners[number].model)
            expected = _flat(plain.model)
            errors["weights"].append(torch.dist(fused, expected) / torch.dist(start, expected))
            found, wanted = torch.tensor([group.losses[number], losses], dtype=torch.float64)
            errors["losses"].append((found / wanted - 1).abs().max())
    for what, each in errors.items():
        if not (worst := float(torch.stack(each).max())) <= group.case.tolerance:
            yield f"the {what} of {name} differ by {worst:.2g}, over {group.case.tolerance:g}"


def _flat(model: nn.Module) -> Tensor:
    tensors = [each for each in tensors_of(model).values() if each.is_floating_point()]
    return torch.cat([each.detach().cpu().double().flatten() for each in tensors])
