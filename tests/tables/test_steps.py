"""The parts of preparation steps that need no other process."""

import threading
import time
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from specs import document, spec

from rungway.common.storage import open_storage
from rungway.spec.errors import SpecError
from rungway.submission.prepare import prepare
from rungway.trainers.common.errors import LoadError
from rungway.trainers.inputs import claims, frames

TABLE = {"model": "mlp", "data": "table", "data_file": "features", "target": "y"}
STEP = {"features": {"function": "prep:build", "params": "x"}}


def test_one_worker_at_a_time_has_a_claim_and_a_dead_ones_lapses(tmp_path, monkeypatch):
    storage, inside, most = open_storage(str(tmp_path)), [], []

    def work():
        claim = claims.Claim(storage, "claims")
        while not claim.take():
            time.sleep(0.001)
        with claim.renewed():
            inside.append(claim)
            time.sleep(0.02)
            most.append(len(inside))
            inside.remove(claim)

    threads = [threading.Thread(target=work) for _ in range(5)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert most == [1] * 5

    now = [0]
    monkeypatch.setattr(claims, "time", SimpleNamespace(monotonic=lambda: now[0]))
    holder, waiter = (claims.Claim(storage, "claims") for _ in range(2))
    assert holder.take() and not waiter.take()
    storage.write(holder._own, b"renewed")
    now[0] += claims.STALE_SECONDS + 1
    assert not waiter.take()
    now[0] += claims.STALE_SECONDS + 1
    assert waiter.take()


def test_parts_have_one_schema_and_keep_a_named_index(tmp_path, monkeypatch):
    frame = pd.DataFrame({"shop": list("aab"), "sales": [1, 2, 3]})
    for name, own in {"grouped": frame.groupby("shop").sum(), "filtered": frame[::-2]}.items():
        (tmp_path / name).mkdir()
        frames.write_parts(own, tmp_path / name)
        assert list(pd.read_parquet(tmp_path / name)) == ["shop", "sales"]
    monkeypatch.setattr(frames, "_PART_BYTES", 1)
    monkeypatch.setattr(frames, "_tables_of", lambda given: given)
    (tmp_path / "mixed").mkdir()
    parts = [pa.table({"a": [None], "b": [1]}), pa.table({"a": ["x"], "b": [0.5]})]
    frames.write_parts(parts, tmp_path / "mixed")
    found = pyarrow.parquet.read_table(tmp_path / "mixed").to_pydict()
    assert found == {"a": [None, "x"], "b": [1, 0.5]}


@pytest.mark.parametrize(
    ("returned", "cause"),
    [(None, "returned a NoneType"), (pd.Series([1]), "a Series"), (pd.DataFrame(), "no rows")],
)
def test_what_is_no_table_is_named(tmp_path, returned, cause):
    with pytest.raises(LoadError, match=cause):
        frames.write_parts(returned, tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"inputs": {"a": {"function": "p:f", "params": ["xx"]}}}, "inputs.a.params: 'xx' is not"),
        ({"inputs": {"a": {"function": "p.py"}}}, "inputs.a.function: name a module"),
        ({"pack": 4}, "one variant of `inputs`"),
        (
            {
                "scheduler": {"name": "pbt", "population": 2, "mutate": "x", "interval": 1},
                "limits": {},
            },
            "changes the table",
        ),
        (
            {"trial": {"recipe": {"model": "lstm", "data": "text", "data_file": "features"}}},
            "is read once for all trials",
        ),
    ],
)
def test_a_bad_step_is_refused(changes, cause):
    with pytest.raises(SpecError, match=cause):
        spec(**{"metric": "val_loss", "inputs": STEP, "trial": {"recipe": TABLE}} | changes)


def test_a_step_is_sent_with_a_built_in_recipe_and_counts_as_reading_its_parameters(tmp_path):
    (tmp_path / "prep.py").touch()
    given = document(metric="val_loss", inputs=STEP, trial={"recipe": TABLE})
    submission = prepare(given, folder=tmp_path)
    assert "prep.py" in submission.files and not submission.spec.warnings()
    sent = prepare(given | {"inputs": {"features": lambda params: None}}, folder=tmp_path)
    assert sent.is_pickled and sent.spec.inputs["features"].function.startswith("sent_")
    with pytest.raises(SpecError, match=r'write .function: "prep:build"'):
        prepare(given | {"inputs": {"features": "prep:build"}}, folder=tmp_path)
