"""Keeps credentials from a host, where a server quotes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from di_mcp.context import CallContext
from di_mcp.redaction import redact, redact_data
from di_mcp.tools.sources import ToolSource


@dataclass(frozen=True)
class Mask:
    """Masks the secrets that these sources have for one caller, as strictly as the command line does."""

    sources: Sequence[ToolSource]
    context: CallContext

    def data(self, value: Any) -> Any:
        own = [each for source in self.sources if source.settings for each in source.settings.__secrets__()]
        return self._apply(lambda each: redact_data(each, own), value)

    def message(self, text: str) -> Any:
        return self._apply(redact, text)

    def _apply(self, mask: Callable[[Any], Any], value: Any) -> Any:
        for source in self.sources:
            with source.masking(self.context):
                value = mask(value)
        return value if self.sources else mask(value)


class DefinitionMask(Mask):
    """Leaves a password that is only a word, such as "postgres": it may be part of a name that is needed."""

    def data(self, value: Any) -> Any:
        return self._apply(redact_data, value)
