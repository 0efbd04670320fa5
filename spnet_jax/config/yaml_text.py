"""YAML whose scalars stay text, so that the schema reads each one by its key's type.

YAML's own guesses would turn a class called `no` into False and `2e-4` into a string.
"""

import re
from typing import Any

import yaml

from spnet_jax.errors import UserError


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), ["~", "n", "N", ""])
_Loader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)


def parse_yaml(text: str, where: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        line = f", line {mark.line + 1}" if mark else ""
        raise UserError(
            f"Bad YAML in {where}{line}: {problem}. Indent with spaces, give each key once, "
            "and put quotes around a pattern that starts with '{'."
        ) from error
