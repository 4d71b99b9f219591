"""The producer that exports a checkpoint with Optimum, under transformers 4."""
