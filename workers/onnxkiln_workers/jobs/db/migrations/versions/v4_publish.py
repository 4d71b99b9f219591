"""Pushes to the Hub."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("publication", sa.JSON))
    op.create_table(
        "pushes",
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("repository", sa.String, nullable=False),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("due_at", sa.DateTime),
        sa.Column("claim", sa.String),
        sa.Column("claimed_until", sa.DateTime),
        sa.Column("commit", sa.String),
    )
    op.create_index("pushes_by_status", "pushes", ["status"])
    op.create_index("pushes_by_repository", "pushes", ["repository", "number"])
