"""A made-up learning curve: wide models end lower and take longer, and a high rate diverges."""

import itertools
import math
from collections.abc import Iterator


def loss(params: dict[str, float]) -> Iterator[tuple[float, float]]:
    lr, width = params["lr"], params["width"]
    floor = 0.2 + 2 / width + 0.05 * (math.log10(lr) + 2.5) ** 2
    for step in itertools.count(1):
        value = math.nan if lr > 0.08 else floor + 1 / (1 + 300 * lr * step)
        yield value, 20 + width / 4
