"""Connections that heal themselves: one for each client, or for each of its callers."""
