r"""Tells a pasted Windows path, such as "C:\temp", from text with escapes, such as "Q:\nWhy?".

`typed` is the text as it stands between its quotes.
"""

import re

# Every load imports this module and few meet a Windows path, so `re` compiles these on first use.
_DRIVE = r"[A-Za-z]:\\(?!\\)"
_ESCAPE = r"\\(r\\n|u[0-9A-Fa-f]{4}|.)"
_USUAL_IN_TEXT = r"""[nt\\/"']|r\\n|u...."""
_NEVER_IN_A_PATH = r'[<>"|?]'
_VALID_IN_JSON = r"""[bfnrt\\/"]|r\\n|u...."""
# An escaped slash or backslash, a line break before a blank or the end, or a colon before a space.
_SIGN_OF_TEXT = r"\\/|\\u005[cC]|\\n(\s|$)|:\s"
_PATH_KEY = r"(?i)(command|cwd|path|dir|directory|folder|(?<!pro)file|home|root)\W*$"
# The first folder's name starts like an escape, and goes on as a word does.
_FOLDERS = r"[A-Za-z]:\\[nt][a-z]{2}[\w ./\\()-]*"
_USUAL_PLACE = r"[CDcd]:\S+|\S+\.\w{2,4}"
# What YAML, which has the most escapes, makes of each.
_ESCAPED = str.maketrans(
    {
        char: f"\\{letter}"
        for char, letter in zip("\0\a\b\t\n\v\f\r\x1b\x85\xa0\u2028\u2029\\", "0abtnvfreN_LP\\", strict=True)
    }
)

AMBIGUOUS = (
    "is read as text with a tab or a line break in it. If it is a Windows path, double each backslash."
)


def is_path(typed: str, key: str = "") -> bool:
    """Tell whether the text can only be a path. `key` is the key or flag before it."""
    if not re.match(_DRIVE, typed) or re.search(_NEVER_IN_A_PATH, typed):
        return False
    escapes = re.findall(_ESCAPE, typed)
    if re.search(_SIGN_OF_TEXT, typed) and all(re.fullmatch(_VALID_IN_JSON, each) for each in escapes):
        return False
    if re.search(_PATH_KEY, key[-20:]) or not all(re.fullmatch(_USUAL_IN_TEXT, each) for each in escapes):
        return True
    return may_be_path(typed) and re.fullmatch(_USUAL_PLACE, typed) is not None


def may_be_path(typed: str) -> bool:
    """Tell whether text that is valid with its escapes would also make sense as a path."""
    return re.fullmatch(_FOLDERS, typed) is not None


def as_typed(value: str) -> str:
    """Return a value that starts like a drive with its escapes written out, and "" for any other."""
    return value.translate(_ESCAPED) if value[1:2] == ":" else ""


def with_backslashes_doubled(typed: str) -> str:
    return re.sub(r"\\\\?", r"\\\\", typed)
