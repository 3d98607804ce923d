"""The docstrings from which docs/api.md is built."""

import ast
import importlib
import inspect
from functools import reduce

import docstring_parser

from tests.test_public_api import MODULES, public_api


def resolve(name):
    module = max((each for each in MODULES if name.startswith(f"{each}.")), key=len)
    return reduce(getattr, name.removeprefix(f"{module}.").split("."), importlib.import_module(module))


def docstrings(name):
    """A class describes its constructor, a base class its part of that, and an async twin a blocking one."""
    for each in {name, name.replace(".Sync", ".").removesuffix("_sync")}:
        owner, _, member = each.rpartition(".")
        described = resolve(owner).__mro__ if member == "__init__" else [resolve(each)]
        yield from (inspect.getdoc(one) or "" for one in described)


def undescribed(line):
    name, _, signature = line.removeprefix("async ").partition("(")
    if name.startswith("class ") or name.endswith("exit__") or not signature:
        return []
    tree = ast.parse(f"def f({signature.replace('<factory>', '...')}: pass")
    arguments = {each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)} - {"self", "cls"}
    if not arguments:
        return []
    parsed = (docstring_parser.parse(text, docstring_parser.Style.GOOGLE) for text in docstrings(name))
    described = {entry.arg_name.lstrip("*") for each in parsed for entry in each.params if entry.description}
    return [f"{name}: {argument}" for argument in sorted(arguments - described)]


def test_each_argument_of_the_public_api_is_described():
    assert [missing for line in public_api() for missing in undescribed(line)] == []
