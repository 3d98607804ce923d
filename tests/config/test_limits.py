"""Each limit of loading refuses before the memory or the time is spent."""

import json

import pytest

from di_mcp.config import MCPSettings
from tests.support.capped import run_capped

SPRING = "spring.ai.mcp.client.stdio.connections.a"
LONG = "x" * 100_000
LONGEST_KEY = "x" * 1000
MANY_KEYS = "{" + ", ".join(f"k{n}: v" for n in range(5000)) + "}"
VALUES, CHARACTERS, DEEP = (
    "more than 200,000 values",
    "more than 16,000,000 characters",
    "nested more than 64",
)
STEPS_UP = f"`..` parts are {DEEP}"
LONG_KEY = f"a long key, counted for each value under it, makes {CHARACTERS}"


def clients(count, keys="command: x"):
    return "clients:\n" + "".join(f"  c{n}: {{{keys}}}\n" for n in range(count))


def with_args(*args):
    return json.dumps({"clients": {"a": {"command": "x", "args": args}}})


def with_bad_keys(root, name, count):
    return json.dumps({root: {name: {"command": "x", **dict.fromkeys(range(count), 1)}}})


def nested(first, template, levels):
    return first + "".join(template.format(new=n + 1, old=n) for n in range(levels))


# The file's name, what makes its text, and the refusal. LONG is a variable, and long.txt a file.
CASES = {
    "aliases of aliases": (
        "mcp.yaml",
        lambda: nested("x-0: &0 []\n", "x-{new}: &{new} [*{old}, *{old}, *{old}]\n", 40),
        f"aliases expand to {VALUES}",
    ),
    "aliases of a long text": (
        "mcp.yaml",
        lambda: f"x-a: &a '{LONG}${{LONG}}'\n" + clients(1, f"command: x, args: [{'*a, ' * 20_000}]"),
        f"aliases expand to {CHARACTERS}",
    ),
    "aliases of a long key": (
        "mcp.yaml",
        lambda: f"x-a: &a {{{LONGEST_KEY}: v}}\n" + clients(20_000, "command: x, env: *a"),
        f"aliases expand to {CHARACTERS}",
    ),
    "merge keys": (
        "mcp.yaml",
        lambda: f"x-a: &a {MANY_KEYS}\n" + clients(20_000, "command: x, env: {<<: *a}"),
        f"aliases expand to {VALUES}",
    ),
    "aliases in many documents": (
        "mcp.yaml",
        lambda: f"x-a: &a {LONG}\n" + "---\nx-b: *a\n" * 20_000,
        f"aliases expand to {CHARACTERS}",
    ),
    "a variable many times": ("mcp.json", lambda: with_args("${LONG}" * 100_000), CHARACTERS),
    "a file many times": ("mcp.json", lambda: with_args(*["-${file:long.txt}"] * 100_000), CHARACTERS),
    "a default many times": ("mcp.json", lambda: with_args("${NO:-}" * 600_000), VALUES),
    "a variable in disabled clients": (
        "mcp.yaml",
        lambda: clients(20_000, "enabled: false, command: '-${LONG}'"),
        CHARACTERS,
    ),
    "a variable in defaults": (
        "mcp.yaml",
        lambda: "defaults: {env: {A: '-${LONG}'}}\n" + clients(20_000),
        f"variables expand to {CHARACTERS}",
    ),
    "many defaults": (
        "mcp.yaml",
        lambda: f"defaults: {{headers: {MANY_KEYS}}}\n" + clients(20_000),
        "defaults: copied into 20,000 clients, they make more than",
    ),
    "a long default": (
        "mcp.yaml",
        lambda: f"defaults: {{env: {{A: {LONG}}}}}\n" + clients(20_000),
        CHARACTERS,
    ),
    "many unset variables": (
        "mcp.json",
        lambda: with_args(*(f"${{NO_{n}}}" for n in range(50_000))),
        "and 49950 more",
    ),
    "a variable that never closes": (
        "mcp.json",
        lambda: with_args("${" + ":-" * 10**6, "${NO}"),
        "NO is not",
    ),
    "rules for many servers": (
        "opencode.json",
        lambda: json.dumps(
            {"mcp": {n: {"command": "x"} for n in range(5000)}, "tools": dict.fromkeys(range(5000))}
        ),
        f"its rules, tried on each server, make {VALUES}",
    ),
    "properties of properties": (
        "application.properties",
        lambda: nested(f"{SPRING}.command=${{p40}}\np0=\n", "p{new}=${{p{old}}}${{p{old}}}\n", 40),
        f"variables expand to {VALUES}",
    ),
    "long names of properties": (
        "application.yml",
        lambda: "spring: " + f"{{{LONGEST_KEY}: " * 4 + MANY_KEYS + "}" * 4,
        f"its properties make {CHARACTERS}",
    ),
    "a deep property": ("application.properties", lambda: f"{SPRING}.args{'.a' * 10**5}=1", DEEP),
    "a long path": ("mcp.yaml", lambda: clients(1, f"command: x, cwd: {'a/../' * 200_000}"), STEPS_UP),
    "a long import": ("mcp.yaml", lambda: f"import: {'a/../' * 200_000}", STEPS_UP),
    "a long path in a variable": (".env", lambda: f"DI_MCP_CONFIG={'a/../' * 200_000}", STEPS_UP),
    "many steps up": (
        "mcp.yaml",
        lambda: clients(1, f"command: x, cwd: {'a/../' * 65}"),
        STEPS_UP,
    ),
    "a step up from a long name": ("mcp.yaml", lambda: f"import: {'a' * 5000}/../b.yaml", "no such file"),
    "a long name": ("mcp.json", lambda: with_bad_keys("clients", LONG * 10, 5000), LONG_KEY),
    "a host's long name": ("mcp.json", lambda: with_bad_keys("mcpServers", LONG * 10, 5000), LONG_KEY),
    "a long name in toml": ("mcp.toml", lambda: f"[clients.{LONG * 10}]", "needs one of command, url"),
    "many bad keys": ("mcp.json", lambda: with_bad_keys("clients", LONGEST_KEY, 50_000), "and 49950 more"),
    "deep yaml": ("mcp.yaml", lambda: "a: " + "[" * 10**6, DEEP),
    "deep aliases": ("mcp.yaml", lambda: nested("x-0: &0 []\n", "x-{new}: &{new} [*{old}]\n", 10**5), DEEP),
    "deep json": ("mcp.json", lambda: "[" * 10**6, DEEP),
    "deep toml": ("mcp.toml", lambda: "a = " + "[" * 10**6, DEEP),
    "deep toml keys": (
        "mcp.toml",
        lambda: nested(f"[{'a.' * 60}a]\n", f"k{{new}}{'.a' * 60} = 1\n", 30_000),
        DEEP,
    ),
    "many toml keys": (
        "mcp.toml",
        lambda: nested("", f"k{{new}}{'.a' * 60} = 1\n", 30_000),
        f"its keys make {VALUES}",
    ),
    "deep json in a variable": (".env", lambda: "DI_MCP_CLIENTS=" + '{"a":' * 10**5, DEEP),
    "a deep variable": (".env", lambda: f"DI_MCP_DEFAULTS__META__STATIC{'__A' * 10**5}=1", DEEP),
}


LOAD = """
    import sys
    from di_mcp import ConfigError, MCPSettings

    try:
        clients = MCPSettings.load(*sys.argv[1:]).clients.values()
        print(f"arguments of {[len(each) for client in clients for each in client.args]} characters", end="")
    except ConfigError as error:
        print(error)
"""


@pytest.fixture
def load_capped(setenv):
    """Loads files in the project, and returns the refusal."""
    setenv(LONG=LONG[:30_000])
    return lambda *names: run_capped(LOAD, *names)


@pytest.mark.parametrize("case", CASES)
def test_a_small_file_cannot_take_the_machine(write, load_capped, case):
    name, text, message = CASES[case]
    write(LONG, "long.txt")
    write(text().encode(), name)
    assert message in (load_capped() if name == ".env" else load_capped(name))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("mcp.yaml", ""),
        (".env", ""),
        ("other.json", "import: other.json"),
        ("token", "clients: {a: {command: '${file:token}'}}"),
    ],
)
def test_a_huge_file_is_not_read(write, load_capped, name, config):
    write(config)
    with write("", name).open("wb") as file:
        file.truncate(600 * 2**20)
    assert "larger than 5 MiB" in load_capped()


@pytest.mark.parametrize(
    ("name", "text", "length"),
    [
        ("application.properties", lambda: f"{SPRING}.command=x\n{SPRING}.args=" + "b\\\n" * 10**6, 10**6),
        ("mcp.yaml", lambda: clients(1, f"command: x {LONG * 40}"), 4 * 10**6),
    ],
    ids=["a long continued property", "a long command"],
)
def test_a_long_value_loads_quickly(write, load_capped, name, text, length):
    assert load_capped(write(text().encode(), name).name) == f"arguments of [{length}] characters"


def test_imports_end(write, load_capped):
    for n in range(200):
        write(f"import: [{n + 1}.yaml, {n + 1}.yaml]", f"{n}.yaml")
    assert "imports are nested more than 64 levels deep" in load_capped("0.yaml")
    write("import: 0.yaml", "40.yaml")
    assert "the imports form a cycle" in load_capped("0.yaml")


def test_a_large_honest_file_loads(write, setenv):
    setenv(TOKEN="t" * 2000)
    shared = "x-a: &a {command: x, args: [a, b, c]}\ndefaults: {timeout: 5, env: {TOKEN: '${TOKEN}'}}\n"
    assert len(MCPSettings.load(write(shared + clients(2000, "<<: *a"))).clients) == 2000
