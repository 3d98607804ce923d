"""What a client does that takes more than one request. All of it runs on the I/O loop, under a deadline."""
