"""Names for tools and arguments that Python and the frameworks take."""

import keyword
import re
from collections import Counter
from collections.abc import Collection

from pydantic import BaseModel

_LONGEST = 64
_RESERVED_FUNCTIONS = frozenset({"final_answer", "transfer_to_agent"})  # smolagents and Google ADK.
# Frameworks fill in such an argument themselves, or hide it from the model.
_RESERVED_PARAMETERS = frozenset(
    {"args", "cls", "kwargs", "self"}
    | {"agent"}  # Strands.
    | {"input_stream", "tool_context"}  # Google ADK.
    | {"callbacks", "config", "run_manager"}  # LangChain.
    | {"sanitize_inputs_outputs"}  # smolagents.
    | {"Config", *dir(BaseModel)}  # Most make a Pydantic model of the signature.
)


def function_names(names: Collection[str]) -> dict[str, str]:
    return _identifiers(names, _RESERVED_FUNCTIONS, "tool")


def parameter_names(names: Collection[str]) -> dict[str, str]:
    return _identifiers(names, _RESERVED_PARAMETERS, "arg")


def _identifiers(names: Collection[str], reserved: frozenset[str], prefix: str) -> dict[str, str]:
    """Give each name an identifier of its own. A name that is fine stays, whatever the others are."""
    chosen = {name: _identifier(name, reserved, prefix) for name in names}
    taken = {name for name in names if chosen[name] == name}
    clashes: Counter[str] = Counter()
    for name in sorted(chosen.keys() - taken):  # Sorted, so that the server's order changes no name.
        stem = chosen[name]
        while chosen[name] in taken:
            clashes[stem] += 1
            suffix = f"_{clashes[stem] + 1}"
            chosen[name] = stem[: _LONGEST - len(suffix)].rstrip("_") + suffix
        taken.add(chosen[name])
    return chosen


def _identifier(name: str, reserved: frozenset[str], prefix: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name).lstrip("_") or prefix  # Pydantic has no field `_id`.
    if plain[0].isdigit():
        plain = f"{prefix}_{plain}"
    return f"{plain}_" if keyword.iskeyword(plain) or plain in reserved else plain[:_LONGEST]
