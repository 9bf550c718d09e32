"""Shards a model's layers in place, so that its modules and weights keep their names."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from rungway.trainers.parallel.tensor import layers
from rungway.trainers.parallel.tensor.group import Shard, TensorGroup
from rungway.trainers.parallel.tensor.pairing import PairedLayers, Pairing
from rungway.trainers.parallel.tracing.trace import Trace

SPLIT_VOCABULARY = 1024
"""The rows from which an embedding is worth an all-reduce."""

_BY_ELEMENT = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.Softplus, nn.Hardswish, nn.Identity, nn.Dropout),
)


class TensorPlan(NamedTuple):
    """What one rank found out about a model for all of them."""

    pairings: tuple[Pairing, ...]
    exposed: frozenset[str]
    """The weights that other code than their layer's computes with, or asks for their size."""
    called: frozenset[str]  # the modules that ran


class TensorSplitter:
    """Shards the layers that are known to be safe. Every rank computes the others in full."""

    def __init__(
        self, model: nn.Module, trace: Trace, group: TensorGroup, plan: TensorPlan | None = None
    ) -> None:
        """Follow `plan`, or else the trace's plan for a group of this size."""
        plan = plan or trace.tensor_plans.get(group.size)
        self._model, self._trace, self._group, self._plan = model, trace, group, plan
        self._names = {module: name for name, module in model.named_modules()}
        self._owners: dict[nn.Parameter, list[nn.Module]] = defaultdict(list)
        self._uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        for module in self._uses.elements():
            for weight in module.parameters(recurse=False):
                self._owners[weight].append(module)
        weights = dict(model.named_parameters())
        # A trace takes a tied weight, and those of an `out_proj`, to be used from outside.
        attentions = (m for m in self._names if type(m) is nn.MultiheadAttention)
        self._exposed = {weights[n] for n in trace.exposed if len(self._owners[weights[n]]) == 1}
        self._exposed -= {w for each in attentions for w in each.out_proj.parameters()}
        self._exposed |= {weights[name] for name in (plan.exposed if plan else ())}
        self._done: set[nn.Module] = set()
        self._shards: dict[nn.Parameter, Shard] = {}

    def _is_plain(self, layer: nn.Module) -> bool:
        """Whether nothing but the layer's own `forward` sees its weights."""
        is_changed = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
        is_changed = is_changed or nn.utils.parametrize.is_parametrized(layer)
        owners = (self._names[owner] for w in layer.parameters() for owner in self._owners[w])
        has_run = self._plan is None or not self._plan.called.isdisjoint(owners)
        is_free = self._exposed.isdisjoint(layer.parameters())
        return has_run and is_free and not is_changed and layer not in self._done

    def _is_untied(self, layer: nn.Module) -> bool:
        return all(len(self._owners[weight]) == 1 for weight in layer.parameters())

    def can_pair(self, layer: nn.Module) -> bool:
        return layers.is_linear(layer) and self._is_plain(layer) and self._is_untied(layer)

    def can_split(self, layer: nn.Module) -> bool:
        size = self._group.size
        if isinstance(layer, nn.Embedding):
            return self._can_split_vocabulary(layer)
        if type(layer) is nn.MultiheadAttention:
            is_usual = layer.in_proj_weight is not None and layer.bias_k is None
            is_usual = is_usual and not layer.add_zero_attn and layer.num_heads >= size
            return is_usual and self._is_plain(layer) and self._is_untied(layer)
        # An adapter's matrices are too small to be worth an all-reduce of their own.
        is_adapter = "lora_" in self._names[layer]
        return self.can_pair(layer) and layers.features(layer)[1] >= size and not is_adapter

    def _can_split_vocabulary(self, layer: nn.Embedding) -> bool:
        def fits(owner: nn.Module) -> bool:
            others = (weight for weight in owner.parameters() if weight is not layer.weight)
            is_head = layers.is_linear(owner) and not layers.output_dim(owner)
            is_known = is_head or isinstance(owner, nn.Embedding)
            is_alone = all(len(self._owners[weight]) == 1 for weight in others)
            return is_known and is_alone and self._is_plain(owner)

        owners = self._owners.get(layer.weight)  # type: ignore[call-overload]
        if not (self._plan and owners):
            return False
        return len(layer.weight) >= SPLIT_VOCABULARY and all(map(fits, owners))

    def split(
        self,
        is_cut: Callable[[nn.Module], bool] = lambda _: False,
        runs_whole: bool = False,
    ) -> dict[nn.Parameter, Shard]:
        """Shard the layers, also those whose weights are absent, and return each weight's shard.

        Nothing is paired in a module that `is_cut`. Unless the model `runs_whole`, with nothing
        that steps in at its blocks, the plan's pairings must each lie within a block.
        """
        # The fast path would read the weights directly, and bypass the sharded layers.
        torch.backends.mha.set_fastpath_enabled(False)
        for module, name in self._names.items():
            if (chain := list(_chain_of(module))) and name not in self._trace.looped:
                self._pair_up([] if is_cut(module) else chain)
        for pairing in self._plan.pairings if self._plan else ():
            paired = list(map(self._model.get_submodule, pairing.layers))
            blocks = (f"{name}.".lstrip(".") for name in self._trace.blocks)
            is_inside = runs_whole or f"{pairing.scope}.".startswith(tuple(blocks))
            if is_inside and all(map(self.can_pair, paired)):
                scope = self._model.get_submodule(pairing.scope)
                self._shards |= PairedLayers(scope, pairing, self._group).shards
                self._done.update(paired)
        for module in self._names:
            if self.can_split(module):
                self._split_alone(module)
            if isinstance(module, nn.MultiheadAttention):
                self._done.add(module.out_proj)
        return self._shards

    def _replace(self, layer: nn.Module, forward: Callable[..., Any], *settings: Any) -> None:
        vars(layer)["forward"] = functools.partial(forward, layer, self._group, *settings)
        self._done.add(layer)

    def _pair_up(self, chain: list[nn.Module]) -> None:
        """Pair linear layers that have only elementwise ones between, to share an all-reduce."""
        start: int | None = None
        for at, layer in enumerate(chain):
            if not (layers.is_linear(layer) and self.can_split(layer)):
                # A dropout that serves elsewhere too could not have a mask for each rank here.
                is_shared = isinstance(layer, nn.Dropout) and self._uses[layer] > 1
                start = start if type(layer) in _BY_ELEMENT and not is_shared else None
            elif start is None:
                start = at
            else:
                own = self._group.share(layers.features(layer)[0])
                self._shards |= layers.keep_outputs(chain[start], own)
                self._shards |= layers.keep_inputs(layer, own)
                self._replace(chain[start], layers.column)
                self._replace(layer, layers.row)
                for between in chain[start + 1 : at]:
                    if isinstance(between, nn.Dropout):
                        self._replace(between, layers.sharded_dropout)
                start = None

    def _split_alone(self, layer: nn.Module) -> None:
        if isinstance(layer, nn.MultiheadAttention):
            heads = self._group.share(layer.num_heads)
            own = range(heads.start * layer.head_dim, heads.stop * layer.head_dim)
            fused = [part * layer.embed_dim + n for part in range(3) for n in own]
            for weight in (layer.in_proj_weight, layer.in_proj_bias):
                self._shards |= layers.keep(weight, 0, fused)
            self._shards |= layers.keep_inputs(layer.out_proj, own)
            vars(layer)["forward"] = layers.ShardedAttention(layer, self._group)
        elif isinstance(layer, nn.Embedding):
            own = self._group.share(words := len(layer.weight))
            self._shards |= layers.keep(layer.weight, 0, own)
            for owner in dict.fromkeys(self._owners[layer.weight]):  # type: ignore[index]
                if isinstance(owner, nn.Embedding):
                    self._replace(owner, layers.sharded_embedding, words)
                else:
                    self._shards |= layers.keep(owner.bias, 0, own)
                    self._replace(owner, layers.gathered_column, words)
        else:
            width = layers.features(layer)[1]
            self._shards |= layers.keep_outputs(layer, self._group.share(width))
            self._replace(layer, layers.gathered_column, width)


def _chain_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers that one of torch's own containers is known to run in turn."""
    if type(module) is nn.Sequential:
        yield from module
    elif type(module) in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer):
        activation = module.activation
        if activation in (functional.relu, functional.gelu) or type(activation) in _BY_ELEMENT:
            yield from map(module.get_submodule, ("linear1", "dropout", "linear2"))
