"""The producer that traces a model under transformers 5, with no table of architectures."""
