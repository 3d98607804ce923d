"""Merges the layers into one tree, and decides between a client's rival servers, credentials and lists."""

import re
from collections.abc import Sequence
from typing import Any

from di_mcp.config.key_shapes import Shape
from di_mcp.config.models.client import ALL_SERVER_KEYS, SERVER_KEYS
from di_mcp.config.models.command_line import split_command
from di_mcp.config.models.sections import LOCK_NAME
from di_mcp.config.problems import InvalidError, Problem, logger
from di_mcp.config.sources.env_overrides import Override, OverrideReader
from di_mcp.config.sources.environment import Environment
from di_mcp.config.sources.interpolation import is_host_file
from di_mcp.config.text import GuessedTransport, names_in
from di_mcp.config.tree import Layer, Origin, Source, Table, Unsupported, merge

_RESTRICTING_LISTS = ("exclude", "approval")  # the longer, the stricter


def merge_layers(
    layers: Sequence[Layer | list[Override]], root: Shape, environment: Environment
) -> tuple[Table, list[Problem]]:
    """Return the tree, in which a later layer wins, and what is wrong so far."""
    tree, problems, reader = Table(), list[Problem](), None
    for rank, layer in enumerate(layers):
        if isinstance(layer, Layer):
            layer.source.rank = rank
            _merge_layer(tree, layer.table, root, problems)
        elif layer:
            for override in layer:
                override.origin.source.rank = rank
            if reader is None:  # a variable also reaches the names that a stronger layer declares
                stronger = [each.table for each in layers[rank:] if isinstance(each, Layer)]
                reader = OverrideReader(root, environment.prefix or "", [tree, *stronger], problems)
            _merge_layer(tree, reader.read(layer), root, problems)

    tables, paths = [layer for layer in layers if isinstance(layer, Layer)], environment.config_paths
    is_declared = any(layer.source.is_file or "clients" in layer.table for layer in tables)
    if not (is_declared or tree.get("clients") or problems):
        raise environment.nothing_found()
    if not tree and not problems:
        logger.warning("%s is empty, so there are no clients.", paths[0])
    if "import" in tree:
        tree["import"] = [layer.imported_from for layer in tables if layer.imported_from]
    if isinstance(tree.get("lock"), Table | None) and tree.table("lock").get("path") is None:
        default = Origin(Source("default", paths[0].parent if paths else environment.folder))
        tree.open("lock", origin=default).put("path", LOCK_NAME, default)
    return tree, problems


def _merge_layer(tree: Table, layer: Table, root: Shape, problems: list[Problem]) -> None:
    for key in ("clients", "defaults", "toolsets"):
        if key in layer and layer[key] is None:  # its entries are commented out; that removes nothing
            del layer[key]
    clients = layer.table("clients")
    for name, client in clients.items():
        if client is None and name not in tree.table("clients"):
            fix = "Give it a command or a url, indented below its name."
            problems.append(Problem("is empty.", ("clients", name), str(clients.origins[name]), fix))
    _warn_of_lifted_filters(tree, layer)
    merge(tree, layer, root)


def effective_client(own: Table, defaults: Table, shape: Shape) -> Table:
    """Return a client's keys over the defaults, without those that a later choice has replaced."""
    _drop_replaced_server(own)
    _drop_replaced_arguments(own)
    _drop_replaced_credentials(own)
    client = Table()
    merge(client, defaults, shape)
    if kind := server_kind(own) or server_kind(defaults):
        for key in _keys_of_other_kinds(client, kind):
            del client[key]
    if chosen := [way for way, value in own.table("auth").items() if value is not None]:
        for way in client.table("auth").keys() - chosen:
            del client["auth"][way]
    if _authorization(own):
        client.pop("auth", None)
    if own.get("auth") and (name := _authorization(client)):
        del client["headers"][name]
    merge(client, own, shape)
    return client


def server_kind(client: Table) -> str | None:
    """Return which of command, preset and url decides: the latest, unless a later `transport` picks."""
    kinds = [kind for kind in SERVER_KEYS if client.get(kind) is not None]
    fitting = [kind for kind in kinds if not _contradicts(client, kind)]
    if fitting and client.get("transport") and client.rank("transport") >= max(map(client.rank, kinds)):
        kinds = fitting
    return max(kinds, key=client.rank, default=None)


def _drop_replaced_server(client: Table) -> None:
    is_guessed = isinstance(client.get("transport"), GuessedTransport)
    if is_guessed and client.rank("url") > client.rank("transport"):
        del client["transport"]
    if kind := server_kind(client):
        picked = client.get("transport") and not _contradicts(client, kind)
        chosen_at = max(client.rank(kind), client.rank("transport") if picked else 0)
        # Keys of the other server go with it, whichever layer refined them, and so need no variables.
        replaced = any(client.get(other) is not None for other in SERVER_KEYS if other != kind)
        for key in _keys_of_other_kinds(client, kind):
            rank = client.rank(key)
            if rank < chosen_at or (replaced and (picked or rank > chosen_at)):
                del client[key]


def _drop_replaced_arguments(client: Table) -> None:
    """Of `args` and the arguments inside `command`, keep the later."""
    command = client.get("command")
    if not isinstance(command, str) or client.get("args") is None:
        return
    lead = client.rank("command") - client.rank("args")
    try:
        program, *inside = split_command(command, client.origins["command"].source.folder)
    except InvalidError:
        program, inside = command, [command]  # the model will say what is wrong with it
    if inside and lead > 0:
        del client["args"]
    elif inside and lead < 0 and re.fullmatch(r"[\w.-]+", program):  # a path may hold spaces
        client["command"] = program


def _drop_replaced_credentials(client: Table) -> None:
    auth = client.table("auth")
    ranks = {way: auth.rank(way) for way in auth if auth[way] is not None}
    for way, rank in ranks.items():
        if rank < max(ranks.values()):
            del auth[way]
    if client.get("auth") and (name := _authorization(client)):
        if client["headers"].rank(name) > client.rank("auth"):
            del client["auth"]
        elif client["headers"].rank(name) < client.rank("auth"):
            del client["headers"][name]


def _keys_of_other_kinds(client: Table, kind: str) -> list[str]:
    """Return the keys that do not go with this kind of server, such as `headers` with a command."""
    keys = [key for key in client if key in ALL_SERVER_KEYS and key not in SERVER_KEYS[kind]]
    if kind == "url":  # a sandbox means nothing once no program runs
        keys += [key for key in client if key.startswith("sandbox") and isinstance(client[key], Unsupported)]
    return [*keys, "transport"] if _contradicts(client, kind) else keys


def _contradicts(client: Table, kind: str) -> bool:
    return client.get("transport") in (("stdio",) if kind == "url" else ("http", "sse"))


def _authorization(client: Table) -> str | None:
    """Return the name of the client's Authorization header as it is spelled, or None."""
    headers = client.table("headers")
    return next((name for name in headers if name.lower() == "authorization" and headers[name]), None)


def _warn_of_lifted_filters(tree: Table, layer: Table) -> None:
    """Name each list of another host that `layer` is about to replace with a looser one."""
    for name in layer.table("clients"):
        old, new = tree.table("clients", name, "tools"), layer.table("clients", name, "tools")
        for key in ("include", *_RESTRICTING_LISTS):
            if key in new and _is_from_host(old, key) and _is_looser(key, new[key], old[key]):
                _warn(name, key, new, old)


def _is_from_host(tools: Table, key: str) -> bool:
    return tools.get(key) is not None and is_host_file(tools.origins[key].source)


def _is_looser(key: str, new: Any, old: Any) -> bool:
    now, before = set(map(str, names_in(new))), set(map(str, names_in(old)))
    if key == "include":
        return "*" not in before and (new is None or not now <= before)
    # A respelling such as a[_./: ]b follows from a_b, so nobody has to repeat it.
    return "*" not in now and any("[" not in glob for glob in before - now)


def _warn(name: str, key: str, new: Table, old: Table) -> None:
    risk = "let tools run unasked" if key == "approval" else "expose tools that it hid"
    logger.warning(
        "%s: client %r: tools.%s replaces the list from %s, and so may %s.",
        *(new.origins[key], name, key, old.origins[key], risk),
    )


def default_filters(name: str, own: Table, defaults: Table) -> list[str]:
    """Return the lists under `defaults.tools` to add to those that another host gave the client."""
    tools, defaults = own.table("tools"), defaults.table("tools")
    allowed = defaults.get("include")
    has_both = allowed is not None and _is_from_host(tools, "include")
    if has_both and _is_looser("include", tools["include"], allowed):
        _warn(name, "include", tools, defaults)
    return [key for key in _RESTRICTING_LISTS if defaults.get(key) and _is_from_host(tools, key)]
