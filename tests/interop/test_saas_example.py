"""The SaaS example in two gunicorn workers with Redis, against the official SDK's servers."""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest
import redis
from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver.support.expected_conditions import staleness_of
from selenium.webdriver.support.wait import WebDriverWait

from tests.interop.programs import EXAMPLES, running
from tests.support.helpers import PATIENCE, ROOT, accepts, eventually, held_port
from tests.support.server import tool

pytestmark = pytest.mark.interop

TELLS_ITS_WORKER = """
import os
from page import app

@app.middleware("http")
async def tell(request, call_next):
    response = await call_next(request)
    response.headers["worker"] = str(os.getpid())
    return response
"""


class Worker:
    """A connection that is kept open, and so stays with one of gunicorn's workers."""

    def __init__(self, http):
        self._http = http
        self.origin = str(http.base_url)
        self.pid = int(http.get("/servers").headers["worker"])

    def ask(self, user, method, path, body=None, form=None):
        cookie = {"cookie": f"session={user}-session"}
        response = self._http.request(method, path, json=body, data=form, headers=cookie)
        assert response.headers.get("worker") == str(self.pid), response.text
        return response

    def lookup(self, user, conversation="c1"):
        return self.ask(user, "GET", f"/servers?conversation={conversation}").raise_for_status().json()

    def tools(self, user, prefix, conversation="c1"):
        tools = [tool for each in self.lookup(user, conversation).values() for tool in each["tools"]]
        names = [tool["name"] for tool in tools if not tool["hidden_by"]]
        return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    def state(self, user, name):
        return self.lookup(user).get(name, {}).get("state")

    def call(self, user, tool, conversation="c1"):
        return self.ask(user, "POST", f"/conversations/{conversation}/tools/{tool}", {}).json()

    def processes(self):
        # This leaves out a child that ends while it is being read.
        everyone = psutil.process_iter(["ppid", "cmdline"], ad_value=())
        return [
            each
            for each in everyone
            if each.info["ppid"] == self.pid and "demo-server" in each.info["cmdline"]
        ]


@pytest.fixture
def wiki(listening):
    port = held_port()
    listening([sys.executable, ROOT / "tests/support/sdk_oauth_server.py", str(port)], port)
    return f"http://127.0.0.1:{port}"


@pytest.fixture
def workers(redis_server, wiki, monkeypatch):
    port = held_port()
    origin = f"http://127.0.0.1:{port}"
    shutil.copy(EXAMPLES / "saas_service/mcp.yaml", ".")
    Path("telling.py").write_text(TELLS_ITS_WORKER)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    variables = {
        "PUBLIC_URL": origin,
        "TOKEN_KEY": "a key for the test, which is long enough",
        "DI_MCP_REDIS_URL": redis_server.url,
        "DI_MCP_TENANTS__ALLOW": "127.0.0.1",
        "DI_MCP_TENANTS__CACHE_TTL": "1h",  # So that only a message can tell of an edit.
    }
    options = ["--workers", "2", "--worker-class", "uvicorn.workers.UvicornWorker", "--keep-alive", "120"]
    command = ["gunicorn", *options, "--bind", f"127.0.0.1:{port}", "--no-control-socket", "telling:app"]
    with running("saas_service", *command, **variables), ExitStack() as connections:
        found = {}

        def reach_both():
            http = httpx.Client(base_url=origin, timeout=PATIENCE, limits=httpx.Limits(keepalive_expiry=None))
            worker = Worker(connections.enter_context(http))
            if found.setdefault(worker.pid, worker) is not worker:
                http.close()
            return len(found) == 2

        eventually(lambda: accepts(port) and reach_both())
        for worker in found.values():
            assert worker.ask("ann", "DELETE", "/servers/none").is_success
        with redis.Redis.from_url(redis_server.url) as bus:
            eventually(lambda: bus.pubsub_numsub("di-mcp:0:released")[0][1] == 2)
        yield list(found.values())


def come_back(worker, user):
    """Begin a login, go through the authorization server as a browser would, and return the callback."""
    begun = worker.ask(user, "POST", "/accounts/wiki")
    assert begun.status_code == 303, begun.text
    login_page = httpx.get(begun.headers["location"]).headers["location"]
    return httpx.get(f"{login_page}&person={user}@wiki").headers["location"]


def test_customers_bring_servers_and_users_connect_accounts(workers, wiki, redis_server):
    one, other = workers
    server = {"url": f"{wiki}/mcp", "auth": "oauth"}
    assert one.ask("bob", "PUT", "/servers/wiki", server).status_code == 403
    assert one.ask("ann", "PUT", "/servers/wiki", {"command": "never-run"}).status_code == 422
    assert one.ask("ann", "POST", "/servers/wiki/test", server).json()["state"] == "needs_login"
    one.ask("ann", "PUT", "/servers/wiki", server).raise_for_status()
    eventually(lambda: other.state("ann", "wiki") == "needs_login")
    assert other.state("eve", "wiki") is None

    for user, begins, finishes in (("ann", one, other), ("bob", other, one)):
        callback = come_back(begins, user)
        assert finishes.ask("eve", "GET", callback).json()["error"] == "AuthError"
        assert finishes.ask(user, "GET", callback).status_code == 303
        assert [each.call(user, "wiki_whoami") for each in workers] == [f"{user}@wiki"] * 2
        assert begins.ask(user, "GET", callback).json()["error"] == "AuthError"
    with redis.Redis.from_url(redis_server.url) as store:
        assert {store.get(key)[:15] for key in store.scan_iter()} == {b'{"encrypted_v1"'}

    assert (one.tools("ann", "wiki_"), one.tools("bob", "wiki_")) == ({"whoami", "erase"}, {"whoami"})
    assert one.call("bob", "wiki_erase")["error"] == "ToolNotFoundError"

    assert other.tools("ann", "wiki_") == {"whoami", "erase"}
    one.ask("ann", "PUT", "/servers/wiki", server | {"tools": {"exclude": ["erase"]}}).raise_for_status()
    eventually(lambda: other.tools("ann", "wiki_") == {"whoami"})

    assert other.call("ann", "wiki_whoami") == "ann@wiki"
    one.ask("ann", "DELETE", "/accounts/wiki").raise_for_status()
    eventually(lambda: other.call("ann", "wiki_whoami") != "ann@wiki")
    assert other.call("ann", "wiki_whoami")["error"] == "LoginRequiredError"
    assert other.state("ann", "wiki") == "needs_login"
    assert other.call("bob", "wiki_whoami") == "bob@wiki"
    revoked = [["ann@wiki", "RefreshToken"], ["ann@wiki", "AccessToken"]]
    assert httpx.get(f"{wiki}/seen").json() == {"registrations": 1, "revoked": revoked}

    one.ask("ann", "DELETE", "/servers/wiki").raise_for_status()
    eventually(lambda: other.tools("bob", "wiki_") == set())

    assert one.ask("bob", "DELETE", "/customer").status_code == 403
    assert one.ask("ann", "DELETE", "/customer").json() == 1
    assert ["bob@wiki", "RefreshToken"] in httpx.get(f"{wiki}/seen").json()["revoked"]
    assert one.ask("eve", "DELETE", "/customer").json() == 0
    eventually(lambda: not (one.processes() or other.processes()))


def test_the_pages_forms_lose_nothing_and_a_failure_tells_no_address(workers, web):
    one, _ = workers
    server = web(tools=["*", "erase", "find"])

    def post(path, **form):
        return one.ask("ann", "POST", f"/page/{path}", form=form)

    one.ask(
        "ann", "PUT", "/servers/crm", {"url": server.url, "tools": {"exclude": ["find"]}}
    ).raise_for_status()
    assert "is taken" in post("add", name="crm", url=server.url).text
    post("tools", name="crm", on=["*", "find"])
    switches = {each["original_name"]: each["hidden_by"] for each in one.lookup("ann")["crm"]["tools"]}
    assert [name for name in switches if switches[name]] == ["erase"]

    server.intercept = lambda exchange: exchange.respond(500)
    assert "127.0.0.1" not in str(one.call("ann", "crm_find"))


def test_each_conversation_has_its_own_process(workers):
    one, other = workers
    one.call("ann", "workspace_learn", "c1")
    eventually(lambda: "multiply" in one.tools("ann", "workspace_", "c1"))
    (first,) = one.processes()
    assert one.tools("ann", "workspace_", "c2") == {"greet", "add", "learn"}
    assert one.tools("bob", "workspace_", "c1") == {"greet", "add"}
    assert len(one.processes()) == 3
    other.ask("ann", "DELETE", "/conversations/c1").raise_for_status()
    eventually(lambda: not first.is_running())
    assert len(one.processes()) == 2


def test_a_turn_waits_for_an_approval_and_a_question_and_outlives_its_worker(workers, web):
    (one, other), server = workers, web()
    definition = {"url": server.url, "tools": {"approval": ["count"]}}
    one.ask("ann", "PUT", "/servers/crm", definition).raise_for_status()
    eventually(lambda: other.tools("ann", "crm_"))
    question = {"method": "elicitation/create", "params": {"message": "Which?", "requestedSchema": {}}}
    text = f'crm_echo {{"text": "ran at once"}}\ncrm_count\ncrm_ask {json.dumps(question)}'
    approval, asking = one.ask("ann", "POST", "/conversations/c1/messages", {"text": text}).json()["waiting"]
    assert (approval["kind"], asking["questions"]["question"]["message"]) == ("approval", "Which?")
    psutil.Process(one.pid).kill()

    def answer(answers, user="ann"):
        return other.ask(user, "POST", "/conversations/c1/answers", answers).json()

    assert (
        answer({approval["id"]: True}, "eve")["error"]
        == answer({approval["id"]: "no"})["error"]
        == "UsageError"
    )
    assert answer({approval["id"]: True})["waiting"] == [asking]
    last = {asking["id"]: {"question": {"action": "decline"}}}
    assert answer(last)["reply"][0]["text"] == 'ran at once\n1\n{"action": "decline"}'
    assert answer(last)["error"] == "UsageError"
    assert sorted(each.params["name"] for each in server.requests("tools/call")) == [
        "ask",
        "ask",
        "count",
        "echo",
    ]


@pytest.fixture
def browser(tmp_path):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert program, "chromium is not installed"
    assert driver, "chromedriver is not installed"
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    for flag in [*flags.split(), "disable-component-update", f"user-data-dir={tmp_path / 'profile'}"]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.implicitly_wait(PATIENCE)
        yield chrome


def test_a_newcomer_pastes_a_server_sees_its_tools_and_connects_an_account(workers, wiki, web, browser):
    markup = "<img src=x onerror=\"document.title='taken'\">"
    odd = web(tools=[tool("<b>bold</b>", description=markup), "find", "delete"])

    def find(selector):
        return browser.find_element("css selector", selector)

    def click(selector):
        page = find("html")
        find(selector).click()
        WebDriverWait(browser, PATIENCE, ignored_exceptions=[WebDriverException]).until(staleness_of(page))

    def add(name, url):
        for field, text in {"name": name, "url": url}.items():
            find(f"#add [name={field}]").clear()
            find(f"#add [name={field}]").send_keys(text)
        click("#add button")

    def show(name):
        """The edit may reach the worker that draws the page a moment after the one that took it."""
        eventually(lambda: all(each.state("ann", name) for each in workers))
        browser.get(workers[0].origin)

    browser.get(f"{workers[0].origin}/sign-in/ann-session")
    add("workspace", odd.url)
    assert "is taken" in find("[role=alert]").text
    add("odd", f" {odd.url} ")
    show("odd")
    assert f"<b>bold</b> {markup}" in find("[data-name=odd]").text
    assert browser.title == "Connections"
    find("[data-name=odd] [value=delete]").click()
    click("[data-name=odd] button")
    eventually(lambda: "delete" not in workers[1].tools("ann", "odd_"))
    assert "find" in workers[1].tools("ann", "odd_")

    add("wiki", f"{wiki}/mcp")
    show("wiki")
    assert find("[data-name=wiki] .state").text == "needs login"
    click("[data-name=wiki] button")
    browser.get(f"{browser.current_url}&person=ann@wiki")
    assert find("[data-name=wiki] .state").text == "ready"
    assert "whoami" in find("[data-name=wiki]").text
