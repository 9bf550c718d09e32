"""Packs, and the time that trials wait for data."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table, column in (
        ("experiments", sa.Column("packing", sa.Text())),
        ("experiments", sa.Column("data_seconds", sa.Double(), nullable=False, server_default="0")),
        ("experiments", sa.Column("job_seconds", sa.Double(), nullable=False, server_default="0")),
        ("trials", sa.Column("data_seconds", sa.Double())),
        ("attempts", sa.Column("held_seconds", sa.Double())),
    ):
        op.add_column(table, column)
