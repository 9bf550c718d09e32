"""Collectives through memory that the ranks of one host share.

The memory has no name, so a kill leaves nothing behind. The ranks keep in step over sockets: a wait
takes no core, a dead peer reads as the end of its socket, and the kernel orders the writes.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import socket
import struct
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rungway.trainers.parallel.collectives.methods import LARGEST_SEGMENT, Method

_TIMEOUT = struct.pack("ll", 1800, 0)  # as gloo's
_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


class SharedMemory:
    """Each rank has two slots, and fills one while slower ranks may still read the other."""

    def __init__(self, rank: int, ranks: int, lines: list[socket.socket], memory: int) -> None:
        """Rank 0 has a line to each other rank."""
        self._rank, self._ranks, self._lines = rank, ranks, lines
        self._bytes = torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8)
        self._typed: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}
        self._turn = 0
        for line in lines:
            line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEOUT)

    def all_reduce(self, method: Method, flat: Tensor) -> None:
        for part in _segments(flat, method):
            slots = self._next_slots(part)
            slots[self._rank].copy_(part)
            self._meet()
            if method.algorithm == "shared":
                _add_up(slots, out=part)
                continue
            start, stop = (len(part) * (self._rank + end) // self._ranks for end in (0, 1))
            _add_up([slot[start:stop] for slot in slots], out=slots[0][start:stop])
            self._meet()
            part.copy_(slots[0])

    def broadcast(self, method: Method, flat: Tensor, root: int) -> None:
        for part in _segments(flat, method):
            slot = self._next_slots(part)[0]
            if self._rank == root:
                slot.copy_(part)
            self._meet()
            if self._rank != root:
                part.copy_(slot)

    def _next_slots(self, part: Tensor) -> list[Tensor]:
        if part.dtype not in self._typed:
            halves = self._bytes.view(part.dtype).view(2, self._ranks, -1)
            self._typed[part.dtype] = [half.unbind() for half in halves]
        self._turn ^= 1
        length = len(part)
        return [slot[:length] for slot in self._typed[part.dtype][self._turn]]

    def _meet(self) -> None:
        """Returns once all ranks have come. The last line need not wait to hear of itself."""
        *others, last = self._lines
        try:
            for line in others:
                _hear(line)
            last.send(b".")
            _hear(last)
            for line in others:
                line.send(b".")
        except OSError as error:
            for line in self._lines:  # This passes the news on.
                line.close()
            raise RuntimeError(f"another rank has died or frozen ({error})") from None


def _hear(line: socket.socket) -> None:
    if not line.recv(1):
        raise ConnectionResetError("it hung up")


def _segments(flat: Tensor, method: Method) -> tuple[Tensor, ...]:
    length = method.segment // flat.element_size()
    return (flat,) if len(flat) <= length else torch.split(flat, length)


def _add_up(slots: list[Tensor], out: Tensor) -> None:
    torch.add(slots[0], slots[1], out=out)
    for slot in slots[2:]:
        out.add_(slot)


def host_id() -> str:
    """Equal for the ranks that `connect` can join: one kernel, and one network namespace."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/net"
        )
    except OSError:  # Elsewhere than on Linux, ranks talk as if over a network.
        return secrets.token_hex()


def connect(group: Any) -> SharedMemory | None:
    """All ranks of the group call it. All get None, unless they are on one Linux host."""
    rank, ranks = group.rank(), group.size()
    nonce = torch.tensor([secrets.randbits(63)])
    with contextlib.ExitStack() as cleanup:
        own = socket.socket(socket.AF_UNIX)
        is_near = torch.tensor([0])
        if rank == 0:
            cleanup.enter_context(own)
            with contextlib.suppress(OSError):
                own.bind(_address(nonce))
                own.listen(ranks)
                is_near += hasattr(_LIBC, "memfd_create")
        dist.broadcast(nonce, group=group, group_src=0)
        if rank:
            is_near += own.connect_ex(_address(nonce)) == 0
        dist.all_reduce(is_near, group=group)
        if is_near < ranks:
            own.close()
            return None
        if rank:
            lines, (memory,) = [own], socket.recv_fds(own, 1, 1)[1]
        else:
            lines, memory = _admit(own, ranks - 1), _nameless_memory()
            os.ftruncate(memory, 2 * ranks * LARGEST_SEGMENT)
            for line in lines:
                socket.send_fds(line, [b"."], [memory])
        cleanup.callback(os.close, memory)
        return SharedMemory(rank, ranks, lines, memory)


def _nameless_memory() -> int:
    """Conda's builds of Python have no `os.memfd_create`."""
    memory: int = _LIBC.memfd_create(b"rungway-collectives", _MFD_CLOEXEC)
    if memory < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def _address(nonce: Tensor) -> str:
    return f"\0rungway-{int(nonce)}"


def _admit(door: socket.socket, count: int) -> list[socket.socket]:
    """Any user of the host could knock."""
    lines: list[socket.socket] = []
    while len(lines) < count:
        line, _ = door.accept()
        _, user, _ = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        lines.append(line) if user == os.geteuid() else line.close()
    return lines
