"""Collectives through memory that the ranks of one host share.

The memory is anonymous, so a killed rank leaves nothing behind. The ranks synchronize over sockets,
because then waiting takes no core, a dead peer shows as a closed socket, and the kernel orders the
writes.
"""

import contextlib
import ctypes
import math
import mmap
import os
import secrets
import socket
import struct
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rungway.trainers.parallel.collectives.methods import LARGEST_SEGMENT, Method

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


class SharedMemory:
    """A double buffer for each rank, so it can fill one while slower ranks read the other."""

    def __init__(self, rank: int, ranks: int, peers: list[socket.socket], memory: int) -> None:
        """Map the memory. `peers` has a socket to rank 0, or on rank 0 one to each other rank."""
        self._rank, self._ranks, self._peers = rank, ranks, peers
        self._bytes = torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8)
        self._typed: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}
        self._turn = 0

    def close(self) -> None:
        for peer in self._peers:
            peer.close()

    def all_reduce(self, method: Method, flat: Tensor) -> None:
        for part in _segments(flat, method):
            buffers = self._next_buffers(part)
            buffers[self._rank].copy_(part)
            self._barrier()
            if method.algorithm == "shared":
                _add_up(buffers, out=part)
                continue
            start, stop = (len(part) * (self._rank + end) // self._ranks for end in (0, 1))
            _add_up([buffer[start:stop] for buffer in buffers], out=buffers[0][start:stop])
            self._barrier()
            part.copy_(buffers[0])

    def broadcast(self, method: Method, flat: Tensor, root: int) -> None:
        for part in _segments(flat, method):
            buffer = self._next_buffers(part)[0]
            if self._rank == root:
                buffer.copy_(part)
            self._barrier()
            if self._rank != root:
                part.copy_(buffer)

    def _next_buffers(self, part: Tensor) -> list[Tensor]:
        if part.dtype not in self._typed:
            halves = self._bytes.view(part.dtype).view(2, self._ranks, -1)
            self._typed[part.dtype] = [half.unbind() for half in halves]
        self._turn ^= 1
        length = len(part)
        return [buffer[:length] for buffer in self._typed[part.dtype][self._turn]]

    def _barrier(self) -> None:
        """Wait for all ranks. The last peer is released early, since only it is still awaited."""
        *others, last = self._peers
        try:
            for peer in others:
                _await_signal(peer)
            last.send(b".")
            _await_signal(last)
            for peer in others:
                peer.send(b".")
        except OSError as error:
            self.close()  # Closing tells the other ranks.
            raise RuntimeError(f"another rank has died or frozen ({error})") from None


def _await_signal(peer: socket.socket) -> None:
    if not peer.recv(1):
        raise ConnectionResetError("it hung up")


def _segments(flat: Tensor, method: Method) -> tuple[Tensor, ...]:
    length = method.segment // flat.element_size()
    return (flat,) if len(flat) <= length else torch.split(flat, length)


def _add_up(buffers: list[Tensor], out: Tensor) -> None:
    torch.add(buffers[0], buffers[1], out=out)
    for buffer in buffers[2:]:
        out.add_(buffer)


def host_id() -> str:
    """Return an ID that is equal for ranks with the same kernel and network namespace."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/net"
        )
    except OSError:  # Outside Linux, ranks communicate as if over a network.
        return secrets.token_hex()


def connect(group: Any, timeout: timedelta) -> SharedMemory | None:
    """Set up shared memory for a group, or return None unless it is all on one Linux host.

    All ranks of the group must call it.
    """
    rank, ranks = group.rank(), group.size()
    nonce = torch.tensor([secrets.randbits(63)])
    with contextlib.ExitStack() as cleanup:
        own = socket.socket(socket.AF_UNIX)
        reachable = torch.tensor([0])
        if rank == 0:
            cleanup.enter_context(own)
            with contextlib.suppress(OSError):
                own.bind(_address(nonce))
                own.listen(ranks)
                reachable += hasattr(_LIBC, "memfd_create")
        dist.broadcast(nonce, group=group, group_src=0)
        if rank:
            reachable += own.connect_ex(_address(nonce)) == 0
        dist.all_reduce(reachable, group=group)
        if reachable < ranks:
            own.close()
            return None
        if rank:
            peers, (memory,) = [own], socket.recv_fds(own, 1, 1)[1]
        else:
            peers, memory = _accept_peers(own, ranks - 1), _anonymous_memory()
            os.ftruncate(memory, 2 * ranks * LARGEST_SEGMENT)
            for peer in peers:
                socket.send_fds(peer, [b"."], [memory])
        cleanup.callback(os.close, memory)
        limit = struct.pack("ll", math.ceil(timeout.total_seconds()), 0)
        for peer in peers:
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        return SharedMemory(rank, ranks, peers, memory)


def _anonymous_memory() -> int:
    """Call `memfd_create` through libc, since Conda's builds of Python lack it in `os`."""
    memory: int = _LIBC.memfd_create(b"rungway-collectives", _MFD_CLOEXEC)
    if memory < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def _address(nonce: Tensor) -> str:
    return f"\0rungway-{int(nonce)}"


def _accept_peers(listener: socket.socket, count: int) -> list[socket.socket]:
    """Accept `count` connections from this user. Any other user of the host could connect too."""
    peers: list[socket.socket] = []
    while len(peers) < count:
        peer, _ = listener.accept()
        _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        peers.append(peer) if user == os.geteuid() else peer.close()
    return peers
