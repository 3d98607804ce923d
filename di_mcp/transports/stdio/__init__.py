"""A server that runs as a child process and speaks on its standard streams."""
