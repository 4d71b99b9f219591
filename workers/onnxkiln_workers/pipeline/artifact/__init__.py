"""The files around the graphs: configs and the model card."""
