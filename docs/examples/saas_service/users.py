"""Stands for your own authentication. Who is calling must come from there, and never from their word."""

from typing import Annotated, NamedTuple

from fastapi import Cookie, Depends, HTTPException, Request
from fastapi.responses import RedirectResponse


class User(NamedTuple):
    tenant_id: str
    user_id: str
    role: str


USERS_BY_SESSION = {
    "ann-session": User("acme", "ann", "admin"),
    "bob-session": User("acme", "bob", "viewer"),
    "eve-session": User("globex", "eve", "admin"),
}


def sign_in(request: Request) -> RedirectResponse:
    """With SameSite=Lax, another site's form cannot post as this user."""
    response = RedirectResponse("/", 303)
    response.set_cookie("session", request.path_params["session"], httponly=True, samesite="lax")
    return response


def signed_in(session: Annotated[str, Cookie()] = "") -> User:
    """It is a cookie, since the browser has to bring it along to a login's callback."""
    if session not in USERS_BY_SESSION:
        raise HTTPException(401, "Sign in first")
    return USERS_BY_SESSION[session]


SignedIn = Annotated[User, Depends(signed_in)]


def tenant_of_admin(user: SignedIn) -> str:
    if user.role != "admin":
        raise HTTPException(403, "Only an admin may change servers")
    return user.tenant_id


AdminsTenant = Annotated[str, Depends(tenant_of_admin)]
