"""OAuth 2.1. `signer` signs requests with what `keeper` holds, and `grants` obtains."""
