"""What each key holds, read from the models' annotations.

Merging, overrides, variables and relative paths all follow these shapes, so a new field needs no code there.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

_Kind = Literal["model", "map", "list", "path", "secret", "template", "header", "json", "scalar"]


class Shape(NamedTuple):
    """The kind of value that a key holds, with the shapes of its fields or items."""

    kind: _Kind
    fields: Mapping[str, "Shape"] = {}
    item: "Shape | None" = None
    holds_templates: bool = False  # JSON whose texts may hold `${context:key}`

    def child(self, key: str | int) -> "Shape":
        if self.kind == "json":
            return self
        return self.item or self.fields.get(str(key), SCALAR)

    def at(self, path: Iterable[str | int]) -> "Shape":
        for key in path:
            self = self.child(key)
        return self

    @property
    def takes_context(self) -> bool:
        return self.holds_templates or self.kind in {"template", "header"}

    @property
    def holds_headers(self) -> bool:
        return self.item is not None and self.item.kind == "header"


SCALAR = Shape("scalar")


@cache
def shape_of(model: type[BaseModel]) -> Shape:
    fields = model.model_fields.items()
    return Shape("model", {field.alias or name: _shape_of_field(field) for name, field in fields})


def _shape_of_field(field: FieldInfo) -> Shape:
    declared = next((each for each in field.metadata if isinstance(each, Shape)), None)
    return declared or _shape(field.annotation)


def _shape(annotation: Any) -> Shape:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return _shape(next(argument for argument in arguments if argument is not NoneType))
    if origin is dict:
        item = arguments[1]
        is_any = (get_args(item)[0] if get_origin(item) is Annotated else item) is Any
        return Shape("map", item=Shape("json") if is_any else _shape(item))
    if origin in (tuple, list):
        return Shape("list", item=_shape(arguments[0]))
    if not isinstance(annotation, type):
        return SCALAR
    if issubclass(annotation, BaseModel):
        return shape_of(annotation)
    if issubclass(annotation, SecretStr):
        return Shape(getattr(annotation, "kind", "secret"))
    return Shape("path") if issubclass(annotation, Path) else SCALAR
