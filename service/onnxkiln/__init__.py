"""What people and programs talk to: the REST API and the command line."""
