"""A typed view of the `finetune` recipe's block."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class FinetuneOptions:
    model: str
    data: str
    epochs: float
    precision: str
    revision: str | None = None
    validation_data: str | None = None
    validation_rows: int | None = None
    columns: Mapping[str, str | None] = field(default_factory=dict)
    max_length: int | None = None
    metrics: str | None = None
