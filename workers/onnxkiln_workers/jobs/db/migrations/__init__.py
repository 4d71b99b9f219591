"""Alembic's scripts. `onnxkiln_workers.jobs.db.database` runs them at start-up."""
