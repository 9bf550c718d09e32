"""The schema. A change here needs a migration; a test compares the two."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    text,
)

EXPERIMENT_ID = "[0-9a-f]{1,32}"
"""The pattern of an id. It is checked before a query, as PostgreSQL raises on some text."""

metadata = MetaData()


def trial_id(experiment: str, number: int) -> str:
    return f"{experiment}-{number}"


def rows_of(table: Table, trial: Any) -> tuple[ColumnElement[bool], ...]:
    """Return the conditions for one trial's rows in `attempts`, `results` or `output`."""
    return table.c.experiment == trial.experiment, table.c.trial == trial.number


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _of_experiment(primary_key: bool = True) -> Column[Any]:
    owner = ForeignKey("experiments.id", ondelete="CASCADE")
    return Column("experiment", Text, owner, primary_key=primary_key, nullable=False)


def _of_trial() -> tuple[Column[Any], Column[Any], ForeignKeyConstraint]:
    return (
        Column("experiment", Text, primary_key=True),
        Column("trial", Integer, primary_key=True),
        ForeignKeyConstraint(
            ["experiment", "trial"], ["trials.experiment", "trials.number"], ondelete="CASCADE"
        ),
    )


experiments = Table(
    "experiments",
    metadata,
    Column("position", Integer, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("idempotency_key", Text, unique=True),
    _required("fingerprint", Text),
    _required("spec", JSON),
    _required("state", Text),
    Column("reason", Text),
    _required("warnings", JSON),
    _required("seconds", Double),
    _required("repeated_steps", BigInteger),
    _required("created_at", Double),
    Column("owner", Text, nullable=False, server_default="admin"),
    Column("packing", Text),
    Column("data_seconds", Double, nullable=False, server_default="0"),
    Column("job_seconds", Double, nullable=False, server_default="0"),
    Column("usage", JSON),
    Column("early_rungs", JSON),
    Column("versions", JSON),
    Column("tags", JSON),
    Column("note", Text),
    Column("is_unannounced", Boolean, nullable=False, server_default="0"),
)

# A `score` is the metric with its sign turned so that lower is better; null cannot be ranked,
# as it is missing, not finite or infeasible.
trials = Table(
    "trials",
    metadata,
    _of_experiment(),
    Column("number", Integer, primary_key=True),
    _required("params", JSON),
    _required("origin", Text),
    Column("parent", Integer),
    Column("start_step", Integer, nullable=False, server_default="0"),
    _required("state", Text),
    Column("reason", Text),
    Column("error", Text),
    _required("step", Integer),
    _required("metrics", JSON),
    _required("rank_step", Integer),
    Column("score", Double),
    Column("best_step", Integer),
    Column("best_score", Double),
    Column("checkpoint", Text),
    Column("checkpoint_step", Integer),
    _required("checkpoint_size", BigInteger),
    Column("best_checkpoint", Text),
    Column("best_checkpoint_step", Integer),
    _required("best_checkpoint_size", BigInteger),
    _required("attempts", Integer),
    _required("losses", Integer),
    _required("seconds", Double),
    _required("output_size", BigInteger),
    Column("is_stripped", Boolean, nullable=False, server_default="0"),
    Column("data_seconds", Double),
    Column("usage", JSON),
    Column("notes", JSON),
    Column("is_resumable", Boolean, nullable=False, server_default="1"),
    Column("version", Integer, nullable=False, server_default="1"),
    Column("space", JSON),
    Index("trials_by_state", "experiment", "state", "step", "start_step"),
    Index("trials_by_best", "experiment", "best_score", "number"),
)
Index(
    "trials_by_rank",
    trials.c.experiment,
    trials.c.rank_step.desc(),
    trials.c.score,
    trials.c.number,
)

attempts = Table(
    "attempts",
    metadata,
    *_of_trial(),
    Column("number", Integer, primary_key=True),
    _required("worker", Text),
    _required("known_step", Integer),
    _required("start_step", Integer),
    _required("end_step", Integer),
    _required("started_at", Double),
    _required("seconds", Double),
    Column("outcome", Text),
    Column("held_seconds", Double),
    Column("usage", JSON),
    Column("version", Integer, nullable=False, server_default="1"),
    Column("max_steps", Integer),
    Index(
        "one_owner_per_trial",
        "experiment",
        "trial",
        unique=True,
        sqlite_where=text("outcome IS NULL"),
        postgresql_where=text("outcome IS NULL"),
    ),
    sqlite_with_rowid=False,
)

results = Table(
    "results",
    metadata,
    *_of_trial(),
    Column("step", Integer, primary_key=True),
    _required("metrics", JSON),
    Column("score", Double),
    sqlite_with_rowid=False,
)

# Checkpoints that a clone may yet start from or a league play against, though their trials went on.
donors = Table(
    "donors",
    metadata,
    *_of_trial(),
    Column("step", Integer, primary_key=True),
    _required("checkpoint", Text),
)

# `upto` is the size of the trial's whole output, up to the end of this piece.
output = Table(
    "output",
    metadata,
    *_of_trial(),
    Column("upto", BigInteger, primary_key=True),
    _required("text", Text),
)

events = Table(
    "events",
    metadata,
    _of_experiment(),
    Column("position", Integer, primary_key=True),
    _required("kind", Text),
    _required("data", JSON),
    sqlite_with_rowid=False,
)

# `sequence` and `answer` are those of the worker's last call, to answer a repeat of it.
workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    _of_experiment(primary_key=False),
    _required("token_hash", Text),
    _required("sequence", BigInteger),
    Column("answer", JSON),
    Column("ranks", Integer, nullable=False, server_default="1"),
    Column("is_detached", Boolean, nullable=False, server_default="0"),
    Column("setting", JSON),
    Column("gpus", Double, nullable=False, server_default="0"),
    Column("price", Double, nullable=False, server_default="0"),
    Column("version", Integer, nullable=False, server_default="1"),
    Column("max_steps", Integer),
    Column("lease_seconds", Double),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    _required("token_hash", Text),
    _required("read_only", Boolean),
    _required("created_at", Double),
)

# Experiments whose files may still be in the storage.
deleted = Table("deleted", metadata, Column("id", Text, primary_key=True))

# One row. `id` marks this database's actors on Ray, and `holder` the service that became active
# last. `probes` is counted up to find out whether writing works again.
deployment = Table(
    "deployment",
    metadata,
    Column("id", Text, primary_key=True),
    _required("holder", Text),
    _required("probes", BigInteger),
)
