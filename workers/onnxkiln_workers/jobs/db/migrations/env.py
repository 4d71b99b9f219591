"""Run the migrations inside the transaction that `onnxkiln_workers.jobs.db.database` has opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
