"""Pins servers' tools, as a lock file pins packages."""
