"""The types that the service, the queue and the pipeline share."""
