"""JSON-RPC over stdio, Streamable HTTP and HTTP+SSE. Nothing here knows what a method means."""
