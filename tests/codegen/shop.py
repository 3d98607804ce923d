"""A server's tools, from the usual to the odd."""

from tests.codegen.support import NUMBER, TEXT, record, tool


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def array(items):
    return {"type": "array", "items": items}


def chain(step, length):
    """Definitions that each refer to the next."""
    return {f"d{index}": step(ref(f"d{index + 1}")) for index in range(length)}


LINE = record({"sku": TEXT}, {"count": NUMBER}, description="One line of an order.")
ORDER = record(
    {"lines": array(LINE), "speed": {"enum": ["slow", "fast"], "description": "How soon."}},
    {
        "note": {"anyOf": [TEXT, {"type": "null"}]},
        "gift": {"type": "boolean", "default": False},
        "ship-to": record({"zip-code": TEXT}, {"class": NUMBER}),
    },
)
TREE = record(
    {"root": ref("Node")},
    **{"$defs": {"Node": {"oneOf": [record({"leaf": NUMBER}), record({"children": array(ref("Node"))})]}}},
)
MERGED = {"allOf": [ref("a~1b"), record({"b": NUMBER})], "$defs": {"a/b": record({"a": TEXT})}}
EITHER = {"oneOf": [record({"kind": {"const": "a"}, "x": NUMBER}), record({"kind": {"const": "b"}})]}
ODD_KEYS = ["self", "class", "a-b", "a_b", "a b", "__init__", "_context", "context", "timeout", "meta"]
ODD_KEYS += ["ﬁle", "file", "2fa", "", "str", "list", "json", "model_config", "register", "größe", "UNSET"]
ODD_NAMES = record(dict.fromkeys(ODD_KEYS, TEXT), {"tags": array(TEXT), "ShopOddResult": NUMBER})
ODD_SCHEMAS = record(
    optional={
        "anything": True,
        "never": False,
        "loop": ref("loop"),
        "nested": ref("nested"),
        "doubling": ref("d0"),
        "dangling": ref("nowhere"),
        "again": {"$ref": "#"},
        "garbage": {"type": [{}], "properties": 3, "required": "x", "enum": {}, "anyOf": 1, "$ref": []},
        "mixed": {"enum": [1, True, None, 1.5, "a", [], 2**70]},
        "pair": {"type": "array", "prefixItems": [TEXT, NUMBER], "items": False},
        "counts": {"type": "object", "additionalProperties": NUMBER},
        "maybe": {"type": "string", "nullable": True},
        "custom": {"type": "string", "customTypePath": "absent.Type", "x-python-type": "absent.Type"},
    },
    **{
        "$defs": {
            "loop": {"allOf": [ref("loop"), ref("loop")]},
            "nested": {"anyOf": [TEXT, array(ref("nested"))]},
            **chain(
                lambda next_: {"anyOf": [array(next_), {"type": "object", "additionalProperties": next_}]}, 40
            ),
        }
    },
)
DEEP = ref("d0") | {"$defs": chain(lambda next_: record(optional={"next": next_}), 250)}

TOOLS = [
    tool("place-order", ORDER, description="Place an order.\n\n    It ships soon."),
    tool("order", ORDER, ORDER),
    tool("tree", TREE, TREE),
    tool("merged", MERGED, MERGED),
    tool("either", EITHER, EITHER),
    tool("odd", ODD_NAMES, ODD_NAMES),
    tool("odd_wire", ODD_NAMES),
    tool("schemas", ODD_SCHEMAS, ODD_SCHEMAS),
    tool("deep", DEEP, DEEP),
    tool("raw", record({"result": True}), array(LINE)),
    tool("meta", record(optional={})),
    tool("hang"),
    tool("fail"),
    tool("free", {"type": "object"}),
    *map(tool, ["list", "import", "__init__", "_call", "get.x", "get_x", "ToolResult", "ShopTools"]),
]
