"""Changing a graph: new nodes, replaced values, a higher opset."""
