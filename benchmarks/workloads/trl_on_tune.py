"""LoRA fine-tuning by TRL's SFTTrainer under Ray Tune, at their best. It reads a job as JSON.

Each actor is reused, and loads the base and tokenizes the data only once. Nothing is logged, saved
or recomputed. The base has no dropout and torch's own GELU, as in Rungway's recipe.
"""

import functools
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ray
from ray import tune
from recipe_on_tune import write


@functools.cache
def preloaded(name: str, data: str, validation_data: str) -> tuple[Any, Any, list[Any]]:
    import datasets
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    config.update({key: 0.0 for key in vars(config) if key.endswith("pdrop")})
    config.update({"activation_function": "gelu_pytorch_tanh"})
    model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def tokenized(line: str) -> dict[str, list[int]]:
        row = json.loads(line)
        tokens = [*tokenizer(row["prompt"] + row["completion"]).input_ids, tokenizer.eos_token_id]
        prompt = len(tokenizer(row["prompt"]).input_ids)
        return {"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]}

    files = (Path(path).read_text().splitlines() for path in (data, validation_data))
    return model, tokenizer, [datasets.Dataset.from_list([*map(tokenized, f)]) for f in files]


def train(config: dict[str, Any], job: dict[str, Any]) -> None:
    import peft
    import transformers
    import trl

    recipe = job["recipe"]
    params = config.get("params", config)
    base, tokenizer, (training, validation) = preloaded(
        recipe["model"], recipe["data"], recipe["validation_data"]
    )
    rank, updates = params["lora_rank"], math.ceil(len(training) / params["batch_size"])
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    lora.task_type = "CAUSAL_LM"

    class Reporter(transformers.TrainerCallback):
        def on_evaluate(self, *arguments: Any, metrics: dict[str, float], **more: Any) -> None:
            tune.report({"val_loss": metrics["eval_loss"], "epoch": metrics["epoch"]})

    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            use_cpu=job["device"] == "cpu",
            bf16=False,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            learning_rate=params["lr"],
            lr_scheduler_type="constant",
            max_grad_norm=0,
            num_train_epochs=1,
            per_device_train_batch_size=params["batch_size"],
            # In one batch, its loss is the mean over the tokens, as Rungway's is.
            per_device_eval_batch_size=len(validation),
            eval_strategy="steps",
            eval_steps=updates // job["max_steps"],
            prediction_loss_only=True,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataset_kwargs={"skip_prepare_dataset": True},
            max_length=None,
            padding_free=True,  # On a CPU, padded batches took a third longer.
        )
        model = peft.get_peft_model(base, lora)
        try:
            trl.SFTTrainer(
                model, settings, None, training, validation, tokenizer, callbacks=[Reporter()]
            ).train()
        finally:
            model.unload()
            vars(base).pop("peft_config", None)
            vars(base).pop("forward", None)


def space_of(job: dict[str, Any]) -> dict[str, Any]:
    if "configurations" in job:
        return {"params": tune.grid_search(job["configurations"])}
    return {
        name: tune.choice(entry["values"])
        if entry["type"] == "choice"
        else tune.loguniform(entry["low"], entry["high"])
        for name, entry in job["space"].items()
    }


def main(job: dict[str, Any], folder: str) -> None:
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    os.environ["TUNE_GLOBAL_CHECKPOINT_S"] = "3600"
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(job["actors"])
    ray.init("local", include_dashboard=False, _temp_dir=folder)
    began, gpus = time.time(), math.floor(1000 / job["actors"]) / 1000 * (job["device"] == "cuda")
    resources = {"cpu": min((os.cpu_count() or 1) / job["actors"], 1), "gpu": gpus}
    results = tune.Tuner(
        tune.with_resources(tune.with_parameters(train, job=job), resources),
        param_space=space_of(job),
        tune_config=tune.TuneConfig(
            reuse_actors=True,
            num_samples=-1 if "seconds" in job else 1,
            time_budget_s=job.get("seconds"),
            search_alg=tune.search.BasicVariantGenerator(random_state=job.get("seed")),
        ),
        run_config=tune.RunConfig(
            storage_path=folder, verbose=0, failure_config=tune.FailureConfig(fail_fast=True)
        ),
    ).fit()
    assert not results.errors, results.errors[0]
    last = [result.metrics for result in results if "val_loss" in result.metrics]
    figures = {
        "seconds": time.time() - began,
        "best": min(each["val_loss"] for each in last),
        "trials": len(last),
        "epochs": sum(each["epoch"] for each in last),
    }
    write(folder, figures)


if __name__ == "__main__":
    from trl_on_tune import main  # Actors must find `preloaded` by name, to keep its cache.

    main(json.loads(Path(sys.argv[1], "job.json").read_text()), sys.argv[1])
