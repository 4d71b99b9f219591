"""The parts of the resolve stage: find, fetch, translate and load a model."""
