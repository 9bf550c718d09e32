"""How a gang's ranks find each other, and the variables and process group that they then share."""

import os
import socket
import time
from datetime import timedelta
from urllib.parse import urlsplit

from rungway.common.http import address_towards
from rungway.common.protocol import Address, GangPlacement, Launch
from rungway.trainers.channel.job_channel import JobChannel
from rungway.trainers.channel.retrying_client import RetryingClient
from rungway.trainers.common.errors import LoadError
from rungway.trainers.gang.follower import GangFollower, start_heartbeat
from rungway.trainers.gang.leader import GangLeader
from rungway.trainers.gang.rank_group import RankGroup
from rungway.trainers.process.meter import Meter

_LOOPBACK = "127.0.0.1"
_COLLECTIVE_TIMEOUT = timedelta(minutes=10)


def _export(place: GangPlacement, own: str, leaders: str) -> None:
    """Set the variables that torchrun sets, except for the port."""
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), place["rank"]),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), place["size"]),
        "LOCAL_RANK": place["local_rank"],
        "LOCAL_WORLD_SIZE": place["local_size"],
        "GROUP_RANK": place["node_rank"],
        "MASTER_ADDR": leaders,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    import psutil  # A lone worker never pays for this import.

    # By default gloo uses the host name's address, which is often a loopback address, and NCCL
    # takes the first interface that it finds, which may be a bridge or a VPN.
    interfaces = psutil.net_if_addrs()
    for interface, addresses in interfaces.items():
        if any(address.address == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            # Without the "=", NCCL reads a prefix, so eth1 would also match eth10.
            is_prefix = sum(name.startswith(interface) for name in interfaces) > 1
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "=" * is_prefix + interface)


def lead(launch: Launch, channel: JobChannel) -> RankGroup:
    """Set up the rank group on rank 0, and wait for the other ranks."""
    if (place := launch.get("place")) is None:
        return RankGroup()
    client = RetryingClient(launch)
    client.call("POST", "heartbeat")  # This finds the active service.
    host = address_towards(urlsplit(client.url).hostname)  # Every node can reach the service.
    _export(place, host, host)

    def announce(port: int) -> None:
        client.call("PUT", "address", Address(host=host, port=port))

    secret, meter = launch["token"].encode(), channel.client.meter
    return GangLeader(place["size"], host, secret, announce, channel.fail_job, meter.add_usage)


def follow(launch: Launch, client: RetryingClient, meter: Meter) -> RankGroup:
    """Wait for rank 0's address, and connect to it."""
    place, heartbeat_client = launch["place"], RetryingClient(launch)
    beat = f"heartbeat?rank={place['rank']}"
    start_heartbeat(
        lambda: heartbeat_client.call("POST", beat), min(launch["lease_seconds"] / 4, 2)
    )
    while (address := client.call("GET", "address")) is None:
        time.sleep(0.05)
    _export(place, address_towards(address["host"]), address["host"])
    where = (address["host"], address["port"])
    return GangFollower(place["rank"], place["size"], where, launch["token"].encode(), meter)


def require_torch() -> None:
    try:
        import torch.distributed  # noqa: F401
    except ImportError:
        raise LoadError("a function on several ranks needs torch: pip install torch") from None


def join_process_group(rank_group: RankGroup, gpus: float) -> None:
    """Create torch's process group, unless the one from an earlier trial still exists."""
    import torch.distributed as dist

    if rank_group.broadcast(all(rank_group.gather(dist.is_initialized()))):
        return
    if dist.is_initialized():
        dist.destroy_process_group()
    # Given a port and no socket, the store would listen on every interface.
    listener = (
        None
        if rank_group.rank
        else socket.create_server((os.environ["MASTER_ADDR"], 0), backlog=rank_group.size)
    )
    port = rank_group.broadcast(listener.getsockname()[1] if listener else 0)
    os.environ["MASTER_PORT"] = str(port)
    store = dist.TCPStore(  # type: ignore[attr-defined]
        os.environ["MASTER_ADDR"],
        port,
        rank_group.size,
        is_master=rank_group.rank == 0,
        timeout=_COLLECTIVE_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )
    # NCCL refuses ranks that share a GPU, which ranks with a fraction of one may.
    backend = "cpu:gloo,cuda:nccl" if gpus >= 1 else "gloo"
    # Every group that is made without a timeout takes this one, the trial's subgroups included.
    dist.distributed_c10d.default_pg_timeout = _COLLECTIVE_TIMEOUT
    dist.init_process_group(backend, store=store, rank=rank_group.rank, world_size=rank_group.size)


def form_single_rank_gang(joins: bool) -> None:
    """Make this process a gang of one, for `rungway check`."""
    place = GangPlacement(rank=0, size=1, local_rank=0, local_size=1, node_rank=0, devices="")
    _export(place, _LOOPBACK, _LOOPBACK)
    os.environ["MASTER_PORT"] = "0"
    if joins:
        require_torch()
        join_process_group(RankGroup(), gpus=0)
