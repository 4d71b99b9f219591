"""The package stage: write a build's report and card, and deliver its folder."""
