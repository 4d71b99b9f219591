"""The work of `optimize` and `submit`, for Python programs and for the command line alike."""
