"""Tiny pretrained models and data for the `finetune` recipe, and PEFT alone to compare it with."""

import json
import random

import peft
import tokenizers
import torch
import transformers as hf
from local import Local, cache
from specs import spec
from torch.nn import functional

from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.recipes.finetune.adapter import Adapter
from rungway.trainers.recipes.finetune.schedule import Schedule
from rungway.trainers.recipes.finetune.training import FinetuneTrainer

TEMPLATE = (
    "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}<close>\n{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "sky", "sea", "is", "the", "very", "é", "a,b"]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_GATED = _SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
_DENSE = _SIZES | {"intermediate_size": 24}
CONFIGS = {
    "llama": _GATED | {"tie_word_embeddings": True},
    "gpt2": _SIZES,
    "mistral": _GATED | {"sliding_window": 5},
    "qwen3": _GATED | {"head_dim": 4},
    "gemma2": _GATED | {"head_dim": 4, "sliding_window": 5, "attn_implementation": "eager"},
    "gemma3_text": _GATED | {"head_dim": 4, "sliding_window": 5},
    "mixtral": _GATED | {"num_local_experts": 3},
    "phi3": _GATED,
    "gpt_neox": _DENSE,
    "opt": _SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 8},
    "falcon": _SIZES,
    "bloom": _SIZES,
    "lfm2": _GATED | {"layer_types": ["conv", "full_attention"]},
    "bert": _DENSE,
    "roberta": _DENSE,
    "distilbert": _SIZES | {"hidden_dim": 24},
    "deberta-v2": _DENSE | {"pooler_hidden_size": 16},
    "modernbert": _DENSE | {"local_attention": 6, "cls_token_id": 0, "sep_token_id": 0},
}
_ENCODERS = ("bert", "roberta", "distilbert", "deberta-v2", "modernbert")


def tokenizer(template=TEMPLATE):
    """A byte-level BPE whose words take the space before them, as GPT-2's do."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<end>", "<pad>", "<open>", "<close>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([" ".join(WORDS * 2), "user", "assistant"], trainer)
    made = hf.TokenizersBackend(tokenizer_object=bpe, eos_token="<end>", pad_token="<pad>")
    made.chat_template = template
    return made


def pretrained(folder, kind="llama"):
    """Save a model with random weights, large enough for every token to affect the loss."""
    if not (folder := folder / kind).exists():
        tokens = {"vocab_size": 300, "pad_token_id": 1, "eos_token_id": 0, "bos_token_id": 0}
        config = hf.AutoConfig.for_model(kind, initializer_range=0.3, **tokens, **CONFIGS[kind])
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            auto = hf.AutoModelForMaskedLM if kind in _ENCODERS else hf.AutoModelForCausalLM
            auto.from_config(config).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    return str(folder)


def phrases(count=14):
    dice = random.Random(0)
    return [
        [" ".join(dice.choices(WORDS, k=dice.randint(1, 7))) for _ in "ab"] for _ in range(count)
    ]


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


ROWS = {
    "text": [{"text": f"{one} {other}"} for one, other in phrases()],
    "completions": [{"prompt": one, "completion": f" {other}"} for one, other in phrases()],
    "chats": [{"messages": chat(*pair)} for pair in phrases()],
    "labels": [{"text": one, "label": len(other) % 3} for one, other in phrases()],
}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def settings(folder, kind="llama", rows="completions", **options):
    """Return the keys of a spec that fine-tunes a tiny model for two epochs."""
    data = options.pop("data", None) or write(folder / f"{rows}.jsonl", ROWS[rows])
    block = {"name": "finetune", "model": pretrained(folder, kind), "data": data, "epochs": 2}
    block |= {"validation_rows": 3, "precision": "float32" if kind == "mixtral" else "float64"}
    keys = {"trial": {"recipe": block | options}, "metric": "val_loss", "max_steps": 3}
    return keys | {"space": {"lr": 0.01}}


def local(folder, keys, **params):
    (own := folder / f"run{len(list(folder.iterdir()))}").mkdir()
    return Local(own, params={"lr": 0.01, "batch_size": 4} | params, **keys)


def trainer_for(folder, keys):
    (own := folder / f"cache{len(list(folder.iterdir()))}").mkdir()
    return FinetuneTrainer(WorkerSpec.of(spec(**keys).as_json()), cache(own))


def loss_of(model, examples, indices):
    """Return the summed loss of a padded batch, and its number of labels."""
    batch = {name: each.to(model.device) for name, each in examples.batch(indices).items()}
    labels = batch.pop("labels")
    logits = (model(batch["input_ids"]) if examples.classes is None else model(**batch)).logits
    if examples.classes is None:
        logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return functional.cross_entropy(logits, labels, reduction="sum"), int((labels >= 0).sum())


def load_base(trainer):
    """Load the base with transformers alone. A classifier's new weights differ each time."""
    classes, name = trainer.corpus.class_names, trainer.targets.base.name_or_path
    if classes:
        auto = hf.AutoModelForSequenceClassification
        return auto.from_pretrained(name, num_labels=len(classes), dtype=trainer.targets.base.dtype)
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=trainer.targets.base.dtype)


def peft_alone(trainer, params, seed, data_seed, max_steps=3, epochs=2):
    """Train with PEFT and torch on the recipe's batches, from its first weights."""
    corpus, rank = trainer.corpus, params.get("lora_rank", 8)
    start = Adapter(trainer.targets, params, seed, torch.device("cpu"))
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if corpus.class_names else "CAUSAL_LM",
        r=rank,
        lora_alpha=params.get("lora_alpha", 2 * rank),
        target_modules=params.get("lora_targets") or list(trainer.targets.layers),
        modules_to_save=list(trainer.targets.heads) or None,
        fan_in_fan_out=trainer.targets.base.config.model_type == "gpt2",
    )
    model = peft.get_peft_model(load_base(trainer), config).eval()
    assert peft.get_peft_model_state_dict(model).keys() == start.weights.keys()
    peft.set_peft_model_state_dict(model, dict(start.state_dict()))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=params.get("weight_decay", 0))
    training, validation = corpus.split(3, data_seed)
    schedule, done, curve = Schedule(training, epochs, max_steps, params, seed), 0, {}
    for step in range(1, max_steps + 1):
        total = labels = 0
        for update in schedule.updates(step, done):
            loss, count = loss_of(model, corpus.examples, update.indices)
            (loss / count).backward()
            torch.nn.utils.clip_grad_norm_(weights, params.get("clip_norm") or torch.inf)
            optimizer.param_groups[0]["lr"] = params["lr"] * update.rate_factor
            optimizer.step()
            optimizer.zero_grad()
            total, labels, done = total + loss.item(), labels + count, done + len(update.indices)
        loss, count = loss_of(model, corpus.examples, validation)
        curve[step] = {"train_loss": total / labels, "val_loss": loss.item() / count}
    return curve


def assert_same_losses(found, expected, tolerance=1e-4):
    """Most models compute their norms and their softmax in float32, whatever their weights are."""
    found = {step: {name: found[step][name] for name in expected[step]} for step in found}
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)


def count_rows(model, tokenizer, rows):
    """A user's metric, which generates, and then merges the adapter into the base."""
    inputs = tokenizer(rows[0]["prompt"], return_tensors="pt").to(model.device)
    written = model.generate(**inputs, max_new_tokens=2, do_sample=False)
    logit = model(**inputs).logits[0, 0, 0]
    model.merge_and_unload()
    return {"rows": len(rows), "written": written.shape[1], "logit": logit}
