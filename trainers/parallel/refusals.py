"""The checks that a layout trains a traced model exactly as one process would."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.normalization import BatchNorm
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.tensor import TensorGroup, TensorSplitter
from rungway.trainers.parallel.tracing.analysis import differ
from rungway.trainers.parallel.tracing.trace import Trace
from rungway.trainers.parallel.tracing.tracer import PLAIN, SKIPS_A_NORM


def check_model(model: nn.Module, trace: Trace, layout: Layout) -> None:
    """Raise `LayoutError` if the layout cannot train the model, wherever it is cut."""
    is_cut = layout.total_chunks > 1
    if trace.foreign_use and (is_cut or layout.tensor > 1 or layout.shard_weights):
        raise LayoutError(
            f"the code at {trace.foreign_use} uses a weight that is not among its own parameters, "
            "so its rank may not hold it; use it in the `forward` of a module that has it"
        )
    if layout.shard_weights and trace.changed_weight:
        raise LayoutError(
            f"the code at {trace.changed_weight} changes a weight, which `shard_weights` would lose"
        )
    if trace.pooled_branch and (layout.splits_batches or layout.microbatches > 1):
        raise LayoutError(
            f"the code at {trace.pooled_branch} branches on a number computed from the whole "
            "batch, so the batch cannot be split; decide for each sample, with torch.where"
        )
    if layout.splits_batches:
        _check_norms(trace)
    if trace.mixer is not None and (layout.splits_batches or layout.microbatches > 1):
        fault = (
            "mixes the samples of a batch, other than by BatchNorm, so the batch cannot be split"
        )
        raise LayoutError(trace.refusal(trace.mixer, fault))
    stateful = [at for at, node in enumerate(trace.nodes) if node.has_other_state]
    if stateful and (layout.splits_batches or layout.bidirectional):
        fault = "changes a buffer as it trains, and its copies would drift apart"
        raise LayoutError(trace.refusal(stateful[0], fault))
    if trace.has_other_state and (layout.splits_batches or is_cut):
        raise LayoutError(
            "the model changes a buffer between its blocks as it trains, and its copies would "
            "drift apart; use only `tensor`"
        )
    if trace.draws and is_cut and layout.regroups:
        raise LayoutError(
            "the model draws random numbers between its blocks, on which stages with other "
            "samples or tiles could not agree; give all stages the same `split` of the batch"
        )
    if trace.loss_is_sum and layout.schedule == "pipedream":
        raise LayoutError("under pipedream, a stage updates before the loss's count is known")
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            raise LayoutError("use plain BatchNorm in place of SyncBatchNorm; it spans the ranks")
        if layout.bidirectional and isinstance(module, BatchNorm) and module.momentum is None:
            raise LayoutError("under `bidirectional`, BatchNorm needs a momentum; give it one")
    if layout.tensor > 1:
        splitter = TensorSplitter(model, trace, TensorGroup(0, layout.tensor, None))
        if not any(map(splitter.can_split, model.modules())):
            raise LayoutError(
                f"no layer can be split {layout.tensor} ways by `tensor`: it needs an nn.Linear, "
                "a Conv1D or an nn.MultiheadAttention with as many outputs or heads, whose weight "
                "is not tied or used by other code"
            )


def _check_norms(trace: Trace) -> None:
    for at, node in enumerate(trace.nodes):
        if node.norm_refusal:
            raise LayoutError(trace.refusal(at, node.norm_refusal))
        if node.normalizes and trace.draws_a_branch:
            raise LayoutError(f"the model {SKIPS_A_NORM}")


def check_sharing(model: nn.Module, plans: Sequence[ChunkPlan], layout: Layout) -> None:
    """Refuse weights and state that two chunks share, where that would not be exact."""

    def stateful(plan: ChunkPlan) -> set[nn.Module]:
        blocks = [(node, model.get_submodule(node.name)) for node in plan.own_nodes if node.kind]
        return {
            module
            for node, block in blocks
            for module in block.modules()
            if isinstance(module, BatchNorm) or (node.has_other_state and module is block)
        }

    for one, other in itertools.combinations(plans, 2):
        if layout.schedule == "pipedream" and one.weights & other.weights:
            raise LayoutError(
                "under pipedream, stages update apart and cannot tie weights; use 1f1b"
            )
        if shared := stateful(one) & stateful(other):
            kind = "BatchNorm" if isinstance(module := shared.pop(), BatchNorm) else type(module)
            raise LayoutError(f"two stages use the same {kind}; set `cuts` to keep it in one")


def check_joining(parts: Sequence[Any], sample_dims: Sequence[tuple[int, ...]]) -> None:
    """Refuse outputs of a batch's parts from which the whole batch's do not follow."""
    if len(parts) == 1:
        return
    dims = iter(sample_dims)
    for first, *others in zip(*map(tree_leaves, parts), strict=True):
        if not isinstance(first, Tensor):
            is_joinable = isinstance(first, PLAIN) and all(first == other for other in others)
        elif own := next(dims, ()):
            is_joinable = len(own) == 1
        else:  # A single float, such as a loss, is averaged.
            is_mean = first.ndim == 0 and first.is_floating_point()
            is_joinable = is_mean or not any(differ(first, other) for other in others)
        if not is_joinable:
            raise LayoutError(
                f"`predict` cannot join the {type(first).__name__} that the model gives for each "
                "part of a batch; return tensors with one dimension for the samples, in a tuple, a "
                "dict or a dataclass"
            )
