"""A process group that picks the method for each collective from a profile."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rungway.trainers.parallel.collectives import shared
from rungway.trainers.parallel.collectives.messages import exchange
from rungway.trainers.parallel.collectives.methods import GLOO, Collective, Method
from rungway.trainers.parallel.collectives.profile import UNTUNED, Locality, Profile, table_for

Wait = Callable[[], object]
# A pipeline's messages have the tag 0, and each thread's must keep their own order.
_TAG, _BACKGROUND_TAG = 1, 2


def timeout_of(group: Any) -> timedelta:
    """Return a process group's timeout. Torch does not pass it on to new groups."""
    timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    return timeout


class Communicator:
    """Runs collectives on a group. All ranks must start and await them in the same order."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self._table = UNTUNED
        self._background = ThreadPoolExecutor(1)

    @functools.cached_property
    def memory(self) -> shared.SharedMemory | None:
        """The group's shared memory, if it has any. All ranks must first read this together."""
        return shared.connect(self.group, timeout_of(self.group))

    def destroy(self) -> None:
        """Free the group's buffers, sockets and threads. All its ranks must call it."""
        self._background.shutdown()
        dist.destroy_process_group(self.group)
        self.group = None
        if memory := vars(self).pop("memory", None):  # Reading the property would set it up.
            memory.close()

    def follow(self, profiles: Mapping[Locality, Profile]) -> None:
        """Pick methods from now on by the profile that matches this group's locality."""
        profile = profiles.get("host" if self.memory else "network") if profiles else None
        self._table = table_for(profile, self.group.size())

    def method_for(self, collective: Collective, tensor: Tensor) -> Method:
        """Return the method for a tensor, the same on all ranks. GPU tensors use the back end's."""
        return self._table[collective][tensor.nbytes.bit_length()] if tensor.is_cpu else GLOO

    def all_reduce(self, tensor: Tensor) -> None:
        self.run("all_reduce", self.method_for("all_reduce", tensor), tensor)

    def start(self, collective: Collective, tensor: Tensor, root: int = 0) -> Wait:
        """Start a collective, and return a function that waits for it.

        A shared-memory method runs only in that function, since it needs this rank's core and has
        no network time to overlap.
        """
        method = self.method_for(collective, tensor)
        if method == GLOO:
            return self._start_own(collective, tensor, root)
        if method.shares_memory:
            return functools.partial(self.run, collective, method, tensor, root)
        arguments = (collective, method, tensor, root, _BACKGROUND_TAG)
        return self._background.submit(self.run, *arguments).result

    def run(
        self, collective: Collective, method: Method, tensor: Tensor, root: int = 0, tag: int = _TAG
    ) -> None:
        """Run a collective in place. `root` is a rank within the group."""
        if method == GLOO:
            self._start_own(collective, tensor, root)()
            return
        dense = tensor.detach().contiguous()
        flat = dense.view(-1)
        if method.sends_messages:
            exchange(self.group, tag, collective, method, flat, root)
        elif self.memory is None:
            raise ValueError(f"{method} needs all its ranks on one host")
        elif collective == "all_reduce":
            self.memory.all_reduce(method, flat)
        else:
            self.memory.broadcast(method, flat, root)
        if not tensor.is_contiguous():
            tensor.detach().copy_(dense)

    def _start_own(self, collective: Collective, tensor: Tensor, root: int) -> Wait:
        work: Any
        if collective == "all_reduce":
            work = dist.all_reduce(tensor, group=self.group, async_op=True)
        else:
            work = dist.broadcast(tensor, group=self.group, group_src=root, async_op=True)
        wait: Wait = work.wait
        return wait
