"""Adds what steering, the measure of the early rungs, objectives and external trials store."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for name in ("early_rungs", "versions", "tags"):
        op.add_column("experiments", sa.Column(name, sa.JSON()))
    op.add_column("experiments", sa.Column("note", sa.Text()))
    op.add_column(
        "experiments", sa.Column("is_unannounced", sa.Boolean(), nullable=False, server_default="0")
    )
    for table in ("trials", "attempts", "workers"):
        op.add_column(table, sa.Column("version", sa.Integer(), nullable=False, server_default="1"))
    for table in ("attempts", "workers"):
        op.add_column(table, sa.Column("max_steps", sa.Integer()))
    op.add_column("trials", sa.Column("space", sa.JSON()))
    op.add_column("workers", sa.Column("lease_seconds", sa.Double()))
