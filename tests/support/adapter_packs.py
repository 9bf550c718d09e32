"""Small searches of the `finetune` recipe on one worker, and their comparison with PEFT."""

import pytest
from finetuning import assert_same_losses, peft_alone, settings
from packing import choice

from rungway.trainers.recipes.finetune.passes import AdaptedModel
from rungway.trainers.recipes.finetune.training import FinetuneTrainer

SPACE = {
    "lr": {"type": "float", "low": 0.001, "high": 0.01},
    "lora_rank": choice(1, 2, 5),
    "batch_size": choice(2, 3, 7),
    "clip_norm": choice(0, 1),
    "lr_schedule": choice("constant", "linear"),
}
TARGETS = {"lora_targets": choice(["q_proj", "v_proj"], ["down_proj"], None)}


@pytest.fixture
def passes(monkeypatch):
    """The ranks of the adapters in each training pass."""
    seen, run = [], AdaptedModel.run

    def noting(model, examples, batches):
        seen.extend([[each.adapter.rank for each in batches]] if batches[0].weight else [])
        return run(model, examples, batches)

    monkeypatch.setattr(AdaptedModel, "run", noting)
    return seen


@pytest.fixture
def seeds(monkeypatch):
    """Each trial's seed and data seed, by its number."""
    found, build = {}, FinetuneTrainer.build

    def noting(trainer, trial):
        found[trial.number] = trial.seed, trial.data_seed
        return build(trainer, trial)

    monkeypatch.setattr(FinetuneTrainer, "build", noting)
    return found


def search(searches, space=SPACE, kind="llama", rows="completions", options=None, **changes):
    keys = settings(searches.folder, kind, rows, **options or {})
    return searches.run(**keys | {"space": space, "limits": {"trials": 5}} | changes)


def curves(searches, ended):
    records = searches.records(ended)
    assert not [record["error"] for record in records if record["error"]]
    return {r["number"]: {e["step"]: e["metrics"] for e in r["history"]} for r in records}


def assert_as_peft(searches, ended, seeds):
    trainer, found = searches.latest.runner.function, curves(searches, ended)
    for record in searches.records(ended):
        own = found[record["number"]]
        expected = peft_alone(trainer, record["params"], *seeds[record["number"]])
        assert own and len(own) == record["step"]
        assert_same_losses(own, {step: expected[step] for step in own})
