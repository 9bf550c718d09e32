"""Recipes for sequences: dict items, padded batches, and logits with their classes last."""

import dataclasses

import torch
import torch.distributed as dist
from frameworks_on_ranks import GlooGroup
from local import Local
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from rungway.trainers.gang.follower import NullChannel

TOKENS = 6


def sentences(params):
    """Sentences of differing lengths, among them TOKENS. The last batches are short."""
    rows = [torch.randint(1, TOKENS, (3 + number % 5,)) for number in range(30)]
    items = [{"input_ids": row, "labels": row, "name": f"n{n}"} for n, row in enumerate(rows)]
    return items[:19], items[19:]


def padded(items):
    def column(key, fill):
        return pad_sequence([item[key] for item in items], batch_first=True, padding_value=fill)

    batch = {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}
    return batch | {"attention_mask": (batch["input_ids"] > 0).long()}


def padded_with_names(items):
    return padded(items) | {"name": [item["name"] for item in items]}


def padded_pair(items):
    batch = padded(items)
    return batch["input_ids"], batch["labels"]


def square(params):
    """Pairs with as many positions as classes."""
    tokens = torch.randint(TOKENS, (30, params.get("length", TOKENS)))
    return [TensorDataset(part, (part + 1) % TOKENS) for part in tokens.split([19, 11])]


def square_dicts(params):
    """The same as dicts of lists, as a Hugging Face data set gives them."""
    return [
        [{"input_ids": tokens.tolist(), "labels": labels.tolist()} for tokens, labels in part]
        for part in square(params)
    ]


class Tagger(nn.Module):
    """Its logits are (batch, time, classes). It sees the padding, so that must be the batch's."""

    def __init__(self, params=None):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 8)
        self.hidden = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        self.head = nn.Linear(8, TOKENS)

    def forward(self, input_ids):
        states = self.hidden(self.embedding(input_ids))
        return self.head(states + states.mean(1, keepdim=True))


class ClassesSecond(Tagger):
    def forward(self, input_ids):
        return super().forward(input_ids).transpose(1, 2)


class FixedLength(Tagger):
    def forward(self, input_ids):
        return super().forward(input_ids.view(len(input_ids), TOKENS))


class Wrapped(Tagger):
    def forward(self, input_ids):
        from transformers.modeling_outputs import TokenClassifierOutput  # Slow to import.

        return TokenClassifierOutput(logits=super().forward(input_ids))


def llama(params):
    from transformers import LlamaConfig, LlamaForCausalLM  # Slow to import.

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=TOKENS, num_hidden_layers=2, **sizes))


def summed(outputs, batch):
    labels = batch["labels"]
    total = nn.functional.cross_entropy(outputs.mT, labels, reduction="sum")
    return total, (labels != -100).sum()


def whole_set(outputs, targets):
    """Metrics that no mean over batches gives."""
    labels = targets["labels"] if isinstance(targets, dict) else targets
    logits = getattr(outputs, "logits", outputs)
    counts = labels != -100
    chosen = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0][counts]
    return {"median": chosen.median(), "mean": -chosen.mean(), "samples": len(labels)}


ignoring = nn.CrossEntropyLoss(ignore_index=1)


def recipe(folder, params=(), parallel=None, metric="val_loss", ranks=1, **keys):
    keys = {"model": "Tagger", "data": "sentences"} | keys
    for key in keys.keys() & {"model", "data", "collate", "loss", "metrics"}:
        keys[key] = (
            keys[key] if ":" in keys[key] or keys[key] == "mlp" else f"text_recipes:{keys[key]}"
        )
    return Local(
        folder,
        params={"batch_size": 8, "optimizer": "sgd", "lr": 0.3, "momentum": 0.9} | dict(params),
        trial={"recipe": {"precision": "float64"} | keys},
        metric=metric,
        max_steps=2,
        parallel=parallel,
        resources={"ranks": ranks},
    )


def trained(local, *stop_steps):
    metrics = local.train(*stop_steps or [2])
    assert "failed" not in local.outcomes, local.error
    return metrics


def in_a_gang(folder, cases):
    """Train each recipe on all ranks, with a pause, and return rank 0's metrics."""
    group, results = GlooGroup(), []
    for number, (parallel, keys) in enumerate(cases):
        local = recipe(folder / str(number), parallel=parallel, ranks=group.size, **keys)
        context = local.runner._context
        channel = NullChannel() if dist.get_rank() else local
        (scratch := folder / f"{number} of rank {group.rank}").mkdir()
        changes = {"rank_group": group, "channel": channel, "scratch": scratch}
        local.runner._context = dataclasses.replace(context, **changes)
        for stop_step in (1, 2):
            trained(local, stop_step)
            local.saved = group.broadcast(local.saved)
        results.append(local.metrics)
    return results
