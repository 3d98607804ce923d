"""Names the client and the tenant in every log record, as the attributes `client` and `tenant`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_TOPICS = "auth client config container events integrations runtime tools transports wire"


class Subject(NamedTuple):
    """Whom some work is for. The tenant is as the application gave it."""

    client: str | None = None
    tenant: object = None

    @property
    def tenant_text(self) -> str | None:
        """What tells its tenant from others. It may be a secret, so do not print it."""
        reveal = getattr(self.tenant, "get_secret_value", None)
        return None if self.tenant is None else str(reveal() if reveal else self.tenant)


current_subject = ContextVar("di_mcp_log_subject", default=Subject())  # noqa: B039 - it is a tuple


@contextmanager
def about(subject: Subject) -> Iterator[None]:
    """Make that the subject of what the block logs."""
    token = current_subject.set(subject)
    try:
        yield
    finally:
        current_subject.reset(token)


def about_caller(
    context: Mapping[str, object], tenant_key: str, client: str | None = None
) -> AbstractContextManager[None]:
    """Name that context's tenant in what the block logs."""
    tenant = context.get(tenant_key)
    return about(Subject(client, None if tenant == "" else tenant))


def name_subject(record: logging.LogRecord) -> bool:
    """Add the attributes to a record. The tenant also begins the message, for formats that lack it."""
    client, tenant = current_subject.get()
    arguments = record.args if isinstance(record.args, tuple) else ()
    errors = (getattr(each, "client", None) for each in arguments if isinstance(each, Exception))
    record.client, record.tenant = next(filter(None, errors), client), tenant
    if tenant is not None:
        template = record.msg if arguments else record.msg.replace("%", "%%")
        record.msg, record.args = f"Tenant %r: {template}", (tenant, *arguments)
    return True


for _topic in _TOPICS.split():
    logging.getLogger(f"di_mcp.{_topic}").addFilter(name_subject)
