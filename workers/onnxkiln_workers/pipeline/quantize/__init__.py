"""Lower the precision of a verified build, as far as the accuracy check allows."""
