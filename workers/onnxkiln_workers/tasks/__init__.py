"""Per task: sample inputs, workloads, and what it means to agree with PyTorch."""
