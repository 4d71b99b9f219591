"""The pages that people use in a browser, rendered on the server."""
