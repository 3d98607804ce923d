"""The customers' servers and chats, in SQLite. Protect the file, since it holds credentials."""

import json
import os
import sqlite3
from contextlib import closing
from typing import Any

SCHEMA = """
CREATE TABLE IF NOT EXISTS servers (tenant, name, definition, PRIMARY KEY (tenant, name));
CREATE TABLE IF NOT EXISTS chats (tenant, user, chat, messages, PRIMARY KEY (tenant, user, chat));
CREATE TABLE IF NOT EXISTS turns (tenant, user, chat, turn, PRIMARY KEY (tenant, user, chat));
"""
ChatKey = tuple[str, str, str]


def servers_of(tenant: str) -> dict[str, Any]:
    rows = _run("SELECT name, definition FROM servers WHERE tenant = ? ORDER BY name", tenant)
    return {name: json.loads(definition) for name, definition in rows}


def put_server(tenant: str, name: str, definition: str) -> None:
    _run("REPLACE INTO servers VALUES (?, ?, ?)", tenant, name, definition)


def delete_server(tenant: str, name: str) -> None:
    _run("DELETE FROM servers WHERE tenant = ? AND name = ?", tenant, name)


def delete_tenant(tenant: str) -> None:
    for table in ("servers", "chats", "turns"):
        _run(f"DELETE FROM {table} WHERE tenant = ?", tenant)


def messages_of(key: ChatKey) -> list[Any]:
    rows = _run("SELECT messages FROM chats WHERE tenant = ? AND user = ? AND chat = ?", *key)
    return json.loads(rows[0][0]) if rows else []


def put_chat(key: ChatKey, messages: list[Any], turn: str | None) -> None:
    _run("REPLACE INTO chats VALUES (?, ?, ?, ?)", *key, json.dumps(messages))
    if turn is not None:
        _run("REPLACE INTO turns VALUES (?, ?, ?, ?)", *key, turn)


def take_turn(key: ChatKey) -> str | None:
    rows = _run("DELETE FROM turns WHERE tenant = ? AND user = ? AND chat = ? RETURNING turn", *key)
    return rows[0][0] if rows else None


def _run(statement: str, *values: str) -> list[Any]:
    with closing(sqlite3.connect(os.environ.get("DATABASE", "saas.db"))) as connection, connection:
        connection.executescript(SCHEMA)
        return connection.execute(statement, values).fetchall()
