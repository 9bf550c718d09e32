"""Puts each rank in a network namespace of its own, behind a link with a delay and a rate.

The packets pass through this process, as not every kernel has netem. It needs root and iproute2.
"""

import contextlib
import ctypes
import fcntl
import heapq
import itertools
import os
import select
import socket
import struct
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

DELAY_SECONDS, BYTES_A_SECOND = 0.001, 125e6
_CLONE_NEWNET, _TUNSETIFF, _BARE_TUN = 0x40000000, 0x400454CA, 0x1001
_PACKET = 65000


@contextlib.contextmanager
def switch(ranks: int) -> Iterator[str]:
    """Gives the folder that each rank passes to `move_in`."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as door:
        door.bind(f"{folder}/door")
        door.listen(ranks)
        threading.Thread(target=_relay, args=[door, ranks], daemon=True).start()
        yield folder


def move_in(folder: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    cable = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(cable, _TUNSETIFF, struct.pack("16sH", b"slow", _BARE_TUN))
    address = f"address add 10.78.0.{rank + 1}/24 dev slow"
    for command in ("link set lo up", address, f"link set slow mtu {_PACKET} up"):
        subprocess.run(["ip", *command.split()], check=True)
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(f"{folder}/door")
        socket.send_fds(line, [bytes([rank + 1])], [cable])
    os.environ["GLOO_SOCKET_IFNAME"] = "slow"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)


def _relay(door: socket.socket, ranks: int) -> None:
    cables: dict[int, int] = {}  # by the last byte of the address
    for _ in range(ranks):
        with door.accept()[0] as line:
            (host,), (cables[host],), *_ = socket.recv_fds(line, 1, 1)
    sending, receiving = (dict.fromkeys(cables.values(), 0.0) for _ in range(2))
    flying: list[tuple[float, int, int, bytes]] = []
    order = itertools.count()
    while True:
        patience = max(flying[0][0] - time.monotonic(), 0) if flying else None
        for source in select.select(cables.values(), [], [], patience)[0]:
            packet = os.read(source, _PACKET)
            if packet[0] >> 4 == 4 and (target := cables.get(packet[19])):
                seconds = len(packet) / BYTES_A_SECOND
                sending[source] = max(sending[source], time.monotonic()) + seconds
                receiving[target] = max(receiving[target] + seconds, sending[source])
                due = receiving[target] + DELAY_SECONDS
                heapq.heappush(flying, (due, next(order), target, packet))
        while flying and flying[0][0] <= time.monotonic():
            os.write(*heapq.heappop(flying)[2:])
