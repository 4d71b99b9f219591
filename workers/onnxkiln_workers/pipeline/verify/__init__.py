"""The verify stage: compare a build with its source."""
