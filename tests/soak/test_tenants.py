"""4,500 calls of 40 tenants, while servers are edited, idle out and are released, and users log out."""

import asyncio
import gc
import logging
import random
from collections import Counter

import psutil
import pytest

import di_mcp
from tests.auth.mocks import Site, approve
from tests.support.helpers import eventually, journal, stdio

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]

PHASES, CALLS_IN_PHASE, TASKS = 6, 750, 12
TENANTS, USERS, CHATS = 40, 3, 8


class Soak:
    """Each call carries its number and its caller, and the servers note under whose credentials it came."""

    def __init__(self, make, web):
        self.random, self.outcomes, self.received, self.crossed = random.Random(1), Counter(), Counter(), []
        self.servers, self.site = [web("legacy"), web()], Site(web)
        self.edits, self.owners, self.logging_in = Counter(), {}, asyncio.Lock()
        login = {
            "per": "user",
            "redirect_uri": "https://app.example.com/callback",
            "token_store": di_mcp.MemoryTokenStore(),
        }
        browser = {
            "per": "chat",
            "env": {"CHAT": "${context:chat}"},
            "stateful": True,
            "idle_timeout": 0.3,
            "max_callers": 6,
        }
        self.container = make(
            {"wiki": self.site.client(**login), "browser": stdio(journal="journal") | browser},
            tenant_clients=self._clients_of,
            tenants={"allow": "127.0.0.1", "max_connections": 30, "defaults": {"idle_timeout": 0.5}},
        )
        self.tools = self.container.tools()

    async def run_phase(self, phase):
        numbers = iter(range(phase * CALLS_IN_PHASE, (phase + 1) * CALLS_IN_PHASE))
        await asyncio.gather(*(self._work(numbers) for _ in range(TASKS)))

    def footprint(self):
        """Wait until all is idle, judge what the servers got, and return MiB, descriptors and objects."""
        process = psutil.Process()
        for user in range(USERS):
            self.tools.release(user=f"u{user}")
        eventually(lambda: not process.children() and not self.servers[0].sessions)
        for server in (*self.servers, self.site.mcp):
            for request in server.requests("tools/call"):
                number, caller = request.params["arguments"]["text"].split()
                token = request.headers["authorization"].split()[1]
                self.received[number] += 1
                self.crossed += [number] * (self.owners.get(token, token.partition("/")[0]) != caller)
            server.received.clear()
            server.exchanges.clear()
        site = self.site
        for records in (site.refused, site.grants, site.logins, site.auth.exchanges):
            records.clear()  # Or what the mocks remember would count as the client's growth.
        gc.collect()
        return process.memory_info().rss // 2**20, process.num_fds(), len(gc.get_objects())

    def _clients_of(self, tenant):
        edits = self.edits[tenant]
        return {"crm": {"url": self.servers[edits % 2].url, "auth": {"bearer": f"{tenant}/{edits}"}}}

    async def _work(self, numbers):
        for number in numbers:
            tenant = f"t{min(self.random.randrange(TENANTS), self.random.randrange(TENANTS))}"
            context = {
                "tenant_id": tenant,
                "user": f"u{self.random.randrange(USERS)}",
                "chat": f"c{self.random.randrange(CHATS)}",
            }
            if number % 50 == 0:
                self.edits[tenant] += 1
                self.container.events().tenant_changed.send(tenant)
                self.tools.release(chat=context["chat"])
            if number % 250 == 0:
                async with self.logging_in:  # A logout ends the logins that are under way.
                    await self.container.logins().logout("wiki", context=context)
            client, key = {0: ("browser", "chat"), 1: ("wiki", "user"), 2: ("wiki", "user")}.get(
                number % 20, ("crm", "tenant_id")
            )
            await self._call(client, f"{number} {context[key]}", context)

    async def _call(self, client, text, context):
        try:
            assert (await self.tools.call(f"{client}_echo", {"text": text}, context=context)).text == text
            self.outcomes["answered"] += 1
        except di_mcp.StateLostError:
            self.outcomes["state lost"] += 1
        except di_mcp.LoginRequiredError:
            self.outcomes["logged out"] += 1
            await self._log_in(context)

    async def _log_in(self, context):
        logins = self.container.logins()
        async with self.logging_in:
            before = set(self.site.valid)
            await logins.finish(
                await asyncio.to_thread(approve, await logins.begin("wiki", context=context)), context=context
            )
            self.owners |= dict.fromkeys(self.site.valid.keys() - before, context["user"])


@pytest.mark.anyio
async def test_nothing_is_crossed_doubled_or_leaked(make, web, caplog):
    caplog.set_level(logging.ERROR, "di_mcp")
    soak, footprints = Soak(make, web), []
    for phase in range(PHASES):
        await soak.run_phase(phase)
        footprints.append(await asyncio.to_thread(soak.footprint))
    chats_of = {}
    for entry in journal("journal", "tools/call"):
        number, chat = entry["params"]["arguments"]["text"].split()
        soak.received[number] += 1
        chats_of.setdefault(entry["pid"], set()).add(chat)
    print(
        f"\n{dict(soak.outcomes)}, {soak.edits.total()} edits, "
        f"{len(chats_of)} processes, {len(soak.owners)} logins"
    )
    print("MiB, descriptors and objects after each phase:", *footprints)
    assert (soak.crossed, max(map(len, chats_of.values())), max(soak.received.values())) == ([], 1, 1)
    assert len(soak.received) == soak.outcomes["answered"] > 0.9 * PHASES * CALLS_IN_PHASE
    assert min(soak.outcomes["state lost"], soak.outcomes["logged out"]) > 10
    assert caplog.records == []
    early, late = (map(max, zip(*part, strict=True)) for part in (footprints[:3], footprints[-2:]))
    for before, after, slack in zip(early, late, (15, 2 * TASKS, 1_800), strict=True):
        assert after <= before + slack
