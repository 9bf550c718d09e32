"""Trials' notes, and checkpoints that hold a trial's files but cannot resume it."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("trials", sa.Column("notes", sa.JSON()))
    op.add_column(
        "trials", sa.Column("is_resumable", sa.Boolean(), nullable=False, server_default="1")
    )
