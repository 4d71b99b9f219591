"""Inputs for a model: parity cases, workloads and prepared samples."""
