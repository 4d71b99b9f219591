"""Store weights in fewer bits: find them, round them, and rewrite the nodes that read them."""
