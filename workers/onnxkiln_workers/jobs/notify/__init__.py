"""Callbacks and commit statuses."""
