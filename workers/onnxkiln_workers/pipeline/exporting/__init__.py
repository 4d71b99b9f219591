"""The parts of the export stage: what happens before and after Optimum's trace."""
