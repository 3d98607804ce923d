"""The decisions that a user can replace with any callable of the same shape."""
