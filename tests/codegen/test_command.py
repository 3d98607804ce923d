import json
from pathlib import Path

from tests.codegen.support import NUMBER, TEXT, generate, record, tool
from tests.support.helpers import cli, journal, stdio, write_config

OUTPUT = Path("app/typed.py")


def run(*options):
    return cli("generate", "--output", OUTPUT, *options)


def serve(*tools, **keys):
    write_config(clients={"shop": stdio(tools=tools, journal="journal") | keys})


def test_the_lock_file_gives_the_same_file_and_starts_no_server():
    def pick(order):
        values = {"enum": order(["a", "b"]), "default": dict(order([("x", 1), ("y", 2)]))}
        fields = dict(order([("z", values), ("y", {"type": order(["string", "integer"])})]))
        return order([tool("pick", record(fields), record(fields)), tool("other")])

    serve(*pick(list))
    assert run().stdout == f"Wrote {OUTPUT} from the servers: 2 tools.\n"
    live = OUTPUT.read_bytes()
    OUTPUT.unlink()

    serve(*pick(lambda items: items[::-1]), tools={"prefix": "store"})
    assert cli("lock").returncode == 0
    Path("journal").unlink()
    assert run().stdout == f"Wrote {OUTPUT} from mcp.lock: 2 tools.\n"
    assert OUTPUT.read_bytes() == live
    assert journal("journal") == []


def test_check_finds_a_missing_or_stale_file_and_writes_nothing():
    serve(tool("pick", record({"a": TEXT})))
    missing = run("--check")
    assert (missing.returncode, OUTPUT.parent.exists()) == (1, False)
    assert "does not exist" in missing.stderr

    run()
    checked_out = OUTPUT.read_bytes().replace(b"\n", b"\r\n")
    OUTPUT.write_bytes(checked_out)
    assert run("--check").returncode == 0

    serve(tool("pick", record({"a": NUMBER})))
    stale = run("--check")
    assert (stale.returncode, OUTPUT.read_bytes()) == (1, checked_out)
    assert "does not match" in stale.stderr

    assert run().returncode == 0
    assert "a: int" in OUTPUT.read_text()
    assert list(OUTPUT.parent.iterdir()) == [OUTPUT]


def test_a_file_of_the_user_is_never_replaced():
    serve(tool("pick"))
    OUTPUT.parent.mkdir()
    OUTPUT.write_text("mine = 1\n")
    done = run()
    assert (done.returncode, OUTPUT.read_text()) == (2, "mine = 1\n")
    assert "was not written by `di-mcp generate`" in done.stderr


def test_nothing_is_written_if_a_server_fails():
    write_config(clients={"shop": stdio(), "down": {"command": "no-such-program"}})
    done = run()
    assert (done.returncode, OUTPUT.exists()) == (1, False)
    assert "'down'" in done.stderr


def test_no_reference_is_fetched_and_no_secret_is_written(web, tmp_path):
    server = web()
    elsewhere = tmp_path / "other.json"
    elsewhere.write_text(json.dumps(NUMBER))
    fields = {
        "a": {"$ref": server.url},
        "b": {"$ref": elsewhere.as_uri()},
        "c": {"$ref": elsewhere.name},
        "d": {"enum": ["hunter2-secret"], "default": "hunter2-secret"},
    }
    shop = stdio(tools=[tool("pick", record(fields))]) | {"env": {"API_TOKEN": "hunter2-secret"}}
    source = Path(generate(tmp_path, {"shop": shop}, "references").__file__).read_text()
    assert "a: Any, b: Any, c: Any, d: str," in " ".join(source.split())
    assert "hunter2" not in source
    assert server.exchanges == []
