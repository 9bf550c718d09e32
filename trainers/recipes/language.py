"""The built-in language models. They take (samples, positions) of tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _Embedding(nn.Module):
    def __init__(self, tokens: int, positions: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(tokens, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(positions, width))

    def forward(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        return embedded


class _CausalLayer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, dropout, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.mlp = nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU()),
            *(nn.Linear(4 * width, width), nn.Dropout(dropout)),
        )

    def forward(self, states: Tensor) -> Tensor:
        normed, length = self.attention_norm(states), states.shape[1]
        future = torch.ones(length, length, dtype=torch.bool, device=states.device).triu(1)
        attended, _ = self.attention(
            normed, normed, normed, need_weights=False, attn_mask=future, is_causal=True
        )
        states = states + self.dropout(attended)
        mixed: Tensor = states + self.mlp(states)
        return mixed


class _Recurrence(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor) -> Tensor:
        output: Tensor = self.dropout(self.lstm(states)[0])
        return output


class _Head(nn.Module):
    def __init__(self, width: int, tokens: int) -> None:
        super().__init__()
        self.norm, self.scores = nn.LayerNorm(width), nn.Linear(width, tokens)

    def forward(self, states: Tensor) -> Tensor:
        """Return the scores as (samples, tokens, positions), as cross_entropy takes a sequence."""
        scores: Tensor = self.scores(self.norm(states))
        return scores.transpose(1, 2)


def transformer(params: Mapping[str, Any], shape: Sequence[int], tokens: int) -> nn.Module:
    width, heads = params.get("width", 128), params.get("heads", 4)
    if width % heads:
        raise ValueError(f"width ({width}) must be a multiple of heads ({heads})")
    embedding = _Embedding(tokens, shape[0], width)
    layers = [
        _CausalLayer(width, heads, params.get("dropout", 0.0))
        for _ in range(params.get("depth", 4))
    ]
    head = _Head(width, tokens)
    if params.get("tie_weights", False):
        head.scores.weight = embedding.tokens.weight
    return nn.Sequential(embedding, *layers, head)


def lstm(params: Mapping[str, Any], shape: Sequence[int], tokens: int) -> nn.Module:
    width = params.get("width", 128)
    layers = [_Recurrence(width, params.get("dropout", 0.0)) for _ in range(params.get("depth", 2))]
    return nn.Sequential(nn.Embedding(tokens, width), *layers, _Head(width, tokens))
