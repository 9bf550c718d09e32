"""How a gang's ranks find each other, and the variables and process group that they then share."""

import os
import socket
import time
from urllib.parse import urlsplit

from rungway.common.protocol import Address, GangPlacement, Launch
from rungway.trainers.common.errors import LoadError
from rungway.trainers.gang.follower import Follower, keep_beating
from rungway.trainers.gang.leader import Leader
from rungway.trainers.gang.rank_group import RankGroup
from rungway.trainers.worker.job_channel import JobChannel
from rungway.trainers.worker.meter import Meter
from rungway.trainers.worker.retrying_client import RetryingClient

_LOOPBACK = "127.0.0.1"


def _own_address(url: str) -> str:
    """The address by which this node reaches the service is one that the other nodes can reach."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, 1))  # This picks a route, and sends nothing.
        return str(probe.getsockname()[0])


def _export(place: GangPlacement, own: str, leaders: str) -> None:
    """torchrun's variables, but for the port."""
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

    # Left to itself gloo takes the host name's address, which is often one of loopback's.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def lead(launch: Launch, link: JobChannel) -> RankGroup:
    if (place := launch.get("place")) is None:
        return RankGroup()
    line = RetryingClient(launch)
    line.call("POST", "heartbeat")  # This finds the active service.
    host = _own_address(line.url)
    _export(place, host, host)

    def announce(port: int) -> None:
        line.call("PUT", "address", Address(host=host, port=port))

    secret, meter = launch["token"].encode(), link.caller.meter
    return Leader(place["size"], host, secret, announce, link.fail_job, meter.hear)


def follow(launch: Launch, line: RetryingClient, meter: Meter) -> RankGroup:
    place, pulse = launch["place"], RetryingClient(launch)
    beat = f"heartbeat?rank={place['rank']}"
    keep_beating(lambda: pulse.call("POST", beat), min(launch["lease_seconds"] / 4, 2))
    while (address := line.call("GET", "address")) is None:
        time.sleep(0.05)
    _export(place, _own_address(line.url), address["host"])
    where = (address["host"], address["port"])
    return Follower(place["rank"], place["size"], where, launch["token"].encode(), meter)


def require_torch() -> None:
    try:
        import torch.distributed  # noqa: F401
    except ImportError:
        raise LoadError("a function on several ranks needs torch: pip install torch") from None


def join_process_group(crew: RankGroup, gpus: float) -> None:
    """Makes one unless there is one: it lasts from trial to trial, if no trial destroys it."""
    import torch
    import torch.distributed as dist

    if crew.agree(all(crew.gather(dist.is_initialized()))):
        return
    if dist.is_initialized():
        dist.destroy_process_group()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Given a port and no socket, the store would listen on every interface.
    door = (
        None
        if crew.rank
        else socket.create_server((os.environ["MASTER_ADDR"], 0), backlog=crew.size)
    )
    port = crew.agree(door.getsockname()[1] if door else 0)
    os.environ["MASTER_PORT"] = str(port)
    store = dist.TCPStore(  # type: ignore[attr-defined]
        os.environ["MASTER_ADDR"],
        port,
        crew.size,
        is_master=crew.rank == 0,
        master_listen_fd=door.detach() if door else None,
    )
    # NCCL refuses ranks that share a GPU, which ranks with a fraction of one may.
    backend = "cpu:gloo,cuda:nccl" if gpus >= 1 else "gloo"
    dist.init_process_group(backend, store=store, rank=crew.rank, world_size=crew.size)


def stand_alone(joins: bool) -> None:
    """Make this process a gang of one, for `rungway check`."""
    place = GangPlacement(rank=0, size=1, local_rank=0, local_size=1, node_rank=0, devices="")
    _export(place, _LOOPBACK, _LOOPBACK)
    os.environ["MASTER_PORT"] = "0"
    if joins:
        require_torch()
        join_process_group(RankGroup(), gpus=0)
