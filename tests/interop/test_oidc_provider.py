"""OAuth against npm's oidc-provider, which is certified for OpenID Connect."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from joserfc.jwk import ECKey

import di_mcp
from tests.auth.mocks import token_of
from tests.auth.users import ANN, BOB, CALLBACK, Worker

pytestmark = pytest.mark.interop

KEY = ECKey.generate_key("P-256")
SERVICE = {"client_id": "service", "private_key": KEY.as_pem(private=True).decode()}


class Provider:
    def __init__(self, issuer, http):
        self.issuer, self._http = issuer, http

    def about(self, token):
        login = ("mcp-server", "introspects")
        return self._http.post(f"{self.issuer}/token/introspection", data={"token": token}, auth=login).json()

    def grants(self):
        """Return the grants and the errors since the last call."""
        return [each.rpartition(":")[2] for each in self._http.get(f"{self.issuer}/grants").json()]

    def sign_in(self, url, person):
        """Fill in the login and consent pages, and return the address that the browser is sent back to."""
        self._http.cookies.clear()
        while url.startswith(self.issuer):
            page = self._http.get(url)
            if page.is_success:
                prompt = "login" if 'name="login"' in page.text else "consent"
                page = self._http.post(url, data={"prompt": prompt, "login": person, "password": "any"})
            url = str(page.url.join(page.headers["location"]))
        return url


@pytest.fixture(scope="module")
def provider(npm_bin):
    command = ["node", Path(__file__).with_name("oidc_provider.mjs"), json.dumps(KEY.as_dict(private=False))]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node,
        httpx.Client(trust_env=False) as http,
    ):
        try:
            yield Provider(next(line for line in node.stdout if line.startswith("issuer ")).split()[1], http)
        finally:
            node.kill()


@pytest.fixture
def protected(web, provider):
    """Starts MCP servers that take the provider's tokens for their own URL, but for those in `refused`."""

    def start():
        server = web()
        server.refused = set()
        metadata = {
            "resource": server.url,
            "authorization_servers": [provider.issuer],
            "scopes_supported": ["read"],
        }

        def protect(exchange):
            if "/.well-known/" in exchange.path:
                return exchange.respond(200, metadata)
            token = token_of(exchange)
            if token and token not in server.refused and provider.about(token).get("aud") == server.url:
                return False
            return exchange.respond(401, www_authenticate="Bearer")

        server.intercept = protect
        return server

    provider.grants()
    return start


def web_app(make, server):
    oauth = {"per": "user_id", "redirect_uri": CALLBACK, "token_store_file": "tokens.json"}
    return Worker(make({"wiki": {"url": server.url, "auth": {"oauth": oauth}, "change_stream": False}}))


def log_in(provider, user, begins, finishes):
    callback = provider.sign_in(begins.logins.begin("wiki", context=user), user["user_id"])
    assert finishes.logins.finish(callback, context=user) == "wiki"


def refresh_token():
    entries = json.loads(Path("tokens.json").read_text())["tokens"].values()
    (token,) = (each["refresh_token"] for each in entries if "refresh_token" in each)
    return token


def test_two_workers_share_logins_and_spend_each_refresh_token_once(make, provider, protected):
    server = protected()
    workers = [web_app(make, server) for _ in range(2)]
    log_in(provider, ANN, *workers)
    (token,), spent = {each.token(ANN) for each in workers}, set()
    for _ in range(3):  # The provider ends the whole login if a refresh token comes twice.
        spent.add(refresh_token())
        server.refused.add(token)
        with ThreadPoolExecutor(2) as pool:
            (token,) = set(pool.map(lambda worker: worker.token(ANN), workers))
    assert (len(spent), provider.grants()) == (3, ["authorization_code", *["refresh_token"] * 3])
    log_in(provider, BOB, *reversed(workers))
    assert [provider.about(workers[0].token(user))["sub"] for user in (ANN, BOB)] == ["ann", "bob"]


def test_a_logout_revokes_the_tokens_and_ends_the_login_in_the_other_worker(make, provider, protected):
    server = protected()
    here, there = (web_app(make, server) for _ in range(2))
    log_in(provider, ANN, here, here)
    tokens = there.token(ANN), refresh_token()
    assert [provider.about(each)["active"] for each in tokens] == [True, True]
    assert here.logins.logout("wiki", context=ANN)
    assert [provider.about(each)["active"] for each in tokens] == [False, False]
    with pytest.raises(di_mcp.LoginRequiredError):
        there.token(ANN)


def test_a_service_proves_who_it_is_with_its_private_key(connect, provider, protected):
    url, oauth = protected().url, SERVICE | {"grant": "client_credentials", "issuer": provider.issuer}
    sent = connect({"url": url, "auth": {"oauth": oauth}}).call_tool("headers").data["authorization"]
    assert provider.about(sent.split()[1])["client_id"] == "service"
    oauth["private_key"] = ECKey.generate_key("P-256").as_pem(private=True).decode()
    with pytest.raises(di_mcp.GrantRefusedError, match="invalid_client"):
        connect({"url": url, "auth": {"oauth": oauth}}).ping()


def test_each_users_token_for_our_api_is_exchanged_for_one_for_the_server(make, provider, protected):
    our_api, server = web_app(make, protected()), protected()
    oauth = SERVICE | {"grant": "token_exchange", "assertion": "${context:token}", "per": "user_id"}
    oauth["issuer"] = provider.issuer

    def acting(**keys):
        return Worker(make({"wiki": {"url": server.url, "auth": {"oauth": oauth | keys}}}))

    app = acting()
    for user in (ANN, BOB):
        log_in(provider, user, our_api, our_api)
        context = user | {"token": our_api.token(user)}
        (token,) = {app.token(context) for _ in range(2)}
        assert provider.about(token).items() >= {"sub": user["user_id"], "aud": server.url}.items()
    assert provider.grants() == ["authorization_code", "token-exchange"] * 2
    with pytest.raises(di_mcp.ExchangeError) as unknown_client:
        acting(client_id="stranger").token(context)
    our_api.logins.logout("wiki", context=BOB)
    with pytest.raises(di_mcp.ExchangeError) as signed_out:
        acting().token(context)
    assert (unknown_client.value.fault, signed_out.value.fault) == ("settings", "user_token")
