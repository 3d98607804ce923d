"""OAuth 2.1.

`signer` adds to each request the token that `refresher` holds, and `login` logs a person in. Both get tokens
from `grants`, and keep them in the store that `login_entries` chooses. Where the client acts for
its users, `exchange` takes the place of `refresher`, and nothing is stored.
"""
