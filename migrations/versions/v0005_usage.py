"""What attempts use and cost, and workers that are made for one setting."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for table, column in (
        ("experiments", sa.Column("usage", sa.JSON())),
        ("trials", sa.Column("usage", sa.JSON())),
        ("attempts", sa.Column("usage", sa.JSON())),
        ("workers", sa.Column("setting", sa.JSON())),
        ("workers", sa.Column("gpus", sa.Double(), nullable=False, server_default="0")),
        ("workers", sa.Column("price", sa.Double(), nullable=False, server_default="0")),
    ):
        op.add_column(table, column)
