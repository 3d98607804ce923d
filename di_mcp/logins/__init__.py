"""Users' OAuth logins, as a web application drives them."""

from di_mcp.logins.logins import Logins, SyncLogins

__all__ = ["Logins", "SyncLogins"]
