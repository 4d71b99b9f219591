"""The process that takes jobs, and the child in which it runs each."""
