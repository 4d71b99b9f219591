"""A job's summary, gates, trigger and deliveries; the outbox; receipts."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("summary", sa.JSON))
    op.add_column("jobs", sa.Column("gates", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("trigger", sa.JSON))
    op.add_column("jobs", sa.Column("deliveries", sa.JSON, nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("commit_status", sa.JSON))
    op.create_table(
        "outbox",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("job_id", sa.String, nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("target", sa.String, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("due_at", sa.DateTime, nullable=False),
        sa.Column("claimed_until", sa.DateTime),
        sqlite_autoincrement=True,
    )
    op.create_index("outbox_by_job", "outbox", ["job_id"])
    op.create_table(
        "receipts",
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("job_ids", sa.JSON, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
    )
    _summarize_earlier_jobs(op.get_bind())


def _summarize_earlier_jobs(connection: sa.Connection) -> None:
    jobs = sa.table("jobs", sa.column("id"), sa.column("status"), sa.column("summary", sa.JSON))
    reports = sa.table("job_reports", sa.column("job_id"), sa.column("body"))
    succeeded = sa.select(jobs.c.id).join(reports, reports.c.job_id == jobs.c.id)
    for job_id in connection.scalars(succeeded.where(jobs.c.status == "succeeded")).all():
        body = connection.execute(sa.select(reports.c.body).where(reports.c.job_id == job_id))
        summary = _summary(json.loads(body.scalar_one()))
        connection.execute(sa.update(jobs).where(jobs.c.id == job_id).values(summary=summary))


def _summary(report: dict[str, Any]) -> dict[str, Any]:
    """On plain JSON: a migration must not change when the types do."""
    blocks = [block for graph in report["graphs"] for block in graph["attention"]]
    benchmark = report["benchmark"]
    return {
        "commit": report["source"]["commit"],
        "task": report["source"]["task"],
        "speedup": benchmark and benchmark["speedup"],
        "size_bytes": benchmark and benchmark["optimized"]["size_bytes"],
        "baseline_size_bytes": benchmark and benchmark["baseline"]["size_bytes"],
        "blocks_fused": sum(block["fused"] for block in blocks),
        "blocks_total": len(blocks),
    }
