"""The trial that checks the links of a gang, through the process group that any trial gets."""

import time

import torch
import torch.distributed as dist

from rungway.common import size_limits
from rungway.common.doctor import passed
from rungway.trial import Trial
from rungway.wire import Check

_MESSAGE_BYTES = {"cuda": 128 * size_limits.MIB, "cpu": 8 * size_limits.MIB}
_MOST_ROUNDS = 10
_TIMING_SECONDS = 2


def _timed_sum(message: torch.Tensor) -> float:
    """Sum the message over the ranks, check the result, and return the slowest rank's seconds."""
    rank, size = dist.get_rank(), dist.get_world_size()
    message.fill_(rank + 1)
    dist.all_reduce(ready := torch.ones(1, device=message.device))
    ready.item()  # All ranks start together, with their devices idle.
    began = time.perf_counter()
    dist.all_reduce(message)
    message[0].item()
    seconds = torch.tensor(time.perf_counter() - began, device=message.device)
    if wrong := int((message != size * (size + 1) // 2).sum()):
        raise RuntimeError(f"an all-reduce gave {wrong} wrong sums of {len(message)}")
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def _pass_around(device: torch.device) -> None:
    """Send to the next rank, as a pipeline does. NCCL connects anew for such messages."""
    rank, size = dist.get_rank(), dist.get_world_size()
    sent, received = (torch.full((1024,), value, device=device) for value in (float(rank), -1.0))
    operations = [
        dist.P2POp(dist.irecv, received, before := (rank - 1) % size),
        dist.P2POp(dist.isend, sent, (rank + 1) % size),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    if not bool((received == before).all()):
        raise RuntimeError(f"a message from rank {before} arrived changed")


def check_links(device: torch.device) -> Check:
    message = torch.empty(_MESSAGE_BYTES[device.type] // 4, dtype=torch.float32, device=device)
    _timed_sum(message)  # The first one also connects the ranks.
    times = [_timed_sum(message)]
    while len(times) < _MOST_ROUNDS and sum(times) < _TIMING_SECONDS:
        times.append(_timed_sum(message))
    if (size := dist.get_world_size()) > 1:
        _pass_around(device)
    # This is the bus bandwidth of NCCL's own tests, which compares with a link's rated speed.
    rate = 2 * (size - 1) / size * message.nbytes / min(times)
    detail = f"{size} ranks summed and sent rightly, at a bus bandwidth of {rate / 1e9:.3g} GB/s"
    return passed("links", detail) | {"bytes_per_second": rate}


def main(trial: Trial) -> None:
    trial.note(check=check_links(torch.device(trial.device)))
    trial.report(checks=1)
