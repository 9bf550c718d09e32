"""Measuring what a pass of a base costs, and so what adapters gain from sharing it."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from rungway.trainers.recipes.finetune.adapter import Adapter
from rungway.trainers.recipes.finetune.passes import MicroBatch
from rungway.trainers.recipes.finetune.shared_base import SharedBase

_FEW_TOKENS, _FEW_ADAPTERS = 8, 4
_SHARE_OF_A_PASS = 1 / 4  # Timing more would cost a CPU seconds.
_NOISE = 1.05


@dataclass(frozen=True)
class PassCosts:
    """The seconds of a training pass, in three parts."""

    fixed: float
    """Reading the base's weights, and starting its kernels."""
    an_adapter: float
    a_token: float

    def seconds(self, adapters: int, tokens: float) -> float:
        """Predict a pass in which each adapter has so many tokens."""
        return self.fixed + adapters * (self.an_adapter + tokens * self.a_token)

    def gain(self, adapters: int, tokens: float) -> float:
        return adapters * self.seconds(1, tokens) / self.seconds(adapters, tokens)

    def best_size(self, tokens: float, most: int) -> int:
        """Return the smallest size that is about as fast as `most`."""
        wanted = self.gain(most, tokens) / _NOISE
        return next(size for size in range(1, most + 1) if self.gain(size, tokens) >= wanted)


def measure_costs(shared: SharedBase, adapter: Adapter) -> PassCosts:
    """Time a few passes. They leave gradients in the adapter."""
    model = shared.model
    # Other workers may be starting. The process's own clock leaves out their time on its core.
    is_alone = model.device.type == "cpu" and torch.get_num_threads() == 1
    clock = time.thread_time if is_alone else time.perf_counter

    def timed(adapters: int, examples: int) -> float:
        data = shared.examples.made_up(*[_FEW_TOKENS + 1] * examples)
        batches = [MicroBatch(adapter, own, 1) for own in np.split(np.arange(examples), adapters)]
        began = clock()
        model.run(data, batches)
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        return clock() - began

    many = max(math.ceil(shared.pass_tokens * _SHARE_OF_A_PASS / _FEW_TOKENS), 2 * _FEW_ADAPTERS)
    timed(1, _FEW_ADAPTERS)  # to warm up
    few, apart = timed(1, _FEW_ADAPTERS), timed(_FEW_ADAPTERS, _FEW_ADAPTERS)
    a_token = max(timed(1, many) - few, 1e-6) / ((many - _FEW_ADAPTERS) * _FEW_TOKENS)
    an_adapter = max(apart - few, 0) / (_FEW_ADAPTERS - 1)
    fixed = max(few - an_adapter - a_token * _FEW_ADAPTERS * _FEW_TOKENS, 0)
    return PassCosts(fixed, an_adapter, a_token)
