"""The parts of verifying and timing a graph: generated inputs, calls and statistics."""
