"""OAuth 2.1.

`signer` adds a token to each request. `refresher` gives it a login's, from the store that `stored_login`
chooses. Where the client acts for its users, `exchange` does, and nothing is stored. All tokens come from
`grants`, and a person's through `consent`.
"""
