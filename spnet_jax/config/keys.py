"""The schema as a flat table of dotted keys."""

import difflib
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_args

from pydantic.fields import FieldInfo

from spnet_jax.config.schema import Config, Section
from spnet_jax.errors import UserError


@cache
def fields(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    found = {}
    for name, field in section.model_fields.items():
        found[prefix + name] = field
        if inner := section_of(field):
            found |= fields(inner, f"{prefix}{name}.")
    return found


def section_of(field: FieldInfo) -> type[Section] | None:
    options = get_args(field.annotation) or (field.annotation,)
    return next((kind for kind in options if type(kind) is type(Section) and issubclass(kind, Section)), None)


def field_of(key: str, where: object) -> FieldInfo:
    if key not in fields():
        same_leaf = [known for known in fields() if known.endswith("." + key.rpartition(".")[2])]
        nearest = difflib.get_close_matches(key, same_leaf or fields(), n=1, cutoff=0)[0]
        raise UserError(f"Unknown key '{key}' in {where}. Did you mean '{nearest}'?")
    return fields()[key]


def flatten(tree: Mapping[str, Any], where: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each key with its value, in order. A section comes before its keys, with an empty mapping."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if section_of(field_of(key, where)) and isinstance(value, Mapping):
            yield key, {}
            yield from flatten(value, where, key + ".")
        else:
            yield key, value
