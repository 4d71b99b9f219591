"""Alembic's scripts. `workers.jobs.database` runs them at start-up."""
