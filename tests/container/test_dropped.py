"""What keeps a container open that nobody has shut down, and what does not."""

import gc
import threading

import pytest
from dependency_injector import containers, providers

import di_mcp
from tests.support.helpers import eventually, held_port


def collect_until(has_ended):
    eventually(lambda: gc.collect() is not None and has_ended())


@pytest.fixture
def redis_url():
    """Nothing answers there, so the container goes on trying."""
    return f"redis://127.0.0.1:{held_port()}"


@pytest.mark.parametrize("service", ["watch", "redis_url", "tenant_clients"])
def test_a_service_does_not_lead_to_the_policies(web, redis_url, service):
    server = web("legacy")
    keys = {
        "watch": {"watch": True},
        "redis_url": {"redis_url": redis_url},
        "tenant_clients": {
            "tenant_clients": lambda tenant: {"own": {"url": server.url}},
            "tenants": {"allow": ["127.0.0.1"]},
        },
    }[service]

    def script():
        container = di_mcp.MCPContainer(
            settings=di_mcp.MCPSettings(clients={"srv": {"url": server.url}}, **keys)
        )
        container.tool_filter.override(lambda *_: container is not None)
        with di_mcp.tool_context(tenant_id="acme"):
            container.sync_tools().get_tool_callbacks()
        assert len(server.sessions) == (2 if service == "tenant_clients" else 1)

    script()
    collect_until(lambda: not server.sessions)


def test_an_override_does_not_lead_to_the_applications_container(web):
    server = web("legacy")

    class App(containers.DeclarativeContainer):
        factory = providers.Dependency(default=providers.Object(di_mcp.default_http_client))
        mcp = di_mcp.MCPContainer.nested(
            settings=di_mcp.MCPSettings(clients={"srv": {"url": server.url}}), http_client_factory=factory
        )

    app = App()
    app.mcp.sync_tools().call("srv_echo")
    assert server.sessions
    del app
    collect_until(lambda: not server.sessions)


def test_a_container_that_only_told_other_workers_lives_as_long_as_its_events(redis_url):
    before = set(threading.enumerate())
    events = di_mcp.MCPContainer(settings=di_mcp.MCPSettings(redis_url=redis_url)).events()
    gc.collect()
    events.tenant_changed.send("acme")
    (thread,) = [each for each in set(threading.enumerate()) - before if each.name == "di-mcp-io"]
    del events
    collect_until(lambda: not thread.is_alive())


def test_a_container_works_on_after_its_singletons_were_reset(make, web):
    container = make({"srv": {"url": web().url}})
    container.sync_tools().call("srv_echo")
    container.reset_singletons()
    gc.collect()
    assert not container.sync_tools().call("srv_echo").is_error
