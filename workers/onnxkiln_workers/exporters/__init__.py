"""The producers, which turn a source model into a bundle."""
