"""Which model types of transformers 5 become an artifact. `make coverage` runs it."""
