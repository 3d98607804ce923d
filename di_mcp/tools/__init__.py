"""Servers' tools as a service sees them: named, filtered, cached and intercepted."""
