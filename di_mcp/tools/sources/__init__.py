"""Where tools come from: a client, through its cache, or plain functions."""
