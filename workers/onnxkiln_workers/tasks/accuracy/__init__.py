"""What accuracy means for each task: the samples as inputs, the metrics and their bounds."""
