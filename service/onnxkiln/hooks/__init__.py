"""Incoming webhooks: one small parser per sender, and one shared way to a job."""
