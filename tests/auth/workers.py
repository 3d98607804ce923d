"""Several processes whose token is refused at the same moment."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.auth.mocks import token_of
from tests.support import warm
from tests.support.helpers import run_python, write_config

WORKER = "import di_mcp; print(di_mcp.MCPContainer().sync_clients()['srv'].call_tool('count').text)"


def race_workers(site, count, **settings):
    together, stale = threading.Barrier(count, site.valid.clear, timeout=60), set(site.valid)

    def refuse_together(exchange):
        if exchange.method == "tools/call" and token_of(exchange) in stale:
            together.wait()
        return site.protect(exchange)

    def wait_for_the_others(exchange):
        # Each worker discovers after it has looked in the store, so only the lock can stop it now.
        site.auth.wait_for(lambda: sum(each.command == "GET" for each in site.auth.exchanges) >= count)

    site.auth.exchanges.clear()
    site.mcp.intercept, site.after_token = refuse_together, wait_for_the_others
    write_config(**settings)
    with ThreadPoolExecutor(count) as pool:
        runs = pool.map(partial(run_python, imported=warm.COMMAND), [WORKER] * count)
        outputs = [int(done.stdout) for done in runs]
    assert sorted(outputs) == list(range(1, count + 1))
