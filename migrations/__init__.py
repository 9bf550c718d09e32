"""Alembic migrations. They ship in the wheel, and are applied when the service starts."""
