"""Lightning and Hugging Face's Trainer on several ranks, and with more devices than ranks."""

import functools
import importlib
import subprocess
import sys

import frameworks_on_ranks
import pytest
from framework_trials import fit, module_of, train, trainer_of
from pausing import Run
from ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_lightning_on_two_ranks_reports_once_and_pauses_change_nothing(tmp_path):
    on_ranks(2, frameworks_on_ranks.lightning_pauses, tmp_path)


def test_lightning_divides_the_data_among_unequal_nodes_whatever_devices_it_is_given(tmp_path):
    on_ranks(3, frameworks_on_ranks.lightning_placement, tmp_path)


def test_the_trainer_on_two_ranks_reports_once_and_pauses_change_nothing(tmp_path):
    on_ranks(2, frameworks_on_ranks.trainer_pauses, tmp_path)


def without_callback(trial, **options):
    trainer_of(accelerator="cpu", **options).fit(module_of(options.get("package", "lightning"))())


def with_fabric(trial, package="lightning", **options):
    fabric = importlib.import_module(package).Fabric(accelerator="cpu", **options)
    fabric.launch(lambda _: trial.report(loss=0))


@pytest.mark.parametrize(
    ("function", "package"),
    [
        *((each, "lightning") for each in (fit, without_callback, with_fabric)),
        *((each, "pytorch_lightning") for each in (fit, without_callback)),
        (with_fabric, "lightning_fabric"),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"devices": 2},
        {"devices": 2, "strategy": "ddp"},
        {"devices": 2, "strategy": "ddp_spawn"},
        {"devices": 2, "strategy": "ddp_fork"},
        {"devices": 1, "num_nodes": 2},
    ],
    ids=str,
)
def test_lightning_on_one_rank_asks_for_ranks_in_place_of_processes(
    tmp_path, function, package, options
):
    importlib.import_module(package)
    run = Run(tmp_path, functools.partial(function, package=package, **options)).train(1)
    assert "`resources.ranks: 2`" in run.endings[-1]["reason"]


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_a_single_process_is_the_trials_own(tmp_path, monkeypatch, strategy):
    import torch.distributed as dist

    def function(trial):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        fit(trial, strategy=strategy, devices=1)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert Run(tmp_path, function).straight().last["updates"] == 32


def test_lightning_is_set_up_when_only_the_trial_imports_it():
    script = """
from types import SimpleNamespace
from rungway.trainers.frameworks.launching import on_the_ranks_of
with on_the_ranks_of(SimpleNamespace(world_size=1, device="cpu")):
    from lightning_fabric import Fabric
    Fabric(accelerator="cpu", devices=2)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "`resources.ranks: 2`" in ended.stderr


def test_the_trainer_says_that_data_parallel_multiplies_the_batch(tmp_path, monkeypatch):
    from transformers import TrainingArguments

    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    run = Run(tmp_path, train, metric="eval_loss").straight()
    assert run.last["updates"] == 8  # With one GPU, there would be 16.
    assert run.warned("2 times per_device_train_batch_size") and run.warned("resources.ranks: 2")
