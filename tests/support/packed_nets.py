"""Users' models and data, for the tests of packs."""

import random
import types

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset, random_split


def pictures(params):
    images = torch.randn(60, 1, 4, 4)
    return random_split(TensorDataset(images, (images.mean((1, 2, 3)) > 0).long()), [43, 17])


def numbers(params):
    inputs = torch.randn(60, 16)
    return random_split(TensorDataset(inputs, inputs.sum(1)), [43, 17])


def tokens(params):
    rows = torch.randint(5, (60, 4))
    targets = rows.roll(1, 1).masked_fill(torch.arange(4) > rows[:, :1], -100)
    return random_split(TensorDataset(rows, targets), [43, 17])


def listed(params):
    return [[(torch.randn(1, 4, 4), row % 2) for row in range(20)]] * 2


def huber(outputs, targets):
    return functional.smooth_l1_loss(outputs[:, 0], targets)


def sometimes_doubled(outputs, targets):
    return functional.cross_entropy(outputs, targets) * (1 + (random.random() < 0.02))


weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))

SETTINGS = types.SimpleNamespace(smoothing=0)


def smoothed(outputs, targets):
    return functional.cross_entropy(outputs, targets, label_smoothing=SETTINGS.smoothing)


def sets_smoothing(params):
    SETTINGS.smoothing = params["smoothing"]
    return Net(params)


def padded(params):
    return nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Conv1d(4, 5, 2, padding=1))


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda values: values.clone())
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, grad: -grad)


class Net(nn.Module):
    """`trait` names one thing that users' models do."""

    def __init__(self, params):
        super().__init__()
        self.trait, self.scale = params.get("trait"), params.get("scale", 1)
        if self.trait == "refuses":
            raise ValueError("no such model")
        self.rate, self.calls = params.get("dropout", 0), 0
        self.offset = params.get("shift", 0)
        self.shift = torch.full((8,), float(self.offset))
        self.first, self.last = nn.Linear(16, 8), nn.Linear(8, 2)
        if self.trait == "odd weights":
            self.unused, self.frozen = nn.Linear(1, 1), nn.Linear(8, 8).requires_grad_(False)
            self.tied, self.twin = nn.Linear(8, 8), nn.Linear(8, 8)
            self.twin.weight = self.tied.weight
        self.state, self.tally = types.SimpleNamespace(calls=0), torch.zeros(())
        self.mean = nn.Parameter(torch.zeros(8), requires_grad=False)
        if self.trait == "hooked":
            self.first.weight.register_hook(lambda grad: 2 * grad)

    def forward(self, inputs):
        hidden = self.first(inputs.flatten(1))
        match self.trait:
            case "odd weights":
                hidden = self.twin(self.tied(self.frozen(hidden)))
            case "views":
                hidden = hidden.view(-1).view(-1, 8)
            case "counts":
                self.calls += 1
                hidden = hidden / self.calls
            case "noisy":
                hidden = hidden + torch.randn_like(hidden)
            case "branches":
                hidden = hidden if hidden.sum() > 0 else -hidden
            case "reverses":
                hidden = Reversed.apply(hidden)
            case "fails late" if len(inputs) == 3:  # Only the last batch has three samples.
                raise ValueError("a short batch")
            case "freezes" | "thaws":
                with torch.set_grad_enabled(torch.is_grad_enabled() and self.trait == "thaws"):
                    hidden = 2 * hidden
            case "hooks late" if hidden.requires_grad:
                hidden.register_hook(lambda grad: 2 * grad)
            case "counts within":
                self.state.calls += 1
                hidden = hidden / self.state.calls
            case "counts in a tensor":
                hidden = hidden / self.tally.add_(1).clone()
            case "averages":
                self.mean.mul_(0.9).add_(0.1 * hidden.detach().mean(0))
                hidden = hidden - self.mean
            case "skips a norm" if self.training and torch.rand(1, device=hidden.device) < 0.5:
                hidden = functional.batch_norm(hidden, None, None, training=True)
            case "noisy on a GPU" if hidden.is_cuda:
                hidden = hidden + torch.randn_like(hidden)
            case "shifts on a GPU" if hidden.is_cuda:
                hidden = hidden + float(self.offset)
            case "shifts":
                hidden = hidden + self.shift.to(hidden.device)
        hidden = torch.tanh(self.scale * hidden)
        return self.last(functional.dropout(hidden, self.rate, self.training))
