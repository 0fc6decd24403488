"""The YAML of case files, for reading and for writing: libyaml, for its speed, with the scalars of YAML 1.2.

PyYAML by itself speaks YAML 1.1. Here `1e-5` is a number, `010` is ten and `no` is a word.
"""

import re
from collections.abc import Hashable
from typing import Any, ClassVar

import yaml

_SCALARS = {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": r"[-+]?[0-9][0-9_]{0,40}",
    "float": r"[-+]?((\.[0-9]+|[0-9]+(\.[0-9]*)?)(e[-+]?[0-9]+)?|\.inf)|\.nan",
    "merge": r"<<",
}


class RepeatedKey(yaml.YAMLError):
    def __init__(self, key: yaml.ScalarNode) -> None:
        super().__init__(f"{key.value}: this key appears twice; remove or rename one")
        self.key = key


class Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise RepeatedKey(key)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either version of YAML would take for something else."""


for _tag, _pattern in _SCALARS.items():
    for _side in (Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z", re.I), None)
Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def load(text: str | bytes) -> Any:
    return yaml.load(text, Loader)


def dump(value: Any, width: int) -> str:
    """As a document, with the innermost lists and mappings each on one line."""
    return yaml.dump(value, Dumper=_Dumper, default_flow_style=None, sort_keys=False, allow_unicode=True, width=width)


def dump_inline(value: Any) -> str:
    """On one line, to stand after a key."""
    text = yaml.dump(value, Dumper=_Dumper, default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**20)
    return text.removesuffix("...\n").strip()
