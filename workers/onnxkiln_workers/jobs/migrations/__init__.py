"""Alembic's scripts. `onnxkiln_workers.jobs.database` runs them at start-up."""
