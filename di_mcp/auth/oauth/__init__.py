"""OAuth 2.1. `signer` signs requests with what `refresher` holds, and `login` logs a person in and out.

`refresher` and `login` get tokens from `grants`, and keep them in the store that `entries` chooses.
"""
