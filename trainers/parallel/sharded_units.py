"""Groups of weights that FSDP2 shards by rows, and gathers and reduces together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.tracing.skeleton import is_absent

Places = Mapping[nn.Parameter, Sequence[tuple[nn.Module, str]]]
"""For each weight, the modules that have it, and its name in each."""


def places_of(model: nn.Module) -> Places:
    places = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            places[weight].append((module, name))
    return places


class Holder(nn.Module):
    """Takes FSDP's hooks and class, so that the model's own modules get neither."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)

    def forward(self) -> None:
        """Do nothing. FSDP sets itself up at the first call."""


class _InPlace:
    """FSDP's collectives for gloo, whose own ones copy the whole buffer and follow no profile."""

    def __init__(self, group: Communicator) -> None:
        self._group = group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_InPlace):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        parts = output_tensor.view(group.size(), -1)
        parts[group.rank()].copy_(input_tensor)
        for wait in [self._group.start("broadcast", part, at) for at, part in enumerate(parts)]:
            wait()


class _ReduceScatter(_InPlace):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        self._group.all_reduce(input_tensor)
        output_tensor.copy_(input_tensor.view(group.size(), -1)[group.rank()])


class Unit:
    """Weights of one type. Every rank of the mesh must make the same calls, in the same order.

    The modules get FSDP's parameters. Each original one becomes a plain view of this rank's rows,
    so the optimizer keeps its weights, and pays nothing for DTensor's dispatch.
    """

    def __init__(
        self,
        weights: list[nn.Parameter],
        places: Places,
        mesh: DeviceMesh,
        group: Communicator,
        device: torch.device,
    ) -> None:
        self.weights = weights
        self.used = [False] * len(weights)
        """Whether each weight has had a gradient on this rank since the last update."""
        self._places = [places[weight][0] for weight in weights]
        self.holder: Any = Holder(list({m: None for w in weights for m, _ in places[w]}))
        unfilled = list(filter(is_absent, weights))
        for weight in unfilled:  # Only this rank's rows are ever touched.
            weight.data = torch.empty(weight.shape, dtype=weight.dtype, device=device)
        for weight in weights:
            weight.data = weight.data.to(device).contiguous()
        others = set(self.holder.parameters()) - set(weights)
        self.holder = fully_shard(
            self.holder, mesh=mesh, reshard_after_forward=True, ignored_params=others
        )
        # Each part of the loss is weighted already, so the gradients are summed.
        self.holder.set_gradient_divide_factor(1.0)
        self.holder.set_force_sum_reduction_for_comms(True)
        if f"{device.type}:gloo" in torch.distributed.get_backend_config(group.group):
            self.holder.set_custom_all_gather(_AllGather(group))
            self.holder.set_custom_reduce_scatter(_ReduceScatter(group))
        self._sharded = self._in_the_modules()
        self._whole: list[nn.Parameter] = []
        self._is_gathered = False
        self.point_at_rows()
        for weight in unfilled:
            weight.data.fill_(torch.nan)

    def _in_the_modules(self) -> list[Any]:
        return [module._parameters[name] for module, name in self._places]

    @torch.no_grad()
    def point_at_rows(self) -> None:
        for weight, sharded in zip(self.weights, self._sharded, strict=True):
            weight.data = sharded.to_local()

    def prefetch(self) -> None:
        self.holder.unshard(async_op=True)

    def gather(self) -> None:
        if not self._is_gathered:
            self.holder.unshard()
            self._is_gathered, self._whole = True, self._whole or self._in_the_modules()

    def free(self) -> None:
        self.holder.reshard()
        self._is_gathered = False

    def storages(self) -> set[int]:
        return {whole.untyped_storage().data_ptr() for whole in self._whole}

    def reduce(self) -> None:
        """Add the sum of the ranks' gradients to each rank's rows, and free the whole weights."""
        for at, whole in enumerate(self._whole):
            if whole.grad is not None:
                self.used[at] = True
                if whole.grad.is_sparse:
                    whole.grad = whole.grad.to_dense()
            # FSDP sends only the gradients that exist, and another rank may have this one.
            elif whole.requires_grad:
                whole.grad = whole.new_zeros(whole.shape)
        self.holder._get_fsdp_state()._fsdp_param_group.post_backward()
        self._is_gathered = False

    @torch.no_grad()
    def hand_over(self, used: Sequence[bool]) -> None:
        """Give the optimizer's weights their gradients, except those that no rank has `used`."""
        for weight, sharded, is_used in zip(self.weights, self._sharded, used, strict=True):
            weight.grad = sharded.grad.to_local() if is_used else None
            sharded.grad = None
        self.used = [False] * len(self.weights)
