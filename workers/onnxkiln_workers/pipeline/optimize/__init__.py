"""The optimize stage: run the passes over a bundle's graphs."""
