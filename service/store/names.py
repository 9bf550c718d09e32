"""Finds experiments by their names."""

import sqlalchemy as sa

from rungway.service.store.lineage import Execute
from rungway.service.store.tables import experiments


def ids_named(execute: Execute, name: str) -> list[str]:
    """Return the experiments with this name, newest first."""
    # A spec may hold text that PostgreSQL's JSON operators refuse, so the comparison is made here.
    query = sa.select(experiments.c.id, experiments.c.spec).order_by(experiments.c.position.desc())
    return [id for id, spec in execute(query) if spec["name"] == name]
