"""`data: table` in this process: learning, pausing, streaming and predicting."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import searches
from sample_tables import customers, on_table
from specs import spec

from rungway.spec.errors import SpecError
from rungway.tables import Predictor
from rungway.trainers.recipes.tables import streaming
from rungway.trainers.recipes.tables.encoding import Column, Encoding
from rungway.trainers.recipes.tables.fitting import is_held_out

__all__ = ["searches"]
FRAME, NEW = customers(), customers(100, seed=1)
HELD = FRAME[is_held_out(0, 300, 22)]
STREAMED = 1000  # bytes of cache, which is a tenth of the encoded table


@pytest.fixture
def path(tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    return tmp_path / "t.parquet"


@pytest.mark.parametrize("cap", [None, STREAMED])
def test_the_winner_predicts_from_a_raw_table_what_the_trial_validated(tmp_path, path, cap):
    local = on_table(tmp_path, path, cap=cap)
    last = local.train(9)[9]
    assert bool(list(tmp_path.glob("shelf/*.large"))) == bool(cap)
    predictor = Predictor(local.checkpoint)
    chances = predictor.probabilities(HELD)[np.arange(60), (HELD.churned == "yes").astype(int)]
    assert -np.log(chances).mean() == pytest.approx(last["val_loss"], rel=1e-4)
    assert (predictor.predict(HELD) == HELD.churned).mean() == last["val_accuracy"] > 0.9
    raw = NEW.drop(columns="churned")[NEW.columns[-2::-1]].assign(extra=1)
    raw.to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    wanted = predictor.probabilities(NEW)
    for same in (tmp_path / "new.csv", pa.table(raw)):
        assert predictor.probabilities(same) == pytest.approx(wanted, abs=1e-6)
    for row in range(5):  # Alone, a row may have a column that is all missing.
        assert predictor.probabilities(raw[row : row + 1])[0] == pytest.approx(
            wanted[row], abs=1e-5
        )
    assert np.isfinite(predictor.probabilities(raw.assign(plan="unseen", age=None))).all()
    with pytest.raises(ValueError, match="has no column 'age'"):
        predictor.predict(raw.drop(columns="age"))
    with pytest.raises(ValueError, match="'age' was a number column in training"):
        predictor.predict(raw.assign(age="old"))


@pytest.mark.parametrize(
    ("recipe", "power"),
    [
        ({}, 2),
        ({"loss": "l1", "precision": "float64"}, 1),
        ({"loss": "sample_tables:mean_error", "model": "sample_tables:own_model"}, 1),
    ],
)
def test_a_numbers_losses_and_metrics_are_in_its_own_units(tmp_path, path, recipe, power):
    local = on_table(tmp_path, path, target="spend", metrics="sample_tables:own_metrics", **recipe)
    last = local.train(9)[9]
    errors = (Predictor(local.checkpoint).predict(HELD) - HELD.spend).abs()
    wanted = {"val_loss": (errors**power).mean(), "error": errors.mean(), "mean": HELD.spend.mean()}
    assert {name: last[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    assert errors.mean() < HELD.spend.std() / 4


def test_cells_that_would_be_read_otherwise_than_in_training_are_refused(tmp_path):
    def saved(frame, name):
        frame.to_csv(tmp_path / name, sep=";", index=False)
        return tmp_path / name

    frame = FRAME.assign(postcode=["01234", "56789"] * 150, rent=["1.250", "980,5", "700"] * 100)
    frame = frame.drop(columns="income")
    local = on_table(tmp_path, saved(frame, "t.csv"))
    local.train(1)
    predictor = Predictor(local.checkpoint)
    wanted = predictor.probabilities(tmp_path / "t.csv")
    read = pd.read_csv(tmp_path / "t.csv", sep=";")
    with pytest.raises(ValueError, match="row 1: 'postcode' was text in training, and 1234 is"):
        predictor.predict(read)
    assert predictor.probabilities(read[1::2]) == pytest.approx(wanted[1::2], abs=1e-6)
    with pytest.raises(ValueError, match=r"rent is '1\.250', where the point may mark decimals"):
        predictor.predict(saved(frame[:1], "one.csv"))
    for rent in ("1250", "1250.0", "1.250,0"):
        one = saved(frame[:1].assign(rent=rent), "one.csv")
        assert predictor.probabilities(one) == pytest.approx(wanted[:1], abs=1e-5)


def test_a_validation_file_takes_the_place_of_the_split(tmp_path, path):
    NEW.assign(churned=NEW.churned == "yes").to_csv(tmp_path / "new.csv")
    FRAME.assign(churned=FRAME.churned == "yes").to_parquet(path)
    local = on_table(tmp_path, path, validation_file=str(tmp_path / "new.csv"))
    accuracy = local.train(2)[2]["val_accuracy"]
    assert (Predictor(local.checkpoint).predict(NEW) == (NEW.churned == "yes")).mean() == accuracy


@pytest.mark.parametrize("cap", [None, STREAMED])
def test_a_resume_goes_on_in_the_same_order_and_refuses_another_table(tmp_path, path, cap):
    straight = on_table(tmp_path / "straight", path, cap=cap).train(3)
    paused = on_table(tmp_path / "paused", path, cap=cap)
    paused.train(1)

    def on_another_node(step):
        for file in tmp_path.glob("paused/shelf/*"):
            file.unlink()
        paused.runner = on_table(tmp_path / "paused", path, cap=cap).runner
        paused.runner._context.channel.__dict__ = paused.__dict__
        return paused.train(step)

    assert on_another_node(3) == straight
    FRAME.assign(age=FRAME.age + 1).to_parquet(path)
    on_another_node(4)
    assert "is not the one that this trial's checkpoint was trained on" in paused.error


def test_nodes_with_little_and_with_much_memory_read_the_same_order(tmp_path, path):
    small = on_table(tmp_path / "small", path)
    small.runner._context.data._folder.cap = STREAMED
    assert small.train(2) == on_table(tmp_path / "large", path).train(2)


def test_packed_trials_carry_the_encoding_and_report_in_the_targets_units(searches, path):
    recipe = {"model": "mlp", "data": "table", "data_file": str(path), "target": "spend"}
    ended = searches.run({"batch_size": 64}, trial={"recipe": recipe}, pack=4, limits={"trials": 4})
    assert ended["counts"]["completed"] == 4 and ended["packing"].startswith("up to 4")
    leader = searches.harness.leaders(ended["id"])[0]
    folder = searches.harness.storage.locate(
        searches.harness.views.checkpoint(leader["trial_id"]).key
    )
    errors = Predictor(folder).predict(FRAME) - FRAME.spend
    assert 0.3 < (errors**2).mean() / leader["value"] < 3


def numbered(file, count):
    rows = streaming.RowFile(file, 2, 3, count)
    writer = streaming.ShufflingWriter(rows, 0)
    for part in np.array_split(np.arange(count, dtype=np.float32), 7):
        writer.add(np.stack([part, -part], 1))
    writer.finish()
    encoding = Encoding((Column("x", "number"),), Column("y", "number"), (count, 0))
    return streaming.StreamSource(rows, encoding)


@settings(max_examples=25)
@given(st.integers(1, 3000), st.integers(1, 200), st.sampled_from([64, 1000, 10**6]))
def test_an_epoch_has_every_row_once_and_a_rank_reads_only_its_share(
    tmp_path_factory, count, size, room
):
    with (
        pytest.MonkeyPatch.context() as patch,
        (tmp_path_factory.mktemp("rows") / "f").open("w+b") as file,
    ):
        for name in ("_BUCKET_BYTES", "_READ_BYTES"):
            patch.setattr(streaming, name, room)
        batches = streaming.StreamedBatches(numbered(file, count), size, torch.float32)
        epoch, host = batches.shuffled(5, 1), torch.device("cpu")
        whole = list(epoch.on(host))
        inputs, targets = map(torch.cat, zip(*whole, strict=True))
        assert sorted(inputs.flatten().tolist()) == list(range(count)) and inputs.equal(-targets)
        if count > 1000:  # A sorted file is mixed, and differently in each epoch.
            assert abs(np.corrcoef(inputs.flatten(), range(count))[0, 1]) < 0.2
            assert not inputs.equal(torch.cat([x for x, _ in batches.shuffled(5, 2).on(host)]))
        read, preadv = [], os.preadv
        patch.setattr(os, "preadv", lambda *given: read.append(preadv(*given)) or read[-1])
        own = [batch[::1].tensor_split(4)[0] for batch in epoch.batches]
        for (share, _), (batch, _) in zip(epoch.read(own, host, False), whole, strict=True):
            assert share.equal(batch.tensor_split(4)[0])
        assert sum(read) == 8 * sum(map(len, own))


@pytest.mark.parametrize("cap", [None, STREAMED])
def test_on_a_gpu_it_gives_the_cpus_numbers(gpu, tmp_path, path, cap):
    here = on_table(tmp_path / "cpu", path, cap=cap).train(1)
    local = on_table(tmp_path / "gpu", path, cap=cap, changes={"resources": {"gpus": 1}})
    assert local.train(1)[1] == pytest.approx(here[1], rel=1e-3)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"target": None}, "needs `data_file`, and `target`"),
        ({"model": "lenet"}, "a table takes `mlp`"),
        ({"ignore": ["y"]}, "cannot be under `ignore`"),
        ({"data": "digits", "data_file": None}, "`target` goes with `data: table`"),
    ],
)
def test_a_bad_recipe_is_refused(recipe, cause):
    own = {"model": "mlp", "data": "table", "data_file": "t.csv", "target": "y"}
    with pytest.raises(SpecError, match=cause):
        spec(metric="val_loss", trial={"recipe": own | recipe})
