"""Decides, in one process, which layers of a model the ranks of a tensor group share, and how."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator

from torch import nn

from rungway.trainers.parallel.batches import Batch, can_split, first_samples
from rungway.trainers.parallel.task import Precision
from rungway.trainers.parallel.tensor.flow import Flow
from rungway.trainers.parallel.tensor.group import TensorGroup
from rungway.trainers.parallel.tensor.heads import guess_heads
from rungway.trainers.parallel.tensor.layers import features
from rungway.trainers.parallel.tensor.pairing import Pairing, callers
from rungway.trainers.parallel.tensor.splitter import TensorPlan, TensorSplitter
from rungway.trainers.parallel.tensor.verification import is_exact
from rungway.trainers.parallel.tracing.analysis import run_traced
from rungway.trainers.parallel.tracing.interception import Function
from rungway.trainers.parallel.tracing.skeleton import Skeleton
from rungway.trainers.parallel.tracing.trace import Trace


def plan_tensors(
    skeleton: Skeleton,
    trace: Trace,
    ranks: int,
    batch: Batch,
    loss: Function | None,
    precision: Precision,
) -> TensorPlan:
    """Find the pairings that are exact on `ranks` ranks. This seeds the global generators."""
    skeleton = skeleton.copy()
    model, pair = skeleton.model, first_samples(batch, 0, 1) if can_split(batch) else batch
    modes, flow = [module.training for module in model.modules()], Flow(model)
    for trains in (False, True):
        for module, mode in zip(model.modules(), modes, strict=True):
            module.training = trains and mode
        flow.trains = trains
        with flow.following():
            flow.escape(
                run_traced(skeleton, trace.blocks, pair, loss if trains else None, precision)[1]
            )
    plan = TensorPlan((), frozenset(flow.exposed), frozenset(flow.calls))
    splitter = TensorSplitter(model, trace, TensorGroup(0, ranks, None), plan)
    verdicts: dict[Hashable, Pairing | None] = {}
    pairings, taken = [], set[str]()
    for scope, columns, rows in _candidates(model, flow):
        names = [*columns, *rows]
        if taken.intersection(names) or not all(
            splitter.can_pair(model.get_submodule(name)) for name in names
        ):
            continue
        module, start = model.get_submodule(scope), len(scope) + bool(scope)
        inside = tuple(name[start:] for name in columns), tuple(name[start:] for name in rows)
        if (kind := (_kind_of(module), inside, *flow.calls[scope])) not in verdicts:
            calls = [(key[0], arguments) for key, arguments in flow.calls[scope].items()]
            guesses = _guesses(module, *inside, ranks)
            verdicts[kind] = next(
                (each for each in guesses if is_exact(module, each, ranks, calls, skeleton.device)),
                None,
            )
        if found := verdicts[kind]:
            pairings.append(found._replace(scope=scope))
            taken.update(names)
    return plan._replace(pairings=tuple(pairings))


def _candidates(model: nn.Module, flow: Flow) -> list[tuple[str, list[str], list[str]]]:
    """Return the scope, columns and rows of what might be paired, with the most layers first."""
    feeders: dict[tuple[str, ...], list[str]] = defaultdict(list)
    order = {name: at for at, name in enumerate(flow.calls)}
    for name, consumers in flow.consumers.items():
        if name not in flow.escaped and name not in consumers:
            feeders[tuple(sorted(consumers, key=order.__getitem__))].append(name)
    found = []
    for rows, columns in feeders.items():
        places = {*columns, *rows}.union(*(flow.places[name] for name in columns))
        path = list(os.path.commonprefix([place.split(".") for place in places]))  # noqa: RUF071
        while path and not flow.calls.get(".".join(path)):
            path.pop()
        # Testing a scope loads all its weights, which those of several blocks might not allow.
        scope = ".".join(path)
        if flow.calls.get(scope) and not _holds_blocks(model.get_submodule(scope)):
            found.append((scope, sorted(columns, key=order.__getitem__), list(rows)))
    return sorted(found, key=lambda each: (-len(each[1]) - len(each[2]), order[each[1][0]]))


def _holds_blocks(scope: nn.Module) -> bool:
    lists = (m for m in scope.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
    return any(sum(any(map(id, child.children())) for child in each) > 1 for each in lists)


def _guesses(
    scope: nn.Module, columns: tuple[str, ...], rows: tuple[str, ...], ranks: int
) -> Iterator[Pairing]:
    inner = {features(scope.get_submodule(name))[0] for name in rows}
    widths = [features(scope.get_submodule(name))[1] for name in columns]
    if len(inner) == 1:
        for heads in guess_heads(callers(scope, columns), inner.pop(), widths, ranks):
            yield from (Pairing("", columns, rows, heads, resizes) for resizes in (False, True))


def _kind_of(scope: nn.Module) -> Hashable:
    """Describe a module, so that one test can stand for all layers that differ only by number."""

    def settings(module: nn.Module) -> Iterator[Hashable]:
        for name, value in vars(module).items():
            if name in ("layer_idx", "layer_id", "layer_number") or isinstance(value, dict | set):
                continue
            if isinstance(value, int | float | str | None):
                yield name, value
            elif callable(value) or name == "config":
                yield name, id(value)

    shapes = tuple((name, weight.shape) for name, weight in scope.named_parameters())
    return shapes, tuple((type(module), *settings(module)) for module in scope.modules())
