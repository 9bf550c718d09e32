"""Teams: named tokens, owners, the active service, and workers that outlive it."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for table, column in (
        ("experiments", sa.Column("owner", sa.Text(), nullable=False, server_default="admin")),
        ("trials", sa.Column("is_stripped", sa.Boolean(), nullable=False, server_default="0")),
        ("workers", sa.Column("ranks", sa.Integer(), nullable=False, server_default="1")),
        ("workers", sa.Column("is_detached", sa.Boolean(), nullable=False, server_default="0")),
    ):
        op.add_column(table, column)
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("token_hash", sa.Text(), nullable=False),
        sa.Column("read_only", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
    )
    op.create_table("deleted", sa.Column("id", sa.Text(), primary_key=True))
    deployment = op.create_table(
        "deployment",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("probes", sa.BigInteger(), nullable=False),
    )
    op.bulk_insert(deployment, [{"id": secrets.token_hex(6), "holder": "", "probes": 0}])
