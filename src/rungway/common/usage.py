"""The resources that trials use, their prices, and the names of the metrics Rungway measures."""

from collections.abc import Mapping
from typing import Any

from rungway.wire import Usage

USAGE_METRICS = (
    *("seconds", "cpu_seconds", "gpu_seconds", "peak_memory", "peak_gpu_memory"),
    *("energy", "cost"),
)
INFERENCE_METRICS = ("latency_ms", "throughput", "model_bytes")
"""The metrics that are measured on a recipe's model."""
RATING_METRICS = ("rating", "exploiter_rating", "rating_error")
TIMINGS = ("seconds", "latency_ms", "throughput")

Prices = Mapping[str, float]
"""The price of an hour of a `cpu`, of a `gpu`, or of one kind of accelerator."""
DEFAULT_PRICES: Prices = {"cpu": 1, "gpu": 1}


def hourly_price(prices: Prices, cpus: float, gpus: float, accelerator: str | None) -> float:
    return cpus * prices["cpu"] + gpus * prices.get((accelerator or "").lower(), prices["gpu"])


def sum_usage(*parts: Mapping[str, float] | None) -> Usage:
    """Combine usages: amounts are summed, and peaks take their maximum."""
    total: Usage = {}
    for part in filter(None, parts):
        for name, amount in part.items():
            earlier = total.get(name, 0)
            total[name] = max(earlier, amount) if name.startswith("peak_") else earlier + amount
    return total


def derived(spec: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the metrics that the scheduler derives, which a trial cannot report."""
    return RATING_METRICS if spec["scheduler"]["name"] == "league" else ()


def measured(spec: Mapping[str, Any], among: tuple[str, ...]) -> list[str]:
    """Return those of `among` that the spec asks Rungway to measure at every step.

    If a function's or a command's spec names only a `metric`, the trial reports that itself.
    """
    named = [name for key in ("objectives", "constraints", "measure") for name in spec.get(key, ())]
    if named or "recipe" in spec["trial"]:
        named.append(spec["metric"])
    return [name for name in among if name in named]
