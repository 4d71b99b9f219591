"""The benchmark stage: time a build beside the plain graphs."""
