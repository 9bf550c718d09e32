"""Small, unchanged models of real architectures, trained by the parallel trainer and plainly."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers as hf
from ranks import on_ranks
from torch import nn
from torch.nn import functional

from rungway.spec.parallel import ParallelSpec
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.task import BatchLoss, Task
from rungway.trainers.parallel.trainer import FixedLayout, ParallelTrainer

WORDS, CLASSES = 31, 5
SIZES = (6, 6, 5, 1)  # The last batches are short, and leave some ranks without a sample.


def text_batches(labels):
    """Return batches of differing lengths. The first has no padding, and the others have."""
    batches = []
    for number, size in enumerate(SIZES):
        length = 7 + 2 * number
        ids = torch.randint(3, WORDS, (size, length))
        ends = torch.randint(3, length + 1, (size, 1)) if number else length
        mask = (torch.arange(length).expand(size, -1) < ends).long()
        targets = {
            "words": ids.masked_fill(mask == 0, -100),
            "classes": torch.randint(CLASSES, (size,)),
        }
        batches.append({"input_ids": ids * mask, "attention_mask": mask, "labels": targets[labels]})
    return batches


def image_batches(side):
    return [
        {
            "pixel_values": torch.randn(n, 3, side, side).double(),
            "labels": torch.randint(CLASSES, (n,)),
        }
        for n in SIZES
    ]


def map_batches(rows=22, columns=19):
    return [
        (torch.randn(n, 3, rows, columns).double(), torch.randint(CLASSES, (n, rows, columns)))
        for n in SIZES
    ]


def own_loss(outputs, batch):
    return outputs.loss


def causal_loss(outputs, batch):
    """Hugging Face's own loss casts the logits to float32."""
    return functional.cross_entropy(outputs.logits[:, :-1].mT, batch["labels"][:, 1:])


def pixel_loss(outputs, batch):
    return functional.cross_entropy(outputs, batch[1])


class UNet(nn.Module):
    """Lists no blocks, and pads what it has upsampled to the size of each skip."""

    def __init__(self, norm=lambda width: nn.GroupNorm(2, width), up="transposed"):
        super().__init__()

        def double(inputs, outputs):
            return nn.Sequential(
                *(nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs), nn.ReLU(inplace=True)),
                *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.SiLU()),
            )

        def upsampler(width):
            if up == "transposed":
                return nn.ConvTranspose2d(width, width, 2, 2)
            return nn.Upsample(scale_factor=2, mode=up)

        self.downs = nn.ModuleList([double(3, 4), double(4, 6)])
        self.middle, self.head = double(6, 6), nn.Conv2d(4, CLASSES, 1)
        self.samplers = nn.ModuleList([upsampler(6), upsampler(4)])
        self.ups = nn.ModuleList([double(12, 4), double(8, 4)])

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(x := down(x))
            x = functional.max_pool2d(x, 2)
        x = self.middle(x)
        for sampler, up in zip(self.samplers, self.ups, strict=True):
            x, skip = sampler(x), skips.pop()
            rows, columns = (a - b for a, b in zip(skip.shape[2:], x.shape[2:], strict=True))
            x = up(torch.cat([skip, functional.pad(x, (0, columns, 0, rows))], 1))
        return self.head(x)


@dataclass
class Architecture:
    build: Callable
    batches: Callable
    loss: Callable = own_loss
    tolerance: float = 1e-10


def _decoder(kind, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    config = hf.AutoConfig.for_model(
        kind, **(sizes | heads | {"vocab_size": WORDS, "pad_token_id": 0} | options)
    )
    return hf.AutoModelForCausalLM.from_config(config)


def _gpt2():
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    still |= {"bos_token_id": 1, "eos_token_id": 2}
    config = hf.GPT2Config(
        vocab_size=WORDS, n_positions=16, n_embd=16, n_layer=4, n_head=4, **still
    )
    return hf.GPT2LMHeadModel(config)


_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "num_labels": CLASSES,
}


def _t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 20, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def _resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [2, 1], "layer_type": "basic"}
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=CLASSES, **sizes))


def _words():
    return text_batches("words")


_CASTS = 2e-6  # These models compute their norms or their loss in float32.
ARCHITECTURES = {
    "llama": Architecture(
        lambda: _decoder("llama", tie_word_embeddings=True), _words, tolerance=_CASTS
    ),
    "gpt2": Architecture(_gpt2, _words, causal_loss),
    "bert": Architecture(
        lambda: hf.BertForSequenceClassification(hf.BertConfig(vocab_size=WORDS, **_ENCODER)),
        lambda: text_batches("classes"),
    ),
    "vit": Architecture(
        lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **_ENCODER)),
        lambda: image_batches(8),
    ),
    "resnet": Architecture(_resnet, lambda: image_batches(35)),
    "unet": Architecture(UNet, map_batches, pixel_loss),
    "t5": Architecture(_t5, _words, tolerance=_CASTS),
}


def sgd(weights):
    """Return an optimizer with two groups. Its momentum is a sum of the gradients."""
    matrices, vectors = ([w for w in weights if (w.ndim > 1) == side] for side in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.01}, {"params": vectors, "lr": 0.02}]
    return torch.optim.SGD(groups, lr=0.05, momentum=0.9)


@dataclass
class Training:
    """An architecture, by its name or itself, under a `parallel` block."""

    architecture: str | Architecture
    parallel: dict = field(default_factory=dict)
    clip_norm: float | None = 0.5
    device: str = "cpu"
    first_call: str | None = None
    """`predict` or `evaluate`, to have that call split the model."""

    @property
    def parts(self):
        name = self.architecture
        return ARCHITECTURES[name] if isinstance(name, str) else name

    @property
    def ranks(self):
        block = ParallelSpec(**self.parallel)
        return block.data * block.tensor * sum(stage.ranks for stage in block.listed_stages)

    def build(self):
        torch.manual_seed(0)
        return self.parts.build().double(), self.parts.batches()

    def trainer(self, model):
        task = Task(BatchLoss(self.parts.loss), sgd, torch.device(self.device), self.clip_norm)
        return ParallelTrainer(model, task, FixedLayout(self.parallel or None), lambda: (0,))

    def on_a_rank(self):
        model, batches = self.build()
        with contextlib.closing(self.trainer(model)) as trainer:
            return self.train(trainer, batches)

    def train(self, trainer, batches):
        if self.first_call:
            getattr(trainer, self.first_call)(
                batches[:1] if self.first_call == "evaluate" else batches[0]
            )
        schedule = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.8)
        losses = []
        for batch in batches:
            losses.append(float(trainer.step(batch)))
            schedule.step()
        return {
            "losses": [*losses, trainer.evaluate(batches[1:2])],
            "outputs": _logits(trainer.predict(batches[2])).cpu(),
            "model": dict(trainer.learner.model.state_dict()),
            "optimizer": trainer.learner.optimizer.state_dict(),
        }

    def split(self):
        """Return every rank's results."""
        return on_ranks(self.ranks, self.on_a_rank)

    def plain(self):
        """Train in one process, by a loop that uses nothing of the trainer."""
        model, batches = self.build()
        optimizer = sgd(list(model.parameters()))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        def outputs(batch):
            return model(**batch) if isinstance(batch, dict) else model(batch[0])

        def loss_of(batch):
            loss = self.parts.loss(outputs(batch), batch)
            return loss[0] / loss[1] if isinstance(loss, tuple) else loss

        losses = []
        model.train()
        for batch in batches:
            optimizer.zero_grad()
            (loss := loss_of(batch)).backward()
            if self.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip_norm)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        model.eval()
        with torch.no_grad():
            return {
                "losses": [*losses, loss_of(batches[1]).item()],
                "outputs": _logits(outputs(batches[2])),
                "model": dict(model.state_dict()),
                "optimizer": copy.deepcopy(optimizer.state_dict()),
            }

    def assert_exact(self, results=None):
        (first, *others), expected = results or self.split(), self.plain()
        assert not isinstance(first, LayoutError), first
        close = {"rtol": 0, "atol": self.parts.tolerance}
        for ours in (first, *others):
            torch.testing.assert_close(ours["losses"], expected["losses"], **close)
            torch.testing.assert_close(ours["outputs"], expected["outputs"], **close)
        torch.testing.assert_close(first["model"], expected["model"], **close)
        ours, theirs = first["optimizer"], expected["optimizer"]
        torch.testing.assert_close(ours["state"], theirs["state"], **close)
        assert ours["param_groups"] == theirs["param_groups"]


def _each_on_a_rank(trainings):
    results = []
    for training in trainings:
        try:
            results.append(training.on_a_rank())
        except LayoutError as refusal:
            results.append(refusal)
    return results


def train_together(trainings):
    """Run many trainings, with one gang for each number of ranks.

    Return for each what `assert_exact` takes: every rank's results, or its `LayoutError`.
    """
    results = {}
    for ranks in {training.ranks for training in trainings}:
        numbers = [n for n, training in enumerate(trainings) if training.ranks == ranks]
        by_rank = on_ranks(ranks, _each_on_a_rank, [trainings[n] for n in numbers])
        results |= dict(zip(numbers, zip(*by_rank, strict=True), strict=True))
    return [results[number] for number in range(len(trainings))]


def _logits(outputs):
    return getattr(outputs, "logits", outputs)
