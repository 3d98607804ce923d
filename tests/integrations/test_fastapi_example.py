import asyncio
import importlib.util
import sys

import httpx
import pytest

from di_mcp.testing import FakeServer
from tests.support.helpers import ROOT, eventually

pytestmark = pytest.mark.anyio
EXAMPLE = ROOT / "docs/examples/fastapi_service"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.chdir(EXAMPLE)
    spec = importlib.util.spec_from_file_location("fastapi_example", EXAMPLE / "app.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    yield module
    module.container.unwire()


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://service")


async def test_concurrent_requests_each_carry_their_own_tenant(example):
    app, tenants = example.app, ["acme", "globex"] * 10
    async with app.router.lifespan_context(app), client_of(app) as http:
        responses = await asyncio.gather(
            *(http.get("/greetings/world", headers={"X-API-Key": f"{tenant}-key"}) for tenant in tenants)
        )
        assert (await http.get("/greetings/world", headers={"X-API-Key": "guess"})).status_code == 401
    for tenant, response in zip(tenants, responses, strict=True):
        assert "world" in response.json()
        assert tenant in response.json()


async def test_readiness_follows_the_server(example):
    app, fake = example.app, FakeServer().install(example.container, "demo")
    async with app.router.lifespan_context(app), client_of(app) as http:
        assert (await http.get("/ready")).json() == {"demo": True}
        fake.go_down()
        assert (await http.get("/ready")).status_code == 503
        fake.recover()
        await http.get("/ready")  # The probe itself reconnects.
        await asyncio.to_thread(eventually, lambda: example.container.mcp.clients()["demo"].is_alive)
        assert (await http.get("/ready")).status_code == 200
