"""A seeded property test: whatever a server says, the file has the same few constructs, and works."""

import ast
import doctest
import inspect
import io
import os
import random
import tokenize
from pathlib import Path

import pytest

from tests.codegen.support import TEXT, assert_mypy_accepts, generate, load, methods, record, tool
from tests.support.helpers import cli, stdio

SEED = int(os.environ.get("CODEGEN_SEED", "1"))
PIECES = [
    *(
        '"',
        '""',
        '"""',
        "'",
        "'''",
        "\\",
        '\\"',
        "\\N{",
        "\\x",
        "{",
        "}",
        "{canary()}",
        "[",
        "]",
        "|",
        ",",
        "#",
    ),
    *(
        "\n",
        "\r",
        "\r\n",
        "\t",
        "\f",
        "\0",
        "\x1b",
        "\x85",
        "\u2028",
        "\u202e",
        "\ufeff",
        "\u200d",
        "\u0301",
        " ",
    ),
    *("canary()", '"+canary()+"', '"""\ncanary()\n"""', "\nimport canary\n", "):\n canary()", "=canary()"),
    *("\n>>> canary()\n", "\n# mypy: ignore-errors\n", "# type: ignore", "# coding: utf-7", "+ACI-"),
    *("self", "class", "None", "list", "str", "dict", "float", "Any", "Field", "builtins", "copy", "_Model"),
    *(
        "_",
        "__",
        "__class__",
        "_timeout",
        "_result",
        "ﬁ",
        "fi",
        "ｓelf",
        "ª",
        "ß",
        "ǆ",
        "名",
        "😀",
        "1",
        "-",
        "a",
    ),
]
CONSTRUCTS = (
    *(ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef, ast.arguments, ast.arg, ast.Return, ast.Await),
    *(ast.Assign, ast.AnnAssign, ast.Expr, ast.Call, ast.keyword, ast.Attribute, ast.Name, ast.Constant),
    *(ast.Dict, ast.Subscript, ast.Tuple, ast.BinOp, ast.BitOr, ast.BoolOp, ast.Or, ast.Load, ast.Store),
)


class Hostile(random.Random):
    def text(self):
        return "".join(self.choices(PIECES, k=self.choice([1, 1, 2, 3, 6])))

    def schema(self, depth):
        prose = {key: self.text() for key in ("description", "title", "default")}
        return (
            prose
            | self.choice(
                [
                    lambda: TEXT,
                    lambda: {"enum": [self.text(), self.text()]},
                    lambda: {"const": self.text()},
                    lambda: {"type": self.text(), "x-python-type": self.text()},
                    lambda: {"$ref": self.choice(["#", "#/$defs/" + self.text(), self.text()])},
                    lambda: {"type": "array", "items": self.schema(depth + 1)},
                    lambda: {"anyOf": [self.schema(depth + 1), self.schema(depth + 1)]},
                    lambda: record(optional=self.fields(depth + 1)),
                ][: 8 if depth < 2 else 5]
            )()
        )

    def fields(self, depth):
        return {self.text(): self.schema(depth) for _ in range(3)}

    def tool(self, name):
        required = {self.text(): TEXT for _ in range(3)}
        optional = {key: value for key, value in self.fields(0).items() if key not in required}
        schema = record(required, optional)
        outputs = schema | {"description": self.text()} if self.random() < 0.7 else None
        return tool(name, schema, outputs, description=self.text() + self.text())


@pytest.fixture(scope="module")
def servers():
    hostile = Hostile(SEED)
    names = [dict.fromkeys(hostile.text() for _ in range(20)) for _ in range(4)]
    return {f"s{index}": [hostile.tool(name) for name in each] for index, each in enumerate(names)}


@pytest.fixture(scope="module")
def typed(servers, tmp_path_factory):
    clients = {name: stdio(tools=tools) for name, tools in servers.items()}
    return generate(tmp_path_factory.mktemp("hostile"), clients, "hostile")


def test_no_text_becomes_code(typed):
    source = Path(typed.__file__).read_text(encoding="utf-8")
    body = ast.parse(source).body
    prelude_ends = next(at for at, node in enumerate(body) if getattr(node, "name", "") == "_given")
    generated = body[prelude_ends + 1 :]
    nodes = [node for statement in generated for node in ast.walk(statement)]
    assert [node for node in nodes if not isinstance(node, CONSTRUCTS)] == []
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    assert called == {"self._call", "self._fit", "Field", "TypedDict"}
    assert all(isinstance(node.value, ast.Constant) for node in nodes if isinstance(node, ast.Expr))

    comments = [
        each
        for each in tokenize.generate_tokens(io.StringIO(source).readline)
        if each.type == tokenize.COMMENT
    ]
    assert comments[-1].start[0] < generated[0].lineno
    assert "\n# mypy:" not in source
    assert source.replace("\n", "").isprintable()
    assert not any(test.examples for test in doctest.DocTestFinder().find(typed))
    assert "canary()" in source


def test_every_name_comes_back_on_the_wire(servers, typed, make):
    for client, tools in servers.items():
        container = make({client: stdio(tools=tools)})
        heard = []
        container.events().tool_called.connect(
            lambda _, result, to=heard, **__: to.append(result), weak=False
        )
        instance = getattr(typed, f"Sync{client.upper()}Tools")(container.sync_tools())
        for method in methods(type(instance)).values():
            _, *parameters = inspect.signature(method).parameters.values()
            result = method(
                instance, **{each.name: each.name for each in parameters if each.default is each.empty}
            )
            assert result is heard[-1] or result.model_dump(exclude_unset=True) == heard[-1].data
        assert {result.text: set(result.data) for result in heard} == {
            each["name"]: set(each["inputSchema"]["required"]) for each in tools
        }


def test_mypy_accepts_it(typed):
    assert_mypy_accepts(typed.__file__)


def test_a_lock_file_may_hold_text_that_is_not_unicode(tmp_path):
    odd = "a\\ud800"
    schema = f'{{"properties": {{"{odd}": {{}}, "b": {{"enum": ["{odd}"], "description": "{odd}"}}}}}}'
    entry = f'{{"name": "x", "input_schema": {schema}, "output_schema": {schema}}}'
    Path("mcp.lock").write_text(f'{{"version": 1, "clients": {{"1\\"\\n": {{"tools": {{"x": {entry}}}}}}}}}')
    Path("mcp.yaml").write_text("clients: {}")
    done = cli("generate", "--output", "surrogates.py")
    assert done.returncode == 0, done.stderr
    assert load(tmp_path / "surrogates.py").N1XResult.model_validate({"b": "c"}).b == "c"
