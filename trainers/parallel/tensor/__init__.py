"""Tensor parallelism: Megatron's column- and row-parallel layers, put into an unchanged model."""

from rungway.trainers.parallel.tensor.group import Shard, TensorGroup
from rungway.trainers.parallel.tensor.planning import plan_tensors
from rungway.trainers.parallel.tensor.splitter import TensorPlan, TensorSplitter

__all__ = ["Shard", "TensorGroup", "TensorPlan", "TensorSplitter", "plan_tensors"]
