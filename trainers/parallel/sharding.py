"""`shard_weights`: gathers each block's weights from the data ranks only while it computes.

FSDP's own hooks follow each rank's path through the model. If one rank skipped a layer or an
expert, its collectives would pair with those of another block. So the blocks take turns in the
traced order, and a rank that skips one still joins its collectives.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_leaves, tree_map_only

from rungway.common import size_limits
from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.heap import return_freed_memory
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.lines import current_line
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.sharded_units import Holder, Unit, places_of

_LARGE_BYTES = 64 * size_limits.MIB


def can_shard(weight: nn.Parameter) -> bool:
    return weight.ndim > 0 and weight.numel() > 0 and weight.is_floating_point()


def rows_of(rows: int, replica: int, replicas: int) -> range:
    """Return the rows of a weight that FSDP gives to a data rank. The last may get none."""
    each = -(-rows // replicas)
    return range(rows)[replica * each : (replica + 1) * each]


def _own_weights(
    root: nn.Module, known: Sequence[Sequence[ChunkPlan]]
) -> Iterator[tuple[int, nn.Module, list[nn.Parameter]]]:
    """Yield in order each block that is called once, with its chunk and what only it uses."""
    weights, users = dict(root.named_parameters()), defaultdict(set)
    for plans in known:
        calls = Counter[str]()
        for chunk, plan in enumerate(plans):
            for node in plan.own_nodes:
                calls[node.name] += 1
                for name in node.weights:
                    users[weights[name]].add((chunk, node.name, node.kind, calls[node.name]))
    for chunk, plan in enumerate(known[0]):
        for node in (node for node in plan.own_nodes if node.is_block):
            block, only = root.get_submodule(node.name), {(chunk, node.name, node.kind, 1)}
            yield chunk, block, [w for w in block.parameters() if users[w] == only]


@dataclass
class Turns:
    """One micro-batch's place in a chunk's order of blocks, which starts again after its end."""

    units: list[Unit]
    trains: bool
    at: int = -1
    markers: list[Tensor] = field(default_factory=list)
    """Further roots for the backward pass. Each is reached just before its block."""


class ShardedWeights:
    """Shards a rank's weights in place. What several blocks use stays gathered for a batch."""

    def __init__(
        self,
        model: nn.Module,
        root: nn.Module,
        known: Sequence[Sequence[ChunkPlan]],
        weights: Sequence[nn.Parameter],
        group: Communicator,
        device: torch.device,
        recomputes: bool,
    ) -> None:
        """`group` has the data ranks that hold the same `weights`. `root` is what was traced."""
        self._group, self._prefetches = group, device.type != "cpu"
        # Gathering fragments the host's heap, which would double a rank's peak.
        self._is_large = device.type == "cpu" and sum(w.nbytes for w in weights) >= _LARGE_BYTES
        self._trim()
        mesh = DeviceMesh.from_group(group.group, device.type)
        places = places_of(model)
        unit_of = functools.partial(Unit, places=places, mesh=mesh, group=group, device=device)
        left = dict.fromkeys(weights)
        self._of_chunk: dict[int, list[Unit]] = defaultdict(list)
        self._lookups: set[Unit] = set()  # whose backward pass does not read the weights
        self._wrapped: list[tuple[nn.Module, Any]] = []
        for chunk, block, own in list(_own_weights(root, known)):
            own = [weight for weight in own if weight in left]
            # A norm between two blocks is too small to be worth three collectives.
            if any(weight.ndim > 1 for weight in own):
                dtype = max(own, key=Tensor.numel).dtype
                unit = unit_of([weight for weight in own if weight.dtype == dtype])
                for weight in unit.weights:
                    del left[weight]
                self._wrap(block, unit)
                self._of_chunk[chunk].append(unit)
                if type(block) is nn.Embedding and not recomputes:
                    self._lookups.add(unit)
        dtypes = dict.fromkeys(weight.dtype for weight in left)
        self._shared = [unit_of([w for w in left if w.dtype == dtype]) for dtype in dtypes]
        self._units = [*self._shared, *(u for units in self._of_chunk.values() for u in units)]
        self._root: Any = Holder([unit.holder for unit in self._units])
        fully_shard(self._root, mesh=mesh, ignored_params=set(self._root.parameters()))
        self._root()
        for unit in self._units:
            unit.point_at_rows()  # FSDP may have moved them as it set itself up.
        self._trim()
        self._anchor = torch.empty(0, requires_grad=True)
        self._turns: Turns | None = None
        self._running: Unit | None = None
        self._open: dict[Unit, None] | None = None  # in a backward pass, what is yet to be reduced

    def _trim(self) -> None:
        if self._is_large:
            return_freed_memory(eagerly=True)

    def _wrap(self, block: nn.Module, unit: Unit) -> None:
        self._wrapped.append((block, vars(block).get("forward")))
        wrapped = functools.partial(self._call, unit, block.forward)
        vars(block)["forward"] = functools.update_wrapper(wrapped, block.forward, updated=())

    def close(self) -> None:
        if self._is_large:
            return_freed_memory(eagerly=False)
        while self._wrapped:
            block, own = self._wrapped.pop()
            del vars(block)["forward"]
            if own is not None:
                vars(block)["forward"] = own

    def _call(self, unit: Unit, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._open is not None:  # The block is being recomputed.
            unit.gather()
            self._open[unit] = None
            return forward(*args, **kwargs)
        if unit is self._running:
            return forward(*args, **kwargs)
        if (turns := self._turns) is None:
            raise LayoutError(
                f"the code at {current_line()} runs the model, of which `shard_weights` leaves "
                "each rank only a part; call the trainer's `predict`"
            )
        if self._running or unit not in turns.units:
            raise LayoutError(
                f"the code at {current_line()} calls a block in another place than when it was "
                "traced, where `shard_weights` cannot gather it; use `shard_optimizer`"
            )
        while self._next(turns, goes_on=True) is not unit:
            self._leave(turns)
        self._running = unit
        try:
            result = _without_views(forward(*args, **kwargs), unit)
        finally:
            self._running = None
        self._leave(turns)
        if turns.trains:
            # Autograd runs the latest node first, so this one comes before all of the block's.
            with torch.enable_grad():
                turns.markers.append(marker := self._anchor.clone())
            marker.register_hook(functools.partial(self._go_back, turns.at))  # type: ignore[no-untyped-call]
        return result

    def _next(self, turns: Turns, goes_on: bool) -> Unit | None:
        """Gather the next block. After the last, start again if any rank `goes_on`."""
        place = (turns.at + 1) % len(turns.units)
        if place == 0 and turns.at >= 0 and not self._on_any_rank([goes_on])[0]:
            return None
        turns.at += 1
        turns.units[place].gather()
        if self._prefetches and place + 1 < len(turns.units):
            turns.units[place + 1].prefetch()
        return turns.units[place]

    @staticmethod
    def _leave(turns: Turns) -> None:
        unit = turns.units[turns.at % len(turns.units)]
        if not (turns.trains and unit is turns.units[-1]):  # The backward pass starts with it.
            unit.free()

    def _on_any_rank(self, flags: list[bool]) -> list[bool]:
        counts = torch.tensor(flags, dtype=torch.float32, device="cpu")
        self._group.all_reduce(counts)
        return [count > 0 for count in counts.tolist()]

    @contextlib.contextmanager
    def forward(self, chunk: int, trains: bool) -> Iterator[Turns]:
        """Surround a chunk's forward pass."""
        for unit in self._shared:
            unit.gather()
        self._turns = turns = Turns(self._of_chunk[chunk], trains)
        yield turns
        while turns.units and self._next(turns, goes_on=False):
            self._leave(turns)
        self._turns = None

    @contextlib.contextmanager
    def backward(self, turns: Turns) -> Iterator[None]:
        """Surround a backward pass, whose roots must include the markers."""
        self._turns, self._open = turns, {}
        turns.at += 1
        # With a thread for each device, autograd would keep no order between the devices' nodes.
        with torch.autograd.set_multithreading_enabled(False):
            yield
        self._go_back(-1)
        self._turns = self._open = None

    def _go_back(self, to: int, _: Tensor | None = None) -> None:
        """Reduce the gradients of every turn after this one, and gather its block."""
        turns = self._turns
        assert turns
        while turns.at > to:
            for unit in self._open or ():
                unit.reduce()
            self._trim()
            turns.at, self._open = turns.at - 1, {}
            if turns.at >= 0:
                place = turns.at % len(turns.units)
                self._open[unit := turns.units[place]] = None
                if unit not in self._lookups:
                    unit.gather()
                if self._prefetches and place and turns.units[place - 1] not in self._lookups:
                    turns.units[place - 1].prefetch()

    def finish(self) -> None:
        """End a batch: give each weight the summed gradient of its rows."""
        if any(weight.grad is not None for unit in self._units for weight in unit.weights):
            raise LayoutError(
                "the model or the loss keeps a weight outside its module, as in a list, and "
                "`shard_weights` has cut that one down; read it from its module each time"
            )
        for unit in self._shared:
            unit.reduce()
        self._root._get_fsdp_state()._root_post_backward_final_callback()
        used = iter(self._on_any_rank([flag for unit in self._units for flag in unit.used]))
        for unit in self._units:
            unit.hand_over([next(used) for _ in unit.weights])

    def rest(self) -> None:
        """Free whatever is gathered. This does not communicate, so it may follow a failure."""
        self._turns = self._open = None
        for unit in self._units:
            unit.free()


def _without_views(result: Any, unit: Unit) -> Any:
    """Copy the results that are views of the weights, as a table of positions may be."""
    storages = unit.storages()

    def is_view(leaf: Any) -> bool:
        is_dense = type(leaf) in (Tensor, nn.Parameter) and leaf.layout == torch.strided
        return is_dense and leaf.untyped_storage().data_ptr() in storages

    if not any(map(is_view, tree_leaves(result))):
        return result
    return tree_map_only(Tensor, lambda leaf: leaf.clone() if is_view(leaf) else leaf, result)
