"""Find, fetch, translate and load a model's files."""
