import pytest

from di_mcp.config import MCPSettings
from di_mcp.errors import ConfigError
from tests.support.helpers import run_python

SAME_CLIENT = {
    "mcp.yaml": """\
x-shared: &shared {command: 'C:\\tools\\new.exe'}
clients:
  café:
    <<: *shared
    env: {A: no, B: 1.10, C: 010, D: true, E: 5}
""",
    "mcp.json": """\
// a comment with "quotes" and /* a glob
{"clients": {"café": {"command": "C:\\tools\\new.exe", /* here, too */
  "env": {"A": "no", "B": 1.10, "C": "010", "D": true, "E": 5, // last
  },},},}
""",
    "mcp.toml": """\
[clients."café"]
command = 'C:\\tools\\new.exe'
env = {A = "no", B = 1.10, C = "010", D = true, E = 5}
""",
    ".env": """\
DI_MCP_CLIENTS={"café": {"env": {"A": "no", "B": 1.10, "D": true, "E": 5}}}
export DI_MCP_CLIENTS__CAFE__COMMAND="C:\\tools\\new.exe"
DI_MCP_CLIENTS__CAFE__ENV__C = 010 # a comment
""",
}


@pytest.mark.parametrize("name", SAME_CLIENT)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_the_same_however_they_were_saved(write, name, encoding, newline):
    write(SAME_CLIENT[name].replace("\n", newline).encode(encoding), name)
    client = MCPSettings.load().clients["café"]
    assert client.command == "C:\\tools\\new.exe"
    assert client.child_environment() == {"A": "no", "B": "1.10", "C": "010", "D": "true", "E": "5"}


def test_static_metadata_keeps_json_types(write):
    write(
        "clients: {a: {command: x, meta: {static: {n: 1, s: '1', v: 1.10, no: no, a: [{ok: true}, null]}}}}"
    )
    static = MCPSettings.load().clients["a"].meta.static
    assert static == {"n": 1, "s": "1", "v": "1.10", "no": "no", "a": [{"ok": True}, None]}


BOMB = "x-0: &0 [a, a]\n" + "".join(f"x-{n}: &{n} [{f'*{n - 1}, ' * 9}]\n" for n in range(1, 12))
REFUSED = {
    "yaml twice": ("mcp.yaml", "clients:\n  a: {}\n  a: {}", "mcp.yaml:3: the key 'a' is given twice"),
    "json twice": (
        "mcp.json",
        '{"watch": true,\n"watch": true}',
        "mcp.json:2: the key 'watch' is given twice",
    ),
    "toml twice": (
        "mcp.toml",
        "watch = true\nwatch = true\n",
        "mcp.toml:2: TOML syntax error: A key is given twice",
    ),
    "dotenv twice": (".env", "DI_MCP_WATCH=1\n\nDI_MCP_WATCH=0", ".env:3: DI_MCP_WATCH is given twice"),
    "yaml syntax": ("mcp.yaml", "a: b\nc: d: hunter2", "mcp.yaml:2: YAML syntax error"),
    "json syntax": ("mcp.json", '{\n"a": hunter2}', "mcp.json:2: JSON syntax error"),
    "toml syntax": ("mcp.toml", "\n#\na = hunter2", "mcp.toml:2: TOML syntax error"),
    "dotenv syntax": (".env", 'DI_MCP_WATCH="hunter2', ".env:1: is not NAME=value"),
    "tag": ("mcp.yaml", "watch: !!python/name:os.system", "tags are not supported"),
    "fence": ("mcp.json", "```json\n{}\n```", "Remove the lines with ```"),
    "no-break space": ("mcp.toml", "watch\u00a0= true", "no-break spaces"),
    "list": ("mcp.yaml", "- a", "must hold a mapping"),
    "latin-1": ("mcp.yaml", b"a: b\nc: hunter2\xe9", "mcp.yaml:2: is not UTF-8"),
    "escapes": ("mcp.yaml", 'clients: {a: {command: "C:\\temp"}}', "single quotes"),
    "empty client": ("mcp.yaml", "clients:\n  a:\n", "mcp.yaml:2: clients.a: is empty"),
    "large": ("mcp.yaml", "#" * (5 * 2**20 + 1), "larger than 5 MiB"),
    "bomb": ("mcp.yaml", BOMB, "aliases expand"),
    "deep yaml": ("mcp.yaml", "a: " + "[" * 100_000, "nested more than 64"),
    "deep json": ("mcp.json", "[" * 100_000, "nested more than 64"),
    "deep toml": ("mcp.toml", "a = " + "[" * 100_000, "nested more than 64"),
    "deep toml key": ("mcp.toml", "a." * 100_000 + "a = 1", "nested more than 64"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_refused_without_being_quoted(write, refusal, case):
    name, text, message = REFUSED[case]
    write(text, name)
    assert message in refusal()
    assert "hunter2" not in refusal()


def test_every_problem_is_reported_at_once_with_its_place(write, setenv, refusal):
    write("""
        defaults:
          timeout: soon
        clients:
          a:
            comand: x
          b:
            url: ${NOT_SET}
        toolsets:
          t: {clients: [bb]}
    """)
    write('[clients.c]\ncommand = "x"\n\n[clients.c.tools]\nread_only = "maybe"', "more.toml")
    write('{"clients": {\n"d": {"command": "x",\n"protocol": "2025-06-19"}}}', "more.json")
    setenv(DI_MCP_WACH="1")
    message = refusal("mcp.yaml", "more.toml", "more.json")
    assert message.startswith("7 problems")
    for part in (
        "mcp.yaml:2: defaults.timeout: must be",
        "mcp.yaml:5: clients.a.comand: unknown key. Did you mean 'command'?",
        "mcp.yaml:7: clients.b.url: the variable NOT_SET is not set",
        "mcp.yaml:9: toolsets.t.clients: no client is called 'bb'. Did you mean 'b'?",
        "more.toml:5: clients.c.tools.read_only: must be true or false",
        "more.json:3: clients.d.protocol: must be",
        "DI_MCP_WACH: unknown variable. Did you mean DI_MCP_WATCH?",
    ):
        assert part in message


def test_an_empty_file_is_pointed_out(write, caplog):
    write("# nothing yet")
    assert MCPSettings.load().clients == {}
    assert "mcp.yaml is empty" in caplog.text


def test_an_error_about_one_client_names_it(write):
    write("clients: {a: {url: nowhere}}")
    with pytest.raises(ConfigError) as caught:
        MCPSettings.load()
    assert caught.value.client == "a"
    assert "https://" in caught.value.fix


def test_a_missing_server_hides_no_other_problem_of_its_client(write, refusal):
    message = refusal(write("clients: {a: {timeout: soon}}"))
    assert "2 problems" in message
    assert "clients.a: needs one of" in message
    assert "clients.a.timeout: must be" in message


@pytest.mark.parametrize("names", ["a, b", '["a", "b"]'])
def test_a_toolsets_clients_may_be_one_text(write, setenv, refusal, names):
    write("clients: {a: {command: x}, b: {command: x}}\ntoolsets: {t: {clients: '${NAMES}'}}")
    setenv(NAMES=names)
    assert MCPSettings.load().toolsets["t"].clients == ("a", "b")
    setenv(NAMES=names.replace("b", "c"))
    assert "no client is called 'c'" in refusal()


@pytest.mark.parametrize(
    ("name", "text", "profile"),
    [
        ("mcp.yaml", "clients: {a: {command: '${file:LONG:-x}'}}", ""),
        ("mcp.yaml", "clients: {a: {command: x}}", "LONG"),
        ("x.json", '{"mcpServers": {"a": {"command": "x"}}, "policyPaths": ["LONG"]}', ""),
        ("application.properties", "spring.ai.mcp.client.stdio.servers-configuration=LONG", ""),
    ],
)
@pytest.mark.posix
def test_a_file_that_cannot_be_looked_for_is_a_config_error(write, refusal, name, text, profile):
    too_long = "x" * 300
    path = write(text.replace("LONG", too_long), name)
    assert "cannot be read: File name too long." in refusal(path, profile=profile.replace("LONG", too_long))


def test_our_own_yaml_imports_no_other_format_dialect_or_report(write):
    write("clients: {a: {command: x}}")
    code = """
    import sys
    from di_mcp.config import MCPSettings

    MCPSettings.load()
    unwanted = ("formats.jsonc", "formats.toml", "formats.properties", "sources.dialects", "config.report")
    print([name for name in sys.modules if name.endswith(unwanted)])
    """
    assert run_python(code).stdout == "[]\n"
