"""The tables as they are today. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime

import sqlalchemy as sa


class UtcTime(sa.TypeDecorator[datetime]):
    """SQLite forgets the zone, so every database stores UTC without one."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def now() -> datetime:
    return datetime.now(UTC)


metadata = sa.MetaData()

jobs = sa.Table(
    "jobs",
    metadata,
    # The order of arrival: the place in the queue, and the cursor of a page.
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("request", sa.JSON, nullable=False),
    sa.Column("status", sa.String, nullable=False),
    sa.Column("stage", sa.String),
    sa.Column("verdict", sa.String),
    sa.Column("error", sa.JSON(none_as_null=True)),
    sa.Column("attempts", sa.Integer, nullable=False),
    # Set while it runs. Only the attempt named here may write to the job.
    sa.Column("attempt_id", sa.String),
    sa.Column("worker_id", sa.String),
    sa.Column("has_report", sa.Boolean, nullable=False),
    sa.Column("artifact_key", sa.String),
    sa.Column("created_at", UtcTime, nullable=False),
    sa.Column("started_at", UtcTime),
    sa.Column("finished_at", UtcTime),
    sa.Column("summary", sa.JSON(none_as_null=True)),
    sa.Column("gates", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("trigger", sa.JSON(none_as_null=True)),
    sa.Column("deliveries", sa.JSON, nullable=False, server_default="[]"),
    # Set if the job reports to a commit on GitHub.
    sa.Column("commit_status", sa.JSON(none_as_null=True)),
    # What the queue delivers. Unfinished jobs with one `run_id` share every attempt.
    sa.Column("run_id", sa.String),
    sa.Column("reused_from", sa.String),
    # The three parts of the key under which a result is reused; see `reuse`.
    sa.Column("recipe", sa.String),
    sa.Column("source", sa.String),
    sa.Column("builder", sa.String),
    # Copied from the request, to be indexed.
    sa.Column("model_id", sa.String),
    sa.Column("upload_id", sa.String),
    sa.Column("artifact_bytes", sa.BigInteger),
    sa.Column("artifact_expired_at", UtcTime),
    sa.Column("publication", sa.JSON(none_as_null=True)),
    sa.Index("jobs_by_status", "status", "number"),
    sa.Index("jobs_by_verdict", "verdict", "number"),
    sa.Index("jobs_by_model", "model_id", "number"),
    sa.Index("jobs_by_run", "run_id"),
    sa.Index("jobs_by_recipe", "recipe", "source"),
    sa.Index("jobs_by_artifact", "artifact_key"),
    sa.Index("jobs_by_upload", "upload_id"),
    sqlite_autoincrement=True,
)

events = sa.Table(
    "job_events",
    metadata,
    sa.Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("type", sa.String, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
)

# The events that only tell of progress. In a message's text, the quotes would be escaped.
IS_DOWNLOAD, IS_STEP = events.c.type == "download", events.c.body.contains('"step": {')

reports = sa.Table(
    "job_reports",
    metadata,
    sa.Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("heartbeat_at", UtcTime, nullable=False),
    # Its host, providers, machine and library versions.
    sa.Column("profile", sa.JSON(none_as_null=True)),
)

# The storage that belongs to this database, so that a process set to another is refused.
storage_marks = sa.Table(
    "storage_marks",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("name", sa.String, nullable=False),
    sa.Column("place", sa.String, nullable=False),
)

# Users' samples and models. The id holds the hash of the content; the key names it in storage.
uploads = sa.Table(
    "uploads",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("key", sa.String, nullable=False),
    sa.Column("kind", sa.String, nullable=False),
    sa.Column("count", sa.Integer, nullable=False),
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    sa.Column("used_at", UtcTime, nullable=False),
    sa.Column("sample_file", sa.JSON),
)

# Messages still to be sent. No foreign key: deleting a job does not take back its last word.
outbox = sa.Table(
    "outbox",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.String, nullable=False, unique=True),
    sa.Column("job_id", sa.String, nullable=False),
    sa.Column("kind", sa.String, nullable=False),
    sa.Column("target", sa.String, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("due_at", UtcTime, nullable=False),
    sa.Column("claimed_until", UtcTime),
    sa.Index("outbox_by_job", "job_id"),
    sqlite_autoincrement=True,
)

# Pushes to the Hub. They outlive their jobs, to keep an older artifact from following a newer.
pushes = sa.Table(
    "pushes",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),  # The job's.
    sa.Column("repository", sa.String, nullable=False),  # In lower case.
    sa.Column("status", sa.String, nullable=False),
    sa.Column("due_at", UtcTime),
    # The latest attempt's id; null until there has been one.
    sa.Column("claim", sa.String),
    sa.Column("claimed_until", UtcTime),
    # Set if the push is known to have made it.
    sa.Column("commit", sa.String),
    sa.Index("pushes_by_status", "status"),
    sa.Index("pushes_by_repository", "repository", "number"),
)

# The submissions that must not be carried out twice. They too outlive their jobs.
receipts = sa.Table(
    "receipts",
    metadata,
    sa.Column("key", sa.String, primary_key=True),
    sa.Column("job_ids", sa.JSON, nullable=False),
    sa.Column("created_at", UtcTime, nullable=False),
)

# Backend and database share no transaction, so an artifact that must go is noted here first.
discarded_artifacts = sa.Table(
    "discarded_artifacts", metadata, sa.Column("key", sa.String, primary_key=True)
)

# What `/metrics` adds up. Deleting a job takes nothing from it.
metric_rows = sa.Table(
    "tallies",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("series", sa.String, nullable=False),
    sa.Column("amount", sa.BigInteger, nullable=False),
    sa.Column("seconds", sa.Float, nullable=False),
)
