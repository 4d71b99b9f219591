"""Which job runs next, on which worker, and what became of each attempt."""
