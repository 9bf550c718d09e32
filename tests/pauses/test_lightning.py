"""Lightning's callbacks and options, straight and with a pause after every step."""

import os
import random
import uuid
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks as shipped
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from pausing import Run, assert_pauses_change_nothing
from torch.utils.data import DataLoader, Dataset, IterableDataset

from rungway.lightning import RungwayCallback

pytestmark = pytest.mark.filterwarnings("ignore")
PBT = {"scheduler": {"name": "pbt", "population": 2, "interval": 1, "mutate": "x"}, "limits": {}}
ROWS = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))


class Augmented(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + 0.1 * torch.randn(4) + 0.1 * random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return (row + 0.1 * torch.randn(4) for row in ROWS[torch.randperm(len(ROWS))])


def module_for(package):
    class Net(package.LightningModule):
        def __init__(self, lr, loader=None, batch_size=4):
            super().__init__()
            self.lr, self.batch_size, self.loader = lr, batch_size, loader or {}
            self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6))
            self.head = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(6, 1))

        def error(self, batch):
            return (self.head(self.backbone(batch)) - batch[:, :1]).square().mean()

        def train_dataloader(self):
            options = {"dataset": Augmented(), "shuffle": True} | self.loader
            return DataLoader(batch_size=self.batch_size, drop_last=True, **options)

        def val_dataloader(self):
            return DataLoader(ROWS, 10)

        test_dataloader = predict_dataloader = val_dataloader

        def training_step(self, batch):
            self.log("train", error := self.error(batch), on_step=True, on_epoch=True)
            return error

        def validation_step(self, batch):
            self.log("loss", self.error(batch))

        def test_step(self, batch):
            self.log("loss", 0.0)

        def configure_optimizers(self):
            weights = [weight for weight in self.parameters() if weight.requires_grad]
            optimizer = torch.optim.Adam(weights, self.lr)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    return Net


Net = module_for(pl)


def fit(trial, *callbacks, net=Net, loader=None, package=pl, before=None, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    quiet["enable_checkpointing"] = any(isinstance(c, shipped.Checkpoint) for c in callbacks)
    trainer = package.Trainer(
        callbacks=[*callbacks, RungwayCallback(trial)], accelerator=trial.device, **quiet | options
    )
    module = net(trial.params["x"], loader)
    if before:
        before(trainer, module)
    trainer.fit(module)
    trial.report(updates=trainer.global_step)
    return trainer, module


class Unfreezing(shipped.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Predictions(shipped.BasePredictionWriter):
    def write_on_batch_end(self, *arguments):
        pass


class EveryEpoch(shipped.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


CALLBACKS = {
    "BackboneFinetuning": lambda: shipped.BackboneFinetuning(1),
    "BaseFinetuning": Unfreezing,
    "BasePredictionWriter": Predictions,
    "BatchSizeFinder": lambda: shipped.BatchSizeFinder(max_trials=1, init_val=2),
    "DeviceStatsMonitor": shipped.DeviceStatsMonitor,
    "EarlyStopping": lambda: shipped.EarlyStopping("loss", min_delta=9, patience=2),
    "EMAWeightAveraging": lambda: shipped.EMAWeightAveraging(decay=0.8),
    "GradientAccumulationScheduler": lambda: shipped.GradientAccumulationScheduler({1: 2, 3: 3}),
    "LambdaCallback": lambda: shipped.LambdaCallback(on_train_epoch_start=lambda *_: torch.rand(1)),
    "LearningRateFinder": lambda: shipped.LearningRateFinder(1e-3, 0.1, num_training_steps=15),
    "LearningRateMonitor": lambda: shipped.LearningRateMonitor(log_momentum=True),
    "ModelCheckpoint": lambda: shipped.ModelCheckpoint(
        monitor="loss", save_top_k=2, save_last="link"
    ),
    "ModelPruning": lambda: shipped.ModelPruning(
        "l1_unstructured", parameter_names=["weight"], amount=0.2
    ),
    "ModelSummary": shipped.ModelSummary,
    "OnExceptionCheckpoint": lambda: shipped.OnExceptionCheckpoint("."),
    "RichModelSummary": shipped.RichModelSummary,
    "RichProgressBar": shipped.RichProgressBar,
    "SpikeDetection": lambda: shipped.SpikeDetection(warmup=2, window=3, atol=1e9),
    "StochasticWeightAveraging": lambda: shipped.StochasticWeightAveraging(0.02, 2, 2),
    "ThroughputMonitor": lambda: shipped.ThroughputMonitor(len, window_size=2),
    "Timer": lambda: shipped.Timer(timedelta(hours=1)),
    "TQDMProgressBar": shipped.TQDMProgressBar,
    "WeightAveraging": EveryEpoch,
}
BY_BATCHES = {"val_check_interval": 3, "check_val_every_n_epoch": None}


def test_every_callback_that_lightning_ships_is_tried():
    assert set(shipped.__all__) - set(CALLBACKS) == {"Callback", "Checkpoint", "ProgressBar"}


@pytest.mark.parametrize("options", [{}, BY_BATCHES], ids=["epochs", "batches"])
@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback(tmp_path, name, options):
    def main(trial):
        needs = {
            "enable_progress_bar": "Progress" in name,
            "enable_model_summary": "Summary" in name,
        }
        needs |= {"logger": CSVLogger(".")} if "Monitor" in name else {}
        fit(trial, CALLBACKS[name](), **needs, **options)

    resumes = name != "ModelPruning"
    paused = assert_pauses_change_nothing(tmp_path, main, resumes, max_steps=6 if options else 4)
    assert paused.warned(f"the state of {name} cannot be saved") != resumes
    assert not paused.warned("pickled") and not paused.warned("training goes on after")


class Manual(Net):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.error(batch))
        if self.trainer.fit_loop.total_batch_idx % 4 == 3:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), self.lr) for part in (self.backbone, self.head)]


class Plateau(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "loss"}}


class OneCycle(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        total = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Remembering(Net):
    """Each way in which a module keeps state beside its weights."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.best, self.history, self.hooked = torchmetrics.MinMetric(), [], (0,)
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def on_validation_epoch_end(self):
        self.history.append(len(self.history))
        self.seen += 1
        self.hooked = (self.hooked[0] + 1,)
        self.head[0].p *= 0.5
        self.best(abs(len(self.history) - 2.0))
        self.log_dict({"best": self.best.compute(), "count": sum(self.history) + self.seen})
        self.log("hooked", float(self.hooked[0]))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["hooked"] = self.hooked

    def on_load_checkpoint(self, checkpoint):
        self.hooked = checkpoint["hooked"]


class Counting(pl.Callback):
    def __init__(self):
        self.epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1
        module.head[1].bias.data += 0.1 * self.epochs


WORKERS = {"num_workers": 1, "persistent_workers": True}
OPTIONS = {
    "every other epoch": lambda: {"check_val_every_n_epoch": 2},
    "twice an epoch": lambda: {"val_check_interval": 0.4},
    "by updates": lambda: {"max_steps": 8, "val_check_interval": 2},
    "in mid-accumulation": lambda: BY_BATCHES | {"accumulate_grad_batches": 2},
    "clipped and limited": lambda: {"gradient_clip_val": 0.1, "limit_train_batches": 3},
    "overfitting": lambda: {"overfit_batches": 2},
    "bfloat16": lambda: {"precision": "bf16-mixed"},
    "float64": lambda: {"precision": "64-true"},
    "deterministic": lambda: {"deterministic": True, "num_sanity_val_steps": 0},
    "profiled": lambda: {"profiler": "simple", "detect_anomaly": True},
    "reloading": lambda: {"reload_dataloaders_every_n_epochs": 1},
    "manual": lambda: {"net": Manual},
    "manual, by batches": lambda: BY_BATCHES | {"net": Manual},
    "plateau": lambda: {"net": Plateau},
    "plateau, by batches": lambda: BY_BATCHES | {"net": Plateau},
    "one cycle": lambda: {"net": OneCycle},
    "one cycle, by batches": lambda: BY_BATCHES | {"net": OneCycle, "accumulate_grad_batches": 2},
    "attributes": lambda: {"net": Remembering},
    "persistent workers": lambda: {"loader": WORKERS},
    "persistent workers, by batches": lambda: BY_BATCHES | {"loader": WORKERS},
    "own generator": lambda: {"loader": {"generator": torch.Generator().manual_seed(1)}},
    "own generator, by batches": lambda: BY_BATCHES | {"loader": {"generator": torch.Generator()}},
    "a stream": lambda: BY_BATCHES | {"loader": {"dataset": Stream(), "shuffle": None}},
    "tuned first": lambda: {"before": lambda t, m: Tuner(t).lr_find(m, num_training=15)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option(tmp_path, name):
    paused = assert_pauses_change_nothing(tmp_path, lambda t: fit(t, Counting(), **OPTIONS[name]()))
    assert list(paused.metrics) == [1, 2, 3, 4] and paused.warnings == []


def test_the_package_pytorch_lightning(tmp_path):
    import pytorch_lightning as package

    def main(trial):
        averaging = package.callbacks.EMAWeightAveraging(decay=0.8)
        fit(trial, averaging, net=module_for(package), package=package)

    assert_pauses_change_nothing(tmp_path, main)


def test_what_cannot_be_saved_is_named_and_refused_in_a_population(tmp_path):
    def main(trial):
        fit(trial, reload_dataloaders_every_n_epochs=2)

    assert assert_pauses_change_nothing(tmp_path, main, resumes=False).warned("reload_dataloaders")
    assert "reload_dataloaders" in Run(tmp_path, main, **PBT).train(1).endings[-1]["reason"]


@pytest.mark.parametrize("outputs", [[], ["logs/"]])
def test_loggers_write_one_table_in_one_version(tmp_path, outputs):
    def main(trial):
        loggers = [CSVLogger("logs", "csv"), CSVLogger("logs", "named", "one")]
        loggers.append(TensorBoardLogger("board"))
        trainer, _ = fit(trial, shipped.ModelCheckpoint("best", monitor="loss"), logger=loggers)
        trial.note(folder=os.path.relpath(trainer.log_dir))

    paused = assert_pauses_change_nothing(tmp_path, main, outputs=outputs)
    assert len(paused.files()) == 2 * len(outputs) and paused.warned("board/")
    assert paused.warned("logs/") != bool(outputs) and not paused.warned("best/")


class Worsening(Net):
    def validation_step(self, batch):
        self.log_dict({"loss": abs(self.current_epoch - 1.0), "bias": self.head[1].bias[0]})


@pytest.mark.parametrize(
    "folder", [lambda _: None, lambda _: uuid.uuid4().hex, lambda t: t.checkpoint_dir]
)
def test_the_best_model_outlasts_a_pause_and_is_ranked_by_its_own_value(tmp_path, folder):
    def main(trial):
        best = shipped.ModelCheckpoint(folder(trial), monitor="loss")
        trainer, module = fit(trial, best, net=Worsening)
        trainer.test(module, ckpt_path="best", verbose=False)

    paused = Run(tmp_path, main).pausing()
    assert [metrics["loss"] for metrics in paused.metrics.values()] == [1, 0, 1, 0]
    assert paused.last["bias"] == paused.states()["model"]["head.1.bias"] and not paused.warnings


def test_a_best_model_on_another_machine_costs_a_fresh_start_and_says_so(tmp_path):
    def main(trial):
        fit(trial, shipped.ModelCheckpoint(tmp_path / "local", monitor="loss"), net=Worsening)

    run = Run(tmp_path, main).train(2)
    (tmp_path / "local").rename(tmp_path / "gone")
    assert run.train(4).warned("best model was not on its worker")
    assert run.straight().starts == [0, 2, 0]


@pytest.mark.parametrize(
    "name", ["EMAWeightAveraging", "StochasticWeightAveraging", "ModelPruning"]
)
def test_the_last_value_is_that_of_the_weights_that_are_handed_over(tmp_path, name):
    run = Run(tmp_path, lambda trial: fit(trial, CALLBACKS[name]()))
    for stop_step in (2, 4) if name.startswith("EMA") else (4,):
        module = Net(0).eval()
        module.load_state_dict(run.train(stop_step).states()["model"])
        assert run.last["loss"] == pytest.approx(module.error(ROWS).item(), rel=1e-5)


class Clock(Net):
    def validation_step(self, batch):
        self.log("loss", float(self.global_step))


@pytest.mark.parametrize(
    ("options", "updates", "is_warned"),
    [
        ({"max_steps": 7}, [5, 7], True),
        ({"max_steps": 6, "val_check_interval": 2}, [2, 4, 6], True),
        ({"val_check_interval": 12, "check_val_every_n_epoch": None}, [12, 24, 36, 48], False),
        ({"val_check_interval": 2}, [4, 9, 14, 20], False),
    ],
)
def test_steps_follow_the_validations_and_hold_only_fresh_values(
    tmp_path, options, updates, is_warned
):
    paused = Run(tmp_path, lambda trial: fit(trial, net=Clock, **options)).pausing()
    assert [metrics["loss"] for metrics in paused.metrics.values()] == updates
    assert paused.warned("make the two agree") == is_warned


def test_a_clone_keeps_its_rate_and_finds_its_parents_best_model(tmp_path):
    def main(trial):
        best = shipped.ModelCheckpoint(monitor="loss")
        trainer, module = fit(trial, best, Unfreezing(), net=Worsening)
        trainer.test(module, ckpt_path="best", verbose=False)
        trial.note(rate=trainer.optimizers[0].param_groups[0]["lr"], own=module.lr)
        trainer.test(module, ckpt_path="best", verbose=False)
        assert best.best_model_path.startswith(os.getcwd())

    run = Run(tmp_path, main, **PBT).train(3)
    run.clone(x=0.5)
    assert run.straight().notes == {"rate": pytest.approx(0.5 * 0.8**4), "own": 0.5}
    assert run.last["loss"] == 0
