"""What messages mean: one module for each era of the protocol, and what the eras share."""
