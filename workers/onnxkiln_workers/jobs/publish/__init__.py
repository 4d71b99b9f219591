"""Push artifacts to the Hub: from the command line, and for a service with retries."""
