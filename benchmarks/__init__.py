"""Speed, size and memory against their targets, beside the peers. See docs/speed.md."""
