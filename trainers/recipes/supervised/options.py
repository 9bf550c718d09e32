"""A typed view of the supervised recipe's block."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class SupervisedOptions:
    model: str
    data: str
    loss: str
    precision: str
    data_dir: str | None = None
    data_file: str | None = None
    target: str = ""
    validation_file: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    collate: str | None = None
    metrics: str | None = None
    class_dim: int | None = None
    augment: Sequence[str] = ()
    channels_last: bool = False
    fused_optimizer: bool = False
    compile: bool = False
    cudnn_benchmark: bool | None = None
