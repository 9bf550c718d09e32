"""What the ranks of a gang do together to save a checkpoint, and to open one."""

import contextlib
import functools
import io
import math
import pickle
import sys
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rungway.common.checksums import Checksum, DamagedCheckpoint
from rungway.common.protocol import Checkpoint, Job
from rungway.trainers.checkpoints import devices
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.checkpoints.tracking import Handle
from rungway.trainers.common import randomness
from rungway.trainers.gang.rank_group import RankGroup

RankState = dict[str, Any]


def open_together(
    checkpoints: Checkpoints, job: Job, rank_group: RankGroup, cleanup: contextlib.ExitStack
) -> Path:
    """Open a job's checkpoint. Each rank verifies a share of it, and all raise if it is damaged."""
    assert job["checkpoint"]
    share, damage = slice(rank_group.rank, None, rank_group.size), None
    try:
        opening = checkpoints.open(job["checkpoint"], job.get("checkpoint_size", 0), share)
        folder = cleanup.enter_context(opening)
    except DamagedCheckpoint as error:
        damage = str(error)
    if damage := rank_group.broadcast(next(filter(None, rank_group.gather(damage)), None)):
        raise DamagedCheckpoint(damage)
    return folder


def own_states(
    rank_group: RankGroup,
    tracked: Mapping[str, Handle],
    states: Mapping[str, Any],
    attributes: bytes | None,
) -> list[RankState]:
    """Gather the other ranks' random generators and unreplicated objects on rank 0."""
    if rank_group.size == 1:
        return []
    sizes = {
        name: _size(handle.model) for name, handle in tracked.items() if handle.model is not None
    }
    own = {name: states[name] for name, handle in tracked.items() if not handle.is_shared}
    state: RankState = {"random": randomness.capture()} | _on_host(own if rank_group.rank else {})
    state["attributes"] = attributes if rank_group.rank else None
    for name, sharded in _sharded(states).items():
        if rank_group.rank and sharded.own:
            devices.save(sharded.own, file := io.BytesIO())
            state.setdefault("entries", {})[name] = file.getvalue()
    # Plain bytes, or torch would try to pass its tensors through shared memory.
    gathered = rank_group.gather((sizes, pickle.dumps(state)))
    for rank, (theirs, _) in enumerate(gathered):
        for name in sizes.keys() & theirs.keys():
            if abs(sizes[name] - theirs[name]) > 1e-4 * sizes[name]:
                raise ValueError(
                    f"cannot save {name} whole: its weights differ between ranks 0 and {rank}. "
                    "Wrap it in DistributedDataParallel, or save each part under "
                    "trial.checkpoint_dir with the rank in its name"
                )
    return [pickle.loads(state) for _, state in gathered[1:]]


def _on_host(states: Mapping[str, Any]) -> RankState:
    """Replace each state that is on a GPU by the bytes of its file, and note its placement."""
    objects, placements = dict(states), {}
    for name, state in states.items():
        if devices.is_on_gpu(state):
            placements[name] = devices.save(state, file := io.BytesIO())
            objects[name] = file.getvalue()
    return {"objects": objects} | ({"devices": placements} if placements else {})


def _size(model: Any) -> float:
    replicated = (weight for weight in model.parameters() if not hasattr(weight, "placements"))
    with sys.modules["torch"].no_grad():
        return math.fsum(float(weight.abs().sum(dtype=float)) for weight in replicated)


def _sharded(states: Mapping[str, Any]) -> dict[str, Any]:
    shards = sys.modules.get("rungway.trainers.checkpoints.shards")  # It would import torch.
    return {n: s for n, s in states.items() if shards and isinstance(s, shards.ShardedState)}


class ShardWriter:
    """Has each rank write its own part of the sharded states. Every rank makes the same calls."""

    def __init__(self, rank_group: RankGroup, states: Mapping[str, Any]) -> None:
        self.states = dict(states)
        """What rank 0 is to save, before `finish`. It holds no values of the sharded states."""
        self._rank_group = rank_group
        self._shards: dict[str, Any] = {}
        for name, state in _sharded(states).items():
            from rungway.trainers.checkpoints.shard_files import RankShards, ShardPlan

            self._shards[name] = RankShards(state)
            if offers := rank_group.gather(pickle.dumps(self._shards[name].offers)):
                file = f"{name}.pt"
                offers = list(map(pickle.loads, offers))
                self.states[name] = ShardPlan(file, offers, state.beside(file))

    def finish(self, checkpoints: Checkpoints, saved: Checkpoint | None) -> None:
        """Add the shards to what rank 0 has `saved`, and return once all of them are durable.

        The ranks wait here, since a long wait for the storage would time a collective out.
        """
        group = self._rank_group
        files = {name: self.states[name].files for name in self._shards} if saved else {}
        checkpoint, files = group.broadcast((saved["name"] if saved else "", files))
        own: dict[str, Checksum] = {}
        for name, by_rank in files.items():
            write = functools.partial(self._shards[name].write, by_rank[group.rank])
            own |= checkpoints.add_shards(checkpoint, by_rank[group.rank].name, write)
            if saved:
                saved["size"] += sum(file.size for file in by_rank)
        if files:
            if gathered := group.gather(own):
                checkpoints.add_checksums(checkpoint, dict(ChainMap(*gathered)))
            group.decide("the end of a checkpoint", None)


class PooledFolder:
    """One rank's folder of checkpoint files. The checkpoint holds the files of all ranks."""

    def __init__(self, path: Path) -> None:
        """Note the folder's present files, so that only later changes are collected."""
        self.path = path
        self._marks = self._scan()

    def _scan(self) -> dict[str, tuple[int, int]]:
        files = (file for file in self.path.rglob("*") if file.is_file())
        return {
            str(f.relative_to(self.path)): (f.stat().st_mtime_ns, f.stat().st_size) for f in files
        }

    def pool(self, rank_group: RankGroup) -> None:
        """Copy the changed files to rank 0. If two have the same name, the lower rank's wins."""
        changed = {name for name, mark in self._scan().items() if self._marks.get(name) != mark}
        writers = {
            name: rank
            for rank, names in reversed(list(enumerate(rank_group.gather(changed))))
            for name in names
        }
        wanted = rank_group.broadcast({name: rank for name, rank in writers.items() if rank})
        for name, rank in sorted(wanted.items()):
            file = self.path / name
            contents = rank_group.gather(file.read_bytes() if rank == rank_group.rank else b"")
            if rank_group.rank == 0:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(contents[rank])
                self._marks[name] = (file.stat().st_mtime_ns, file.stat().st_size)
