"""Merging a downloaded adapter into its base, which gives a model that needs no PEFT."""

import json
from pathlib import Path
from typing import Any

import peft
from transformers.models import auto

from rungway.trainers.recipes.finetune.adapter import CLASSES_FILE
from rungway.trainers.recipes.finetune.pretrained import classifier_settings
from rungway.trainers.recipes.finetune.tokenizing import padding_of


def merge(checkpoint: Path, target: Path) -> None:
    """Write the merged model and its tokenizer.

    The weights are in float32, as rounding them to bfloat16 would lose much of a small update.
    """
    config = peft.PeftConfig.from_pretrained(str(checkpoint))
    name, source = config.base_model_name_or_path, {"revision": config.revision}
    tokenizer: Any = auto.AutoTokenizer.from_pretrained(str(name), **source)
    kind: Any = auto.AutoModelForCausalLM
    settings = {}
    if (checkpoint / CLASSES_FILE).exists():
        kind = auto.AutoModelForSequenceClassification
        classes = json.loads((checkpoint / CLASSES_FILE).read_bytes())
        settings = classifier_settings(classes, padding_of(tokenizer))
        tokenizer.pad_token_id = settings["pad_token_id"]
    base = kind.from_pretrained(
        name, dtype="float32", ignore_mismatched_sizes=bool(settings), **source, **settings
    )
    peft.PeftModel.from_pretrained(base, checkpoint).merge_and_unload().save_pretrained(target)
    tokenizer.save_pretrained(target)
