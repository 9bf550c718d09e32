"""An optimizer is refused just where a layout would change its updates."""

import copy

import pytest
import torch
from torch import nn, optim

from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.optimizer_checks import check_optimizer

LAYOUTS = {
    "data": {"data": 2},
    "layer": {"layer": 2},
    "shard_optimizer": {"data": 2, "shard_optimizer": True},
    "tensor": {"tensor": 2},
    "shard_weights": {"data": 2, "shard_weights": True},
}
CUTTING = ["tensor", "shard_weights"]


class Signs(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 1e-3})

    def direction(self, weight, group):
        return weight.grad.sign()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= group["lr"] * self.direction(weight, group)


class TrustRatio(Signs):
    def direction(self, weight, group):
        return weight.grad * weight.norm() / weight.grad.norm()


class GlobalNorm(Signs):
    def direction(self, weight, group):
        gradients = [each.grad for each in group["params"] if each.grad is not None]
        return weight.grad / nn.utils.get_total_norm(gradients).clamp(min=1)


@pytest.mark.parametrize(
    ("kind", "refused"),
    [
        *((kind, []) for kind in (optim.AdamW, optim.NAdam, optim.RAdam, optim.Rprop, Signs)),
        *((kind, CUTTING) for kind in (optim.Adafactor, optim.Muon, TrustRatio)),
        *((kind, ["layer", "shard_optimizer", *CUTTING]) for kind in (GlobalNorm, optim.LBFGS)),
    ],
)
def test_refusals(kind, refused):
    weights = [nn.Parameter(torch.randn(6, 5)) for _ in range(3)]
    optimizer = kind(weights)
    optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    before = copy.deepcopy([weights, optimizer.state_dict()["state"], torch.get_rng_state()])
    messages = {}
    for name, block in LAYOUTS.items():
        try:
            check_optimizer(optimizer, Layout.of(block, 2), torch.device("cpu"))
        except LayoutError as error:
            messages[name] = str(error)
    assert list(messages) == refused
    assert all(kind.__name__ in text and f"`{name}`" in text for name, text in messages.items())
    after = [weights, optimizer.state_dict()["state"], torch.get_rng_state()]
    torch.testing.assert_close(after, before)
    assert optimizer.param_groups[0]["lr"] == 0
