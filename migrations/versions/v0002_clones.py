"""Clones: the step at which a trial began, and the checkpoints that are kept for cloning."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column(
        "trials", sa.Column("start_step", sa.Integer(), nullable=False, server_default="0")
    )
    op.drop_index("trials_by_state", "trials")
    op.create_index("trials_by_state", "trials", ["experiment", "state", "step", "start_step"])
    op.create_table(
        "donors",
        sa.Column("experiment", sa.Text(), nullable=False),
        sa.Column("trial", sa.Integer(), nullable=False),
        sa.Column("step", sa.Integer(), nullable=False),
        sa.Column("checkpoint", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["experiment", "trial"], ["trials.experiment", "trials.number"], ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("experiment", "trial", "step"),
    )
