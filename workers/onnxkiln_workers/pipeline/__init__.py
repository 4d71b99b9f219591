"""The stages that turn a request into an artifact and its report."""
