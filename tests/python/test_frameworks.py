"""Lightning, Hugging Face's Trainer and scikit-learn, as trials that pause and are cloned."""

import logging

import pytest
import torch
from local import Local
from specs import EXAMPLES

import rungway
from rungway.submission.prepare import read_file

PBT = {"scheduler": {"name": "pbt", "population": 2, "interval": 1, "mutate": "x"}, "limits": {}}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def quiet_and_elsewhere(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "lightning.pytorch")
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def pair(tmp_path, function, **changes):
    for name in "ab":
        (tmp_path / name).mkdir()
    return (Local(tmp_path / name, function, **changes) for name in "ab")


def lit(trial, every=1, patience=99, after=lambda trainer: None):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping

    from rungway.lightning import RungwayCallback

    class Noisy(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))

        def training_step(self, batch):
            return self.net(batch).sub(1).square().mean()

        def validation_step(self, batch):
            self.log_dict({"loss": self.training_step(batch), "flat": 1.0})

        def on_train_epoch_end(self):
            rate = self.optimizers().param_groups[0]["lr"]
            self.log_dict({"lr": rate, "updates": float(self.global_step)})

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=trial.params["x"])
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
            schedule = {"scheduler": plateau, "monitor": "flat", "frequency": every}
            return {"optimizer": optimizer, "lr_scheduler": schedule}

    loader = torch.utils.data.DataLoader(torch.randn(20, 4), batch_size=4, shuffle=True)
    trainer = lightning.Trainer(
        callbacks=[RungwayCallback(trial), EarlyStopping("flat", patience=patience)],
        check_val_every_n_epoch=every,
        accumulate_grad_batches=2,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
        logger=False,
    )
    trainer.fit(Noisy(), loader, loader)
    after(trainer)


@pytest.mark.parametrize("every", [1, 2])
def test_lightning_resumes_exactly(tmp_path, every):
    def train(trial):
        lit(trial, every, after=lambda trainer: trial.report(epochs=trainer.current_epoch))

    straight, paused = pair(tmp_path, train, max_steps=6)
    assert straight.train(6) == paused.train(1, 2, 3, 5, 6)
    assert paused.outcomes == ["reached"] * 4 + ["completed"] and len(paused.reports) == 6
    last = paused.metrics[6]
    assert (last["epochs"], last["updates"], last["lr"]) == (6 * every, 18 * every, 0.125)


def test_lightning_stops_early_across_pauses_and_a_clone_keeps_its_rate(tmp_path):
    _, local = pair(tmp_path, lambda trial: lit(trial, patience=4), **PBT)
    assert local.train(4)[4]["lr"] == 0.25
    local.clone(x=0.125)
    assert local.train(9)[5]["lr"] == 0.0625
    assert (max(local.metrics), local.outcomes[-1]) == (5, "completed")


def gpt(trial, resumes=True, **options):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from rungway.huggingface import RungwayCallback

    config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (12, 8))]
    arguments = TrainingArguments(
        learning_rate=trial.params["x"],
        per_device_train_batch_size=trial.params.get("batch", 2),
        **{"num_train_epochs": 2, "save_strategy": "no", "use_cpu": True} | options,
    )
    callback = RungwayCallback(trial)
    trainer = Trainer(
        GPT2LMHeadModel(config), arguments, None, data, data[:2], callbacks=[callback]
    )
    trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer) if resumes else None)


@pytest.mark.parametrize(
    "options",
    [{}, {"eval_strategy": "epoch", "gradient_accumulation_steps": 2, "logging_steps": 2}],
)
def test_the_trainer_resumes_exactly_within_an_epoch_and_at_its_end(tmp_path, options):
    def train(trial):
        gpt(trial, **options)
        trial.report(after=1)

    straight, paused = pair(tmp_path, train, max_steps=4, metric="eval_loss")
    assert straight.train(4) == paused.train(1, 2, 3, 4)
    assert paused.outcomes == ["reached"] * 3 + ["completed"]
    assert len({metrics["eval_loss"] for metrics in paused.metrics.values()}) == 4
    assert paused.metrics[4]["after"] == 1 and paused.metrics[2]["epoch"] == 1


def test_a_clone_of_the_trainer_keeps_its_rate_and_its_place_in_the_schedule(tmp_path):
    straight, cloned = pair(tmp_path, gpt, max_steps=4, metric="eval_loss", **PBT)
    cloned.train(2)
    cloned.clone(x=0.05)
    rates = [local.train(4)[3]["learning_rate"] for local in (straight, cloned)]
    assert rates[1] == pytest.approx(rates[0] / 10)


def test_misuses_of_the_trainer_fail_at_once(tmp_path):
    forgetful, _ = pair(tmp_path, lambda trial: gpt(trial, resumes=False))
    forgetful.train(1)
    assert "callback.checkpoint_for(trainer)" in forgetful.error
    short = Local(tmp_path, gpt, max_steps=13)
    short.train(1)
    assert "makes 12 updates, too few" in short.error
    rebatched = Local(tmp_path, gpt, max_steps=4)
    rebatched.train(1)
    rebatched.clone(batch=3)
    rebatched.train(2)
    assert "do not mutate the batch size" in rebatched.error


def test_an_estimator_resumes_exactly_and_a_clone_keeps_its_parameters(tmp_path):
    import numpy
    from sklearn.linear_model import SGDRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def train(trial):
        x = numpy.random.normal(size=(50, 3))
        inner = SGDRegressor(alpha=trial.params["x"], random_state=numpy.random.RandomState(0))
        model = make_pipeline(StandardScaler(), inner)
        trial.track(model=model)
        for _ in trial.steps():
            inner.partial_fit(model[0].partial_fit(x).transform(x), x.sum(axis=1))
            trial.report(loss=-model.score(x, x.sum(axis=1)), alpha=inner.alpha, seen=inner.t_)

    straight, paused = pair(tmp_path, train)
    assert list(straight.train(9).values())[:4] == list(paused.train(1, 3, 4).values())
    paused.clone(x=0.25)
    assert paused.train(5)[5].items() >= {"alpha": 0.25, "seen": 251}.items()


@pytest.mark.parametrize(
    ("example", "steps", "optimizer_steps"), [("lightning", 4, 48), ("huggingface", 2, 8)]
)
def test_the_examples_under_pausing_asha_and_pbt(
    served, monkeypatch, example, steps, optimizer_steps
):
    if example == "huggingface":
        import transformers

        try:
            transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
        except OSError:
            pytest.skip("needs distilgpt2 from the Hugging Face Hub")
    monkeypatch.setenv("RUNGWAY_HOME", str(served.home))
    client, folder = rungway.Client(), EXAMPLES / example
    spec = read_file(folder / "spec.yaml") | {"max_steps": steps, "sampler": "random"}
    asha = {"scheduler": {"eta": 2}, "limits": {"trials": 2, "concurrent": 1}}
    # The first trial is the better, and must wait for the second before it goes on.
    asha["try_first"] = [{"lr": 1e-3}, {"lr": 1e-4}]
    pbt = {"name": "pbt", "population": 2, "interval": 1, "mutate": "lr", "truncation": 0.5}
    pbt = {"scheduler": pbt, "limits": {"concurrent": 1}, "try_first": asha["try_first"]}
    ids = [client.submit(spec | changes, folder=folder)["id"] for changes in (asha, pbt)]
    assert [client.wait(id)["counts"]["failed"] for id in ids] == [0, 0]
    paused, cloned = map(rungway.Result, ids)
    assert len(client.trial(paused.best.trial_id)["attempts"]) > 1
    assert paused.experiment["warnings"] == [] and paused.best.step == steps
    clone = next(t for t in client.trials(cloned.id) if t["parent"] and t["step"] == steps)
    saved = client.download_checkpoint(clone["id"], "clone") / "optimizer.pt"
    for state in (paused.state("optimizer"), torch.load(saved)):
        assert next(iter(state["state"].values()))["step"] == optimizer_steps
    assert state["param_groups"][0]["initial_lr"] == pytest.approx(clone["params"]["lr"])
    for id in ids:
        client.delete(id)
