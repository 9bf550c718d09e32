"""What a search has measured about its early rungs."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("early_rungs", sa.JSON()))
