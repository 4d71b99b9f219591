"""What a producer leaves for the pipeline."""
