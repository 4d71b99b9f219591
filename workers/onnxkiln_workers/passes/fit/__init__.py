"""Bring a graph within what its target runs: an older opset, and operators written out."""
