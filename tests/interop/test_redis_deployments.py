"""Redis as it is deployed: a cluster, Sentinel, and users with few rights."""

import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import redis

import di_mcp
from tests.auth.mocks import Site
from tests.auth.users import ANN, CALLBACK, Worker
from tests.integrations.test_results import ACME, SMALL, Reader, log
from tests.support.helpers import Heard, accepts, eventually, held_port

pytestmark = pytest.mark.interop

SLOTS = [(0, 5460), (5461, 10922), (10923, 16383)]


@contextmanager
def started(folder, *options):
    port = held_port()
    (config := folder / f"{port}.conf").write_text(f"bind 127.0.0.1\nport {port}\n")
    with subprocess.Popen(
        ["redis-server", config, *options], cwd=folder, stdout=subprocess.DEVNULL
    ) as process:
        try:
            eventually(lambda: accepts(port))
            with redis.Redis("127.0.0.1", port, decode_responses=True) as node:
                node.port, node.url = port, f"redis://127.0.0.1:{port}/0"
                yield node
        finally:
            process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        nodes, buses = [], [held_port() for _ in SLOTS]
        for bus, slots in zip(buses, SLOTS, strict=True):
            options = ["--cluster-enabled", "yes", "--cluster-port", str(bus)]
            nodes.append(node := stack.enter_context(started(tmp_path_factory.mktemp("node"), *options)))
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        eventually(lambda: all(each.cluster("INFO")["cluster_state"] == "ok" for each in nodes))
        yield nodes


@pytest.fixture
def site(web):
    return Site(web)


@pytest.fixture
def worker(make, site):
    clients = {"wiki": site.client(per="user_id", redirect_uri=CALLBACK)}
    return lambda url: Worker(make(clients, redis_url=url))


def test_logins_work_through_any_node_of_a_cluster(cluster, site, worker):
    here, there = worker(cluster[0].url), worker(cluster[1].url)
    users = [{"tenant_id": "acme", "user_id": number} for number in range(6)]
    for user in users:
        assert there.logins.finish(here.callback(user), context=user) == "wiki"
    site.valid.clear()
    assert len({each.token(user) for user in users for each in (here, there)}) == 6
    assert site.grant_types().count("refresh_token") == 6
    assert all(node.keys("di-mcp:oauth:*") for node in cluster)
    assert here.logins.forget(tenant_id="acme") == 6
    eventually(lambda: all(there.look_up(user)[0] == set() for user in users))


def test_a_login_is_found_while_its_key_moves_to_another_node(cluster, site, worker):
    worker(cluster[0].url).log_in(ANN)
    (token,) = site.valid
    ((source, key),) = (
        (node, key) for node in cluster for key in node.keys("*oauth*") if token in node.get(key)
    )
    target, third = (node for node in cluster if node is not source)
    slot, names = source.cluster("KEYSLOT", key), {node.port: node.cluster("MYID") for node in cluster}
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", names[source.port])
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", names[target.port])
    source.migrate("127.0.0.1", target.port, key, 0, 5000)
    assert worker(third.url).token(ANN) == token
    for node in (target, source, third):
        node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", names[target.port])


def test_signals_states_and_kept_results_cross_a_cluster(cluster, make, web, caplog):
    clients = {"s": {"url": web("legacy").url, "per": "chat", "stateful": True}}
    keys = {"local_tools": [log], "results": SMALL | {"keep": "1h"}}
    here, there = (make(clients, redis_url=node.url, **keys) for node in cluster[1:])
    for chat in range(9):
        here.sync_tools().call("s_count", context={"chat": chat})
        with pytest.raises(di_mcp.StateLostError):
            there.sync_tools().call("s_count", context={"chat": chat})
    assert all(node.keys("di-mcp:state:*") for node in cluster)

    eventually(lambda: cluster[2].pubsub_numsub("di-mcp:0:tenant-changed")[0][1])
    heard = Heard(there.events().tenant_changed)
    here.events().tenant_changed.send("acme")
    assert heard.next()[0] == "acme"

    here, there = (Reader(make(redis_url=node.url, **keys)) for node in cluster[1:])
    kept = [here.keep() for _ in range(4)]
    assert all(map(there.can_read, kept))
    there.container.sync_logins().forget(tenant_id=ACME["tenant_id"])
    assert not any(map(here.can_read, kept))
    assert "Redis" not in caplog.text


def test_a_user_needs_no_scripts_and_is_told_of_a_right_that_is_missing(site, worker):
    with started(Path.cwd()) as admin:
        rights = ["~di-mcp:*", "&di-mcp:*", "+@connection", "+@pubsub", "+get", "+set", "+del"]
        admin.execute_command("ACL", "SETUSER", "app", "on", ">password", *rights)
        app = worker(admin.url.replace("//", "//app:password@") + "?decode_responses=true")
        app.log_in(ANN)
        assert (app.token(ANN) in site.valid, admin.keys("*:lock")) == (True, [])
        admin.execute_command("ACL", "SETUSER", "app", "-set")
        with pytest.raises(di_mcp.TokenStoreError, match=r"(?s)'set'.*Give the Redis user"):
            app.log_in(ANN)


def test_a_sentinels_address_is_named_as_the_fault(worker, caplog):
    with started(Path.cwd(), "--sentinel") as sentinel:
        with pytest.raises(di_mcp.TokenStoreError, match="does not use Sentinel"):
            worker(sentinel.url).logins.status(context=ANN)
        eventually(lambda: "does not use Sentinel" in caplog.text)
