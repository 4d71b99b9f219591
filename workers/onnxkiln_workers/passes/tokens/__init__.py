"""Passes that compute fewer tokens: none that is padding, and none that nobody reads."""
