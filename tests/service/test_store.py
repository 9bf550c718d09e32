import dataclasses

import pytest
import sqlalchemy as sa
from specs import spec

from rungway.common import size_limits
from rungway.common.errors import StartupError
from rungway.service.errors import Conflict, NotFound
from rungway.service.store.database import Database
from rungway.service.store.writer import StoreWriter


def test_a_database_has_one_service(harness):
    with pytest.raises(StartupError, match="another Rungway service"):
        Database(harness.url)


def test_commits_are_durable(harness):
    is_sqlite = harness.url.startswith("sqlite")
    queries = {"PRAGMA journal_mode": "wal", "PRAGMA synchronous": 2}
    with harness.database.writer.begin():
        for query, value in (queries if is_sqlite else {"SHOW synchronous_commit": "on"}).items():
            assert harness.database.writer.exec_driver_sql(query).scalar() == value


def test_the_database_forbids_two_owners_and_two_results(harness):
    id = harness.create(scheduler="full")
    worker = harness.worker(id)
    worker.ask()
    worker.call(worker.reports(1))
    writer = StoreWriter(harness.database.writer)
    with pytest.raises(sa.exc.IntegrityError), writer.transaction():
        writer.add(dataclasses.replace(writer.open_attempts(id)[0], number=2, worker="other"))
    with pytest.raises(sa.exc.IntegrityError), writer.transaction():
        writer.add_results(writer.trial(id, 0), [(1, {"loss": 0.0}, 0.0)])


def test_an_idempotency_key_makes_one_experiment(harness):
    id = harness.engine.create(spec(), "key")
    harness.restart()
    assert harness.engine.create(spec(), "key") == id
    with pytest.raises(Conflict, match="another spec"):
        harness.engine.create(spec(seed=1), "key")


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_three_rankings(harness, mode):
    sign = 1 if mode == "min" else -1
    curves = [[5, 1, 4], [2, 3, 3], [0.5], [3.5], [0.1, "NaN"]]
    outcomes = ["completed", "completed", None, "completed", "diverged"]
    id = harness.create(scheduler="full", max_steps=3, mode=mode)
    for values, outcome in zip(curves, outcomes, strict=True):
        worker = harness.worker(id)
        worker.ask()
        signed = [value if value == "NaN" else sign * value for value in values]
        reports = [{"step": s, "metrics": {"loss": v}} for s, v in enumerate(signed, start=1)]
        worker.call(reports, outcome and {"outcome": outcome})

    def ranking(**how):
        return [(i["number"], i["step"], sign * i["value"]) for i in harness.leaders(id, **how)]

    assert ranking() == [(1, 3, 3), (3, 1, 3.5), (0, 3, 4), (2, 1, 0.5)]
    assert ranking(by_best=True) == [(2, 1, 0.5), (0, 2, 1), (1, 1, 2), (3, 1, 3.5)]
    assert ranking(step=2) == [(0, 2, 1), (1, 2, 3), (3, 1, 3.5)]
    assert (harness.trials(id)[4]["state"], harness.trials(id)[4]["value"]) == ("diverged", "NaN")


def test_pages_join_up(harness):
    id = harness.create()
    harness.finish(id)
    for _ in range(4):
        harness.create()
    views, winner = harness.views, harness.leaders(id)[0]["trial_id"]
    for read in (
        lambda *page: views.trials(id, *page),
        lambda *page: views.leaderboard(id, *page),
        lambda *page: views.metrics(winner, *page),
        views.experiments,
    ):
        pages = [read(2)]
        while cursor := pages[-1]["next"]:
            pages.append(read(2, int(cursor)))
        assert len(pages) > 2
        assert [item for page in pages for item in page["items"]] == read(100)["items"]


def test_only_the_newest_output_is_kept(harness):
    id = harness.create()
    worker = harness.worker(id)
    worker.ask()
    for letter in "abcdef":
        worker.call(output=letter * (size_limits.OUTPUT_BYTES // 4))
    worker.call(output="nul \0 and half \ud800")
    text = harness.views.output(f"{id}-0")
    assert text.startswith("[1,048,576 bytes of earlier output were dropped]\nccc")
    assert text.endswith("fnul \ufffd and half ?")


def test_deleting_removes_rows_and_files(harness):
    id, other = harness.create(), harness.create()
    with pytest.raises(Conflict, match="cancel it first"):
        harness.engine.delete(id)
    harness.finish(id)
    harness.finish(other)
    harness.engine.delete(id)
    harness.restart()
    for read in (lambda: harness.views.experiment(id), lambda: harness.views.trial(f"{id}-0")):
        with pytest.raises(NotFound):
            read()
    assert not harness.checkpoints(id)
    assert len(harness.checkpoints(other)) == len(harness.trials(other)) == 9


def test_any_text_and_number_comes_back_as_it_was_sent(harness):
    text = "'); DROP TABLE trials; -- 100% %s %(x)s $1 \\ \\' é\U0001f600"
    id = harness.create(name=text, space={"x": 0.1 + 0.2, "words": text})
    worker = harness.worker(id)
    worker.ask()
    metrics = {"loss": 5e-324, text: 1.7976931348623157e308}
    worker.call([{"step": 1, "metrics": metrics}], output=text)
    (leader,) = harness.leaders(id)
    assert (leader["value"], leader["metrics"]) == (5e-324, metrics)
    assert leader["params"] == {"x": 0.1 + 0.2, "words": text}
    assert harness.views.output(f"{id}-0") == harness.views.experiment(id)["name"] == text
