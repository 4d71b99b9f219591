"""Shared and reused runs, uploads, retention, metrics, and what each worker runs on."""

import json

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"

_INDEXES = {
    "jobs_by_verdict": ["verdict", "number"],
    "jobs_by_model": ["model_id", "number"],
    "jobs_by_run": ["run_id"],
    "jobs_by_recipe": ["recipe", "source"],
    "jobs_by_artifact": ["artifact_key"],
    "jobs_by_upload": ["upload_id"],
}


def upgrade() -> None:
    # All nullable: SQLite would otherwise rebuild the table, and cascade into events and reports.
    for name in ("run_id", "reused_from", "recipe", "source", "builder", "model_id", "upload_id"):
        op.add_column("jobs", sa.Column(name, sa.String))
    op.add_column("jobs", sa.Column("artifact_bytes", sa.BigInteger))
    op.add_column("jobs", sa.Column("artifact_expired_at", sa.DateTime))
    op.add_column("workers", sa.Column("profile", sa.JSON))
    op.create_table(
        "storage_marks",
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("place", sa.String, nullable=False),
    )
    op.create_table(
        "uploads",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("count", sa.Integer, nullable=False),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("used_at", sa.DateTime, nullable=False),
    )
    op.create_table(
        "tallies",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("series", sa.String, nullable=False),
        sa.Column("amount", sa.BigInteger, nullable=False),
        sa.Column("seconds", sa.Float, nullable=False),
    )
    _describe_earlier_jobs(op.get_bind())
    for name, columns in _INDEXES.items():
        op.create_index(name, "jobs", columns)


def _describe_earlier_jobs(connection: sa.Connection) -> None:
    """They get no key for reuse: another version built them."""
    jobs = sa.table(
        "jobs",
        *map(sa.column, ("id", "status", "run_id", "model_id", "artifact_bytes")),
        sa.column("request", sa.JSON),
        sa.column("summary", sa.JSON),
    )
    reports = sa.table("job_reports", sa.column("job_id"), sa.column("body"))
    model_id = jobs.c.request["model_id"].as_string()
    connection.execute(sa.update(jobs).values(run_id=jobs.c.id, model_id=model_id))
    succeeded = sa.select(jobs.c.id, jobs.c.summary).join(reports, reports.c.job_id == jobs.c.id)
    for job_id, summary in connection.execute(succeeded.where(jobs.c.status == "succeeded")).all():
        body = connection.execute(sa.select(reports.c.body).where(reports.c.job_id == job_id))
        report = json.loads(body.scalar_one())
        connection.execute(
            sa.update(jobs)
            .where(jobs.c.id == job_id)
            .values(
                artifact_bytes=sum(file["size_bytes"] for file in report["files"]),
                summary=summary | {"precision": report["precision"]},
            )
        )
