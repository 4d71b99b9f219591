"""What a target adds to the chosen build: a layout, a snippet and a check in its runtime."""
