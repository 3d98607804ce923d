"""A protected MCP server with its authorization server, and a proxy. All on loopback."""

import base64
import hashlib
import secrets
import select
import socket
import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit


def sha256(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def approve(url):
    """Stand in for a person who agrees."""
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=30)) as browser:  # httpx would log the code.
        browser.request("GET", f"{parts.path}?{parts.query}")
        return browser.getresponse().headers["location"]


def token_of(exchange):
    return exchange.fields.get("authorization", "").partition(" ")[2]


def basic_login(exchange):
    return tuple(map(unquote, base64.b64decode(token_of(exchange)).decode().split(":")))


class Site:
    """Refresh tokens rotate, and each works once.

    Attributes:
        mcp, auth: The two `WebServer`s.
        resource, metadata: The two metadata documents.
        valid: Access tokens that work, and their scopes.
        grants: The exchanges at the token endpoint, each with its `form`.
        before_token: Like `WebServer.intercept`, for those. `after_token` runs once tokens are issued.
        login_error: Takes a login's query, and returns the `error` to answer it with, if any.
    """

    def __init__(self, web, era="modern"):
        self.mcp, self.auth = web(era), web()
        self.mcp.intercept, self.auth.intercept = self.protect, self.serve
        self.issuer = self.auth.origin
        self.resource = {"resource": self.mcp.url, "authorization_servers": [self.issuer]}
        self.metadata = {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.issuer}/authorize",
            "token_endpoint": f"{self.issuer}/token",
            "registration_endpoint": f"{self.issuer}/register",
            "code_challenge_methods_supported": ["S256"],
        }
        self.lifetime, self.token_type, self.tool_scope, self.added_to_answer = 3600, "Bearer", None, {}
        self.valid, self.refreshable, self.codes = {}, {}, {}
        self.grants, self.logins, self.registrations, self.refused = [], [], [], []
        self.revocations = []
        self.before_token = self.after_token = lambda exchange: False
        self.login_error = lambda query: None

    def client(self, **oauth):
        return {"url": self.mcp.url, "auth": {"oauth": oauth}}

    def person(self, **oauth):
        return self.client(authorize=approve, **oauth)

    def service(self, **oauth):
        credentials = {"client_id": "service", "client_secret": "the secret: 100%", "issuer": self.issuer}
        return self.client(**{"grant": "client_credentials", **credentials, **oauth})

    def grant_types(self):
        return [grant.form["grant_type"].rpartition(":")[2] for grant in self.grants]

    def protect(self, exchange):
        if "/.well-known/" in exchange.path:
            return exchange.respond(200, self.resource)
        scopes = self.valid.get(token_of(exchange))
        if scopes is None:
            self.refused.append(exchange)
            return exchange.respond(401, www_authenticate='Basic realm="a, scope=no", Bearer scope="read"')
        if exchange.method == "tools/call" and self.tool_scope and self.tool_scope not in scopes:
            challenge = f'Bearer error="insufficient_scope", scope="{self.tool_scope}"'
            return exchange.respond(403, www_authenticate=challenge)
        return False

    def serve(self, exchange):
        url = urlsplit(exchange.path)
        if url.path == "/.well-known/oauth-authorization-server":
            return exchange.respond(200, self.metadata)
        if url.path == "/register":
            self.registrations.append(exchange.message)
            return exchange.respond(201, {"client_id": f"registered-{len(self.registrations)}"})
        if url.path == "/authorize":
            query, code = dict(parse_qsl(url.query)), secrets.token_hex(8)
            self.logins.append(query)
            self.codes[code] = query
            answer = {"code": code, "state": query["state"], **self.added_to_answer}
            if error := self.login_error(query):
                answer = {"error": error, "state": query["state"]}
            return exchange.respond(302, location=f"{query['redirect_uri']}?{urlencode(answer)}")
        if url.path == "/revoke":
            self.revocations.append(form := dict(parse_qsl(exchange.body.decode())))
            self.valid.pop(form["token"], None)
            self.refreshable.pop(form["token"], None)
            return exchange.respond(200)
        if url.path == "/token":
            exchange.form = dict(parse_qsl(exchange.body.decode()))
            self.grants.append(exchange)
            return self.before_token(exchange) or self._issue(exchange, exchange.form)
        return False

    def _issue(self, exchange, form):
        scope = form.get("scope", "")
        if form["grant_type"] == "refresh_token":
            scope = self.refreshable.pop(form["refresh_token"], None)
        elif form["grant_type"] == "authorization_code":
            login = self.codes.pop(form["code"], {"code_challenge": None})
            scope = (
                login.get("scope", "") if login["code_challenge"] == sha256(form["code_verifier"]) else None
            )
        if scope is None:
            return exchange.respond(400, {"error": "invalid_grant"})
        tokens = {"access_token": f"access-{secrets.token_hex(8)}", "token_type": self.token_type}
        self.valid[tokens["access_token"]] = scope.split()
        if form["grant_type"] in ("authorization_code", "refresh_token"):
            tokens["refresh_token"] = f"refresh-{secrets.token_hex(8)}"
            self.refreshable[tokens["refresh_token"]] = scope
        self.after_token(exchange)
        return exchange.respond(200, tokens | {"expires_in": self.lifetime})

    def publish(self, answers):
        """Give only these answers at well-known paths: each a document, or a function of the exchange."""

        def serve(exchange):
            if "/.well-known/" not in exchange.path:
                return self.serve(exchange)
            answer = answers.get(exchange.path, lambda exchange: exchange.respond(404))
            return answer(exchange) if callable(answer) else exchange.respond(200, answer)

        self.auth.intercept = serve

    def answer_registrations(self, answer):
        """`answer` takes what is wanted, and returns a status and fields."""

        def serve(exchange):
            if exchange.path != "/register":
                return self.serve(exchange)
            self.registrations.append(exchange.message)
            status, fields = answer(exchange.message)
            return exchange.respond(status, {"client_id": f"registered-{len(self.registrations)}", **fields})

        self.auth.intercept = serve

    def offer_revocation(self):
        self.metadata["revocation_endpoint"] = f"{self.issuer}/revoke"

    def hold_token_replies(self):
        """Return two events: one set when tokens have been issued, and one that lets the reply go."""
        issued, release = threading.Event(), threading.Event()
        self.after_token = lambda exchange: (issued.set(), release.wait(30))
        return issued, release


class Proxy:
    """Answers plain requests itself, as an MCP server, and joins every CONNECT to the server `behind`."""

    def __init__(self, web):
        self.server, self.behind = web(), None
        self.server.intercept = self._serve
        self.answer = lambda exchange: False
        self.url, self.exchanges = self.server.origin, self.server.exchanges

    def _serve(self, exchange):
        exchange.target = exchange.path
        if exchange.command != "CONNECT":
            exchange.path = urlsplit(exchange.path).path
            return self.answer(exchange)
        if self.behind is None:
            return exchange.respond(407)
        with (
            socket.create_connection(("127.0.0.1", self.behind.port)) as upstream,
            suppress(OSError, ValueError),
        ):
            exchange.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {upstream: exchange.connection, exchange.connection: upstream}
            while (ready := select.select(other, [], [], 30)[0]) and (chunk := ready[0].recv(65536)):
                other[ready[0]].sendall(chunk)
        return exchange.drop()
