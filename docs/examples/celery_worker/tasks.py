"""A Celery worker. With a Redis running, in this folder: celery -A tasks worker

celery -A tasks call tasks.greet --args '["acme", "world"]'
"""

import os

from celery import Celery, signals

from di_mcp import ConnectError, MCPContainer

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

app = Celery("tasks", broker=REDIS_URL, backend=REDIS_URL)
container = MCPContainer()


# After a ConnectError the tool did not run, so it is safe to try again.
@app.task(autoretry_for=[ConnectError], retry_backoff=True)
def greet(tenant: str, name: str) -> str:
    return container.sync_tools().call("demo_greet", {"name": name}, context={"tenant_id": tenant}).text


@signals.worker_process_shutdown.connect
def close_clients(**details: object) -> None:
    """Celery ends its pool's processes without running exit handlers."""
    container.shutdown_resources()
