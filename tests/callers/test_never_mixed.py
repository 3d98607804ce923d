"""Random sequences of what callers do. Two tenants have the same user ids, under default settings."""

import asyncio
import json
import random
import sys
import time
from contextlib import suppress

import pytest

import di_mcp
from di_mcp import Handlers, LoginRequiredError, MCPSettings, MemoryTokenStore
from tests.auth.mocks import Site, approve
from tests.conftest import WAYS
from tests.support.careless import Careless
from tests.support.helpers import ROOT
from tests.support.web import WebServer

CALLERS = {
    f"{tenant}-{user}": {"tenant_id": tenant, "user_id": user}
    for tenant in ("acme", "globex")
    for user in (1, 2)
}
FORM = {"type": "object", "properties": {}}


class CarelessWebServer(Careless, WebServer):
    pass


def name_of(context):
    return f"{context['tenant_id']}-{context['user_id']}" if "user_id" in context else None


class Service:
    """It has a client `own` for each user, with a login over HTTP, and a client `shared` for all."""

    def __init__(self, make, start_server, way):
        transport, era = way.split("-")
        self.has_logins, self.tokens, self.questions, self.reloads = transport != "stdio", {}, [], 0
        if self.has_logins:
            self.site, path = Site(start_server, era), "/sse" if transport == "sse" else "/mcp"
            self.site.resource["resource"] = self.site.mcp.origin
            oauth = {
                "per": "user_id",
                "redirect_uri": "https://app.invalid/",
                "token_store": MemoryTokenStore(),
            }
            own = {"url": self.site.mcp.origin + path, "auth": {"oauth": oauth}}
            shared = {"url": start_server(era).origin + path}
        else:
            arguments = ["-S", "-m", "tests.support.careless", json.dumps({"era": era})]
            shared = {"command": sys.executable, "args": arguments, "cwd": ROOT}
            own = shared | {"per": "user_id"}
        self.clients = {"own": own | {"tools": {"cache_ttl": 0}}, "shared": shared}
        self.container = make(settings=self.settings())
        self.tools, self.logins = self.container.tools(), self.container.logins()

    def settings(self):
        clients = {name: keys | {"max_callers": 100 + self.reloads} for name, keys in self.clients.items()}
        return MCPSettings(clients=clients, handlers=Handlers(elicitation=self.answer))

    def answer(self, info, params):
        self.questions.append((params.message, name_of(di_mcp.current_context())))
        return {"action": "accept", "content": {"answered_for": str(name_of(di_mcp.current_context()))}}

    def may_use_own(self, caller):
        return caller in self.tokens or not self.has_logins

    async def call(self, caller):
        context = CALLERS[caller]
        assert (await self.tools.call("shared_who", {"caller": caller}, context=context)).data[
            "caller"
        ] == caller
        if not self.may_use_own(caller):
            with pytest.raises(LoginRequiredError):
                await self.tools.call("own_who", {"caller": caller}, context=context)
            return
        seen = (await self.tools.call("own_who", {"caller": caller}, context=context)).data
        assert seen == {"caller": caller, "served": [caller], "token": self.tokens.get(caller)}

    async def call_together(self, _):
        await asyncio.gather(*map(self.call, CALLERS))

    async def look_up(self, caller):
        listed = await self.tools.get_tool_callbacks(context=CALLERS[caller])
        own = {each.original_name for each in listed if each.client_name == "own"}
        assert bool(own) == self.may_use_own(caller)
        assert {name for name in own if name.startswith("for-")} <= {f"for-{caller}"}

    async def be_asked(self, caller):
        question = {"method": "elicitation/create", "params": {"message": caller, "requestedSchema": FORM}}
        answer = await self.tools.call("shared_ask", question, context=CALLERS[caller])
        assert answer.data["content"]["answered_for"] in (caller, "None")

    async def cancel(self, caller):
        begun = asyncio.Event()
        call = asyncio.create_task(
            self.tools.call(
                "shared_park", {"caller": caller}, context=CALLERS[caller], on_progress=lambda *_: begun.set()
            )
        )
        await begun.wait()
        call.cancel()
        with suppress(asyncio.CancelledError):
            await call

    async def time_out(self, caller):
        with pytest.raises(di_mcp.RequestTimeoutError):
            await self.tools.call("shared_park", {"caller": caller}, context=CALLERS[caller], timeout=0.05)

    async def log_in(self, caller):
        if self.has_logins:
            address = await self.logins.begin("own", context=CALLERS[caller])
            await self.logins.finish(approve(address), context=CALLERS[caller])
            self.tokens[caller] = f"Bearer {list(self.site.valid)[-1]}"

    async def log_out(self, caller):
        if self.has_logins:
            await self.logins.logout("own", context=CALLERS[caller])
            self.tokens.pop(caller, None)
            for other, context in CALLERS.items():
                assert await self.logins.status(context=context) == {"own": other in self.tokens}

    async def release(self, caller):
        with di_mcp.tool_context(tenant_id=CALLERS[caller]["tenant_id"]):
            self.tools.release(user_id=CALLERS[caller]["user_id"])

    async def reload(self, _):
        self.reloads += 1
        self.container.settings.override(self.settings())
        di_mcp.reload(self.container)


@pytest.fixture
def start_server():
    started = []

    def start(era="modern"):
        started.append(CarelessWebServer(era, replies="sse"))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.mark.anyio
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(2))
async def test_nothing_of_one_caller_reaches_another(start_server, make, monkeypatch, way, seed):
    rng, service = random.Random(seed), Service(make, start_server, way)
    clock, skipped = time.monotonic, 0
    monkeypatch.setattr(time, "monotonic", lambda: clock() + skipped)
    common = [service.call, service.log_in, service.cancel]
    rare = [service.call_together, service.look_up, service.be_asked, service.time_out]
    steps = [*common * 3, *rare, service.log_out, service.release, service.reload] * 3
    rng.shuffle(steps)
    for step in steps:
        await step(rng.choice(list(CALLERS)))
        skipped += 100 * (step == service.cancel)  # What was given up long ago is no safer to guess about.
        assert all(asked_of in (owner, None) for owner, asked_of in service.questions)
    assert service.questions
