"""A trial that goes on after `max_steps` was raised ends like one that was long from the start."""

import random

import pytest
import torch
from pausing import Run
from torch import nn


def extended(folder, function, **changes):
    """Return a trial that was trained for 2 steps and then for 4, and a new one of 4 steps."""
    longer = {"max_steps": 4, "extended_from": [2]}
    run = Run(folder, function, max_steps=2, **changes).straight()
    run.spec |= longer
    job = run.job
    run.job = lambda stop_step: job(stop_step) | {"is_revised": True}
    return run.straight(), Run(folder, function, **changes | longer).straight()


def assert_alike(run, new, metric="loss"):
    assert run.starts == [0, 2]
    assert {s: m[metric] for s, m in run.metrics.items()} == {
        s: m[metric] for s, m in new.metrics.items()
    }
    assert list(run.metrics) == [1, 2, 3, 4]
    torch.testing.assert_close(run.states(), new.states(), rtol=0, atol=0)


def test_a_function_goes_on_from_the_end_of_its_loop(tmp_path):
    def train(trial):
        model = nn.Linear(2, 1)
        model.temperature = 1.0
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        trial.track(model=model, optimizer=optimizer)
        for _ in trial.steps():
            model.temperature *= 0.5
            loss = model(torch.randn(4, 2)).square().mean() * model.temperature + random.random()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            trial.report(loss=loss.item())
        model.temperature = torch.randn(9).sum().item() + random.random()

    assert_alike(*extended(tmp_path, train))


def test_a_schedule_that_follows_max_steps_spans_the_new_length(tmp_path):
    def train(trial):
        optimizer = torch.optim.SGD(nn.Linear(2, 1).parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 5 * trial.max_steps)
        trial.track(optimizer=optimizer, schedule=schedule)
        for _ in trial.steps():
            trial.report(loss=optimizer.param_groups[0]["lr"])
            for _ in range(5):
                optimizer.step()
                schedule.step()

    run, new = extended(tmp_path, train)
    assert [run.metrics[step] for step in (3, 4)] == [new.metrics[step] for step in (3, 4)]


def test_a_clone_outside_a_population_trains_at_its_own_rate(tmp_path):
    def train(trial):
        optimizer = torch.optim.SGD(nn.Linear(2, 1).parameters(), trial.params["x"])
        trial.track(optimizer=optimizer)
        for _ in trial.steps():
            trial.report(loss=optimizer.param_groups[0]["lr"])

    run = Run(tmp_path, train).train(1)
    run.clone(x=0.5)
    assert run.straight().last == {"loss": 0.5}


def rows(count=24):
    inputs = torch.randn(count, 2, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "labels": x.sum()} for x in inputs]


@pytest.mark.slow
@pytest.mark.parametrize(
    "length",
    [
        lambda trial: {"num_train_epochs": 1},
        lambda trial: {"max_steps": 6},
        lambda trial: {"max_steps": 3 * trial.max_steps},
        lambda trial: {"max_steps": 6, "per_device_train_batch_size": 5},
    ],
    ids=["epochs", "updates", "from max_steps", "within an epoch"],
)
def test_a_hugging_face_run_grows_and_a_step_keeps_its_length(tmp_path, length):
    from transformers import Trainer, TrainingArguments

    from rungway.huggingface import RungwayCallback

    class Model(nn.Linear):
        def forward(self, x, labels):
            x = nn.functional.dropout(x, 0.2, self.training)
            return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}

    def train(trial):
        arguments = TrainingArguments(
            "out",
            **{"per_device_train_batch_size": 4} | length(trial),
            learning_rate=0.1,
            lr_scheduler_type="constant",
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        callback = RungwayCallback(trial)
        trainer = Trainer(Model(2, 1), arguments, None, rows(), rows(8), callbacks=[callback])
        trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))
        trial.note(updates=trainer.state.global_step)

    run, new = extended(tmp_path, train, metric="eval_loss")
    assert_alike(run, new, "eval_loss")
    assert run.notes == new.notes == {"updates": 12}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({}, 24),
        ({"max_steps": 8, "val_check_interval": 4, "check_val_every_n_epoch": None}, 16),
        ({"val_check_interval": 3, "check_val_every_n_epoch": None}, 12),
        ({"max_steps": 40, "val_check_interval": 4, "check_val_every_n_epoch": None}, 16),
        ({"averages": True}, 24),
    ],
    ids=["epochs", "updates", "validations", "the spec ends it", "an average"],
)
def test_a_lightning_run_grows_and_a_step_keeps_its_length(tmp_path, options, updates):
    import lightning

    from rungway.lightning import RungwayCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            return (self.layer(batch["x"])[:, 0] - batch["labels"]).square().mean()

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), batch_size=4)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    def train(trial):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        own = dict(options)
        averaging = [lightning.pytorch.callbacks.WeightAveraging()] * own.pop("averages", False)
        trainer = lightning.Trainer(callbacks=[RungwayCallback(trial), *averaging], **quiet, **own)
        loaders = (torch.utils.data.DataLoader(rows(n), 4, shuffle=n > 8) for n in (24, 8))
        trainer.fit(Module(), *loaders)
        trial.note(updates=trainer.global_step)

    run, new = extended(tmp_path, train)
    assert_alike(run, new)
    assert run.notes == new.notes == {"updates": updates}
