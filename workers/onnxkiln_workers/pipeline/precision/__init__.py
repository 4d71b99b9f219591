"""Lower the precision of a checked fp32 artifact, as far as the accuracy check allows."""
