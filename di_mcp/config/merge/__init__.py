"""Merges the sources' layers, and turns the result into the input of the models."""
