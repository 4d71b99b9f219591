"""Artifacts and uploads, in a folder or a bucket."""
