"""Remote servers. Imported on use, so that a service with only stdio servers never loads httpx."""
