"""How an upload's file of texts was read."""

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("uploads", sa.Column("sample_file", sa.JSON))
