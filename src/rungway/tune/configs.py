"""The settings of a `Tuner`, and the wrappers of a trainable."""

import datetime
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rungway.tune.options import refuse


class TuneConfig:
    def __init__(
        self,
        mode: str | None = None,
        metric: str | None = None,
        search_alg: object = None,
        scheduler: object = None,
        num_samples: int = 1,
        max_concurrent_trials: int | None = None,
        time_budget_s: float | datetime.timedelta | None = None,
        reuse_actors: bool = False,
        **others: object,
    ) -> None:
        """Workers are always reused."""
        refuse("TuneConfig", others)
        if isinstance(time_budget_s, datetime.timedelta):
            time_budget_s = time_budget_s.total_seconds()
        self.mode, self.metric, self.search_alg, self.scheduler = (
            mode,
            metric,
            search_alg,
            scheduler,
        )
        self.num_samples, self.max_concurrent_trials = num_samples, max_concurrent_trials
        self.time_budget_s = time_budget_s


@dataclass
class CheckpointConfig:
    """A trial keeps its latest checkpoint and its best, and a class always saves at its end."""

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str = "max"
    checkpoint_frequency: int = 0
    checkpoint_at_end: bool | None = None


@dataclass
class FailureConfig:
    max_failures: int = 0
    fail_fast: bool = False

    def __post_init__(self) -> None:
        refuse(
            "FailureConfig", {"max_failures": self.max_failures if self.max_failures < 0 else None}
        )


class RunConfig:
    def __init__(
        self,
        name: str | None = None,
        storage_path: str | None = None,
        *,
        failure_config: FailureConfig | None = None,
        checkpoint_config: CheckpointConfig | None = None,
        stop: Mapping[str, Any] | Callable[[str, Mapping[str, Any]], bool] | None = None,
        verbose: int | None = None,
        **others: object,
    ) -> None:
        """`storage_path` is where the results' checkpoints are copied, as they are asked for."""
        refuse("RunConfig", others, log_to_file=False, callbacks=[])
        is_stopper = hasattr(stop, "stop_all") or isinstance(stop, list)
        refuse("RunConfig", {"stop": stop if is_stopper else None})
        refuse("RunConfig", {"storage_path": storage_path if "://" in str(storage_path) else None})
        self.name, self.storage_path, self.stop, self.verbose = name, storage_path, stop, verbose
        self.failure_config = failure_config or FailureConfig()
        self.checkpoint_config = checkpoint_config or CheckpointConfig()


@dataclass(frozen=True)
class Bound:
    """A trainable with further arguments, and with the resources of each of its trials."""

    trainable: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, trainable: object) -> "Bound":
        return trainable if isinstance(trainable, Bound) else cls(trainable)


def with_parameters(trainable: object, **arguments: object) -> Bound:
    """Pass these arguments to the function, or to the class's `setup`, in every trial."""
    bound = Bound.of(trainable)
    return replace(bound, arguments={**bound.arguments, **arguments})


def with_resources(trainable: object, resources: Mapping[str, float]) -> Bound:
    """Give each trial this `cpu` and `gpu`."""
    refuse("with_resources", {"resources": None if isinstance(resources, Mapping) else resources})
    wanted = {f"{name.lower()}s": amount for name, amount in resources.items() if amount}
    refuse("with_resources", {n[:-1]: v for n, v in wanted.items() if n not in ("cpus", "gpus")})
    return replace(Bound.of(trainable), resources=wanted)
