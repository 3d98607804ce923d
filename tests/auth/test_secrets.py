"""A secret in every credential field, and servers that quote all they get."""

import logging
import traceback
from pathlib import Path

import pytest
from joserfc.jwk import ECKey

import di_mcp
from tests.auth.mocks import Site, approve, token_of
from tests.support.helpers import cli, held_port, write_config

KEY = ECKey.generate_key("P-256").as_pem(private=True).decode()


def clients_with_secrets(site, url):
    Path("token").write_text("PLANTED-file")
    Path("jwt").write_text("PLANTED-assertion-file")
    Path("key.pem").write_text(KEY)
    service = {"grant": "client_credentials", "client_id": "app", "issuer": site.issuer}
    workload = {"grant": "jwt_bearer", "issuer": site.issuer}
    exchange = {"token_endpoint": f"{site.issuer}/token", "client_id": "app", "client_secret": "PLANTED-idp"}
    auths = {
        "bearer": {"bearer": "PLANTED-bearer"},
        "basic": {"basic": {"username": "app", "password": "PLANTED-password"}},
        "file": {"token_file": "token"},
        "secret": {"oauth": service | {"client_secret": "PLANTED secret/+"}},
        "key": {"oauth": service | {"private_key": KEY}},
        "key_file": {"oauth": service | {"private_key_file": "key.pem"}},
        "bad_key": {"oauth": service | {"private_key": "PLANTED-key"}},
        "assertion": {"oauth": workload | {"assertion": "PLANTED-assertion"}},
        "assertion_file": {"oauth": workload | {"assertion_file": "jwt"}},
        "exchange": {
            "oauth": service
            | {"grant": "token_exchange", "assertion": "PLANTED-id", "identity_provider": exchange}
        },
    }
    return {name: {"url": url, "auth": auth} for name, auth in auths.items()} | {
        "header": {"url": url, "headers": {"X-Api-Key": "PLANTED-header"}},
        "caller": {"url": url, "headers": {"Authorization": "Bearer ${context:token}"}},
        "login": {"url": url.replace("//", "//app:PLANTED-login@") + "?key=PLANTED-query"},
        "proxy": {"url": url, "proxy": url.removesuffix("/mcp").replace("//", "//app:PLANTED-proxy@")},
        "tls": {
            "url": url.replace("http", "https"),
            "tls": {"cert": "key.pem", "key": "key.pem", "key_password": "PLANTED-tls"},
        },
    }


def quoted(exchange):
    fields = [value for name, value in exchange.fields.items() if "authorization" in name or "key" in name]
    return " ".join([*fields, exchange.path, *getattr(exchange, "form", {}).values()])


def refuse_at_the_server(site, status):
    def refuse(exchange):
        if "/.well-known/" in exchange.path:
            return site.protect(exchange)
        error = {"code": -32603, "message": quoted(exchange)}
        return exchange.respond(
            status, {"jsonrpc": "2.0", "id": 1, "error": error} if status == 400 else error
        )

    site.mcp.intercept = refuse


def refuse_at_the_token_endpoint(site):
    def refuse(exchange):
        words = " ".join([token_of(exchange), *reversed(exchange.form.values())])
        return exchange.respond(400, {"error": "invalid_request", "error_description": words})

    site.before_token = refuse


FAULTS = {
    "401": lambda site: refuse_at_the_server(site, 401),
    "500": lambda site: refuse_at_the_server(site, 500),
    "json-rpc": lambda site: refuse_at_the_server(site, 400),
    "token endpoint": refuse_at_the_token_endpoint,
    "dropped": lambda site: setattr(site.mcp, "intercept", lambda exchange: exchange.drop()),
    "down": lambda site: site.mcp.stop(),
}


def leaked(site, text):
    """Return the planted secrets in `text`, and those that were made from them or issued."""
    known = {"PLANTED", *KEY.splitlines()[1:-1], *site.valid, *site.refreshable}
    for exchange in site.mcp.exchanges + site.auth.exchanges:
        known |= {value.split()[-1] for name, value in exchange.fields.items() if "authorization" in name}
        form = getattr(exchange, "form", {})
        known |= {form[name] for name in ("code", "code_verifier", "client_assertion") if name in form}
    return [secret for secret in known if secret[:24] in text]


@pytest.mark.parametrize("fault", FAULTS)
def test_no_error_log_or_repr_holds_a_secret(make, site, caplog, capfd, fault):
    caplog.set_level(logging.DEBUG)
    clients = clients_with_secrets(site, site.mcp.url) | {
        "provider": {"url": site.mcp.url, "auth": {"provider": lambda: "PLANTED-provider"}},
        "person": site.client(authorize=approve, dpop=True),
    }
    FAULTS[fault](site)
    container, context = make(clients), {"token": "PLANTED-context"}
    shown = [repr(container.settings()), container.settings().model_dump_json()]
    for client in container.sync_clients().values():
        with pytest.raises(di_mcp.MCPError) as caught:
            client.call_tool("count", context=context)
        shown += [repr(client), repr(vars(caught.value)), *traceback.format_exception(caught.value)]
    shown += [repr(di_mcp.health(container)), caplog.text, *capfd.readouterr()]
    assert leaked(site, "\n".join(shown)) == []
    assert fault in ("dropped", "down") or "***" in "".join(shown[2:])


def test_no_command_prints_a_secret(web):
    site = Site(web)
    refuse_at_the_server(site, 401)
    redis_url = f"redis://:PLANTED-redis@127.0.0.1:{held_port()}/0"
    write_config(clients=clients_with_secrets(site, site.mcp.url), redis_url=redis_url)
    check = cli("check", "--verbose", "--context", "token=PLANTED-context")
    config = cli("config", "--explain")
    assert (check.returncode, config.returncode) == (1, 0), check.stderr + config.stderr
    assert site.valid
    assert leaked(site, check.stdout + check.stderr + config.stdout + config.stderr) == []
