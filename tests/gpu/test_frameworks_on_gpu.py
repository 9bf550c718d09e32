"""The callbacks for Lightning and Hugging Face's Trainer, on a GPU."""

import functools
import sys

import frameworks_on_ranks
import pretend_gpu
import pytest
import torch
from framework_trials import PBT, fit, train
from pausing import Run, assert_pauses_change_nothing
from ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ON_GPU = {"resources": {"gpus": 1}}


@pytest.fixture(autouse=True)
def without_accelerates_state():
    """Accelerate remembers its device, which must not reach the next test."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


def with_lightning(trial, averages=False, **options):
    callbacks = pytest.importorskip("lightning.pytorch.callbacks")
    stopping = callbacks.EarlyStopping("loss", patience=9)
    keeper = callbacks.ModelCheckpoint(monitor="loss")
    others = [stopping, keeper, *[callbacks.EMAWeightAveraging(decay=0.8)] * averages]
    trainer = fit(trial, *others, devices=1, enable_checkpointing=True, **options)
    assert trainer.strategy.root_device.type == "cuda"
    if scaler := getattr(trainer.precision_plugin, "scaler", None):
        trial.report(scale=scaler.get_scale(), since=scaler.state_dict()["_growth_tracker"])


def with_the_trainer(trial, **options):
    trainer = train(trial, **options)
    assert all(weight.is_cuda for weight in trainer.model.parameters())
    if scaler := trainer.accelerator.scaler:
        trial.report(scale=scaler.get_scale(), since=scaler.state_dict()["_growth_tracker"])


WITHIN_EPOCHS = {"val_check_interval": 3, "check_val_every_n_epoch": None}
BEST = {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch"}
CASES = {
    "lightning": (with_lightning, {}),
    "lightning, float16": (with_lightning, {"precision": "16-mixed"}),
    "lightning, averaged": (with_lightning, {"averages": True, "precision": "bf16-mixed"}),
    "lightning, within epochs": (with_lightning, {"accumulate_grad_batches": 2} | WITHIN_EPOCHS),
    "trainer": (with_the_trainer, {}),
    "trainer, float16": (with_the_trainer, {"fp16": True}),
    "trainer, best model": (with_the_trainer, {"bf16": True} | BEST),
}


def prepared(case):
    function, options = CASES[case]
    is_lightning = function is with_lightning
    for package in ["lightning"] if is_lightning else ["transformers", "accelerate"]:
        pytest.importorskip(package)
    return functools.partial(function, **options), "loss" if is_lightning else "eval_loss"


@pytest.mark.parametrize("case", CASES)
def test_pauses_change_nothing(gpu, tmp_path, case):
    function, metric = prepared(case)
    paused = assert_pauses_change_nothing(tmp_path, function, metric=metric, max_steps=2, **ON_GPU)
    assert ("scale" in paused.last) == (", float16" in case)


@pytest.mark.parametrize("case", ["lightning, within epochs", "lightning, averaged", "trainer"])
def test_checkpoints_hold_no_tensor_on_the_device(gpu, tmp_path, case):
    function, metric = prepared(case)
    run, places = Run(tmp_path, function, metric=metric, **ON_GPU).train(1), {}
    with run.checkpoints.open(run.saved["checkpoint"]["name"]) as folder:
        for file in folder.glob("*.pt"):

            def note(storage, place, name=file.stem):
                places.setdefault(name, set()).add(place)
                return storage

            torch.load(file, map_location=note, weights_only=False)
    assert {"model", "optimizer"} <= places.keys(), places
    assert set.union(*places.values()) == {"cpu"}, places


@pytest.mark.parametrize(("case", "name"), [("lightning", "lr"), ("trainer", "learning_rate")])
def test_a_clone_goes_on_with_its_own_rate(gpu, tmp_path, case, name):
    function, metric = prepared(case)
    straight, cloned = (
        Run(tmp_path, function, metric=metric, max_steps=2, **ON_GPU, **PBT) for _ in range(2)
    )
    cloned.train(1).clone(x=0.005)
    assert cloned.straight().last[name] == pytest.approx(straight.straight().last[name] / 10)
    assert cloned.starts == [0, 1]


def test_lightning_on_one_rank_with_two_gpus_asks_for_ranks(tmp_path):
    with pretend_gpu.pretend(devices=2):
        run = Run(tmp_path, fit, resources={"gpus": 2}).train(1)
    assert "`resources.ranks: 2` in the spec, with `resources.gpus: 1`" in run.endings[-1]["reason"]


def test_each_rank_trains_on_its_own_gpu(tmp_path):
    on_ranks(2, frameworks_on_ranks.on_pretend_gpus, tmp_path)
