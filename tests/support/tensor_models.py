"""Models for the tests of tensor parallelism, and a training that counts its all-reduces."""

import copy
import functools
from unittest import mock

import torch
import transformers as hf
from architectures import (
    ARCHITECTURES,
    CLASSES,
    Architecture,
    Training,
    causal_loss,
    image_batches,
    text_batches,
)
from architectures import _decoder as decoder
from torch import nn
from torch.nn import functional

from rungway.trainers.parallel.tensor import group

WIDTH, HEADS, MANY_WORDS = 12, 3, 1025


class Attention(nn.Module):
    """Takes its sizes from its input, as nanoGPT's does. `quirk` makes it harder to split."""

    def __init__(self, quirk, dropout):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.n_head, self.n_embd, self.quirk, self.dropout = HEADS, WIDTH, quirk, dropout
        self.gain = nn.Parameter(torch.ones(WIDTH // HEADS))

    def forward(self, x):
        samples, length, width = x.shape
        q, k, v = (
            part.view(samples, length, self.n_head, width // self.n_head).transpose(1, 2)
            for part in self.qkv(x).split(self.n_embd, dim=2)
        )
        if self.quirk == "mixes heads":
            q = q - q.mean(1, keepdim=True)
        if self.quirk == "mixes heads in evaluation" and not self.training:
            q = q.flip(1)
        if self.quirk == "mixes heads in its gradient":
            q = q + q.sum(1, keepdim=True) - q.sum(1, keepdim=True).detach()
        y = functional.scaled_dot_product_attention(
            q * self.gain, k, v, dropout_p=self.dropout * self.training, is_causal=True
        )
        y = self.out(y.transpose(1, 2).contiguous().view(samples, length, width))
        if self.quirk == "reads a weight":
            y = y + self.qkv.weight.mean()
        if self.quirk == "measures a weight":
            y = y / self.qkv.weight.shape[0]
        return y, k


class Block(nn.Module):
    def __init__(self, quirk, dropout):
        super().__init__()
        self.attention, self.norm = Attention(quirk, dropout), nn.LayerNorm(WIDTH)
        self.up, self.down, self.dropout = nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH), dropout

    def forward(self, x):
        y, keys = self.attention(self.norm(x))
        x = x + y / self.attention.n_head
        if self.attention.quirk == "uses the keys":
            x = x + keys.square().mean((1, 3))[..., None]
        y = functional.dropout(self.up(x).tanh(), self.dropout, self.training)
        return x + functional.dropout(self.down(y), self.dropout, self.training)


class SmallGPT(nn.Module):
    """Its vocabulary is large enough to be split, and is tied to its head."""

    def __init__(self, quirk=None, dropout=0.0):
        super().__init__()
        self.words = nn.Embedding(MANY_WORDS, WIDTH, padding_idx=0)
        self.layers = nn.ModuleList(Block(quirk, dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, MANY_WORDS)
        self.head.weight = self.words.weight

    def forward(self, input_ids, attention_mask, labels):
        x = self.words(input_ids * 33)  # These ids lie in every rank's share.
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def word_loss(outputs, batch):
    return functional.cross_entropy(outputs.mT, batch["labels"])


def with_lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(decoder("llama", num_hidden_layers=2), config)


words = functools.partial(text_batches, "words")
GPT = Architecture(SmallGPT, words, word_loss)
LORA = Architecture(with_lora, words, causal_loss, ARCHITECTURES["llama"].tolerance)


def family(name, **options):
    build = functools.partial(decoder, name, num_hidden_layers=2, **options)
    return Architecture(build, words, causal_loss, ARCHITECTURES["llama"].tolerance)


class Counted(Training):
    """Also reports the shapes of a rank's weights, and the all-reduces of one more batch."""

    def trainer(self, model):
        self.model = model
        return super().trainer(model)

    def train(self, trainer, batches):
        results = copy.deepcopy(super().train(trainer, batches))
        with mock.patch.object(group, "all_reduce", wraps=group.all_reduce) as all_reduce:
            trainer.step(batches[1])
        shapes = {name: tuple(weight.shape) for name, weight in self.model.named_parameters()}
        return results | {"all_reduces": all_reduce.call_count, "shapes": shapes}


def convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [4, 6], "depths": [1, 1], "patch_size": 2}
    config = hf.ConvNextConfig(num_labels=CLASSES, layer_scale_init_value=0.5, **sizes)
    return hf.ConvNextForImageClassification(config)


CONVNEXT = Architecture(convnext, functools.partial(image_batches, 24))
