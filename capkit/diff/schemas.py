"""What a gateway did to a JSON Schema, in keywords alone: the names of its properties are the user's."""

from collections.abc import Iterator
from typing import Any

import orjson

from capkit.apis.values import words

_COMMENTS = words("$comment $schema $id title $defs definitions")
_UNORDERED = words("required enum type")
_KEYWORDS = _UNORDERED | words(
    "properties additionalProperties items prefixItems anyOf oneOf allOf not const default description examples format "
    "pattern minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems "
    "uniqueItems minProperties maxProperties patternProperties propertyNames nullable $ref"
)
_EMPTY: tuple[Any, ...] = (None, [], {})


def schema_changes(sent: Any, arrived: Any) -> list[str]:
    """Such as "minLength lost". Comments, empty keywords and inlined references change nothing."""
    if orjson.dumps(sent) == orjson.dumps(arrived):
        return []
    compared: set[tuple[int, int]] = set()  # references may form cycles, or be shared many times over
    changes: dict[str, None] = {}
    pending = [("schema", sent, arrived)]
    while pending:
        keyword, one, other = pending.pop()
        if type(one) is type(other) is dict:
            if (id(one), id(other)) not in compared:
                compared.add((id(one), id(other)))
                changes |= dict.fromkeys(_members(_plain(one, sent), _plain(other, arrived), pending))
        elif type(one) is type(other) is list and keyword in _UNORDERED:
            changes |= {f"{keyword} changed": None} if sorted(map(repr, one)) != sorted(map(repr, other)) else {}
        elif type(one) is type(other) is list and len(one) == len(other):
            pending += [(keyword, *items) for items in zip(one, other, strict=True)]
        elif one != other:
            changes[f"{keyword} changed"] = None
    return list(changes)


def _members(one: dict[str, Any], other: dict[str, Any], pending: list[tuple[str, Any, Any]]) -> Iterator[str]:
    """The keywords that only one side has. Those that both have are left in `pending`."""
    for keyword in [name for name in one | other if name not in _COMMENTS]:
        value, twin, shown = one.get(keyword), other.get(keyword), keyword if keyword in _KEYWORDS else "a keyword"
        if value in _EMPTY or twin in _EMPTY:
            yield from [f"{shown} {'lost' if twin in _EMPTY else 'added'}"] * (
                value not in _EMPTY or twin not in _EMPTY
            )
        elif keyword == "properties" and type(value) is type(twin) is dict:
            if list(value) != list(twin):  # a model writes them in their order
                yield f"properties {'reordered' if value.keys() == twin.keys() else 'changed'}"
            pending += [("a property", value[name], twin[name]) for name in value if name in twin]
        else:
            pending.append((shown, value, twin))


def _plain(node: dict[str, Any], root: Any) -> dict[str, Any]:
    """One spelling for a constant, for a choice of one, and for a type that may be null."""
    node = dict(_resolved(node, root))
    if "const" in node and "enum" not in node:
        node["enum"] = [node.pop("const")]
    if type(choices := node.get("anyOf")) is list:
        others = [choice for choice in choices if choice != {"type": "null"}]
        if len(others) == 1 and type(only := others[0]) is dict and "type" in only and node.keys().isdisjoint(only):
            kinds = only["type"] if type(only["type"]) is list else [only["type"]]
            node |= only | {"anyOf": None} | ({"type": [*kinds, "null"]} if len(choices) > 1 else {})
    return node


def _resolved(node: dict[str, Any], root: Any) -> dict[str, Any]:
    """A schema with its local reference filled in."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return node
    target = root
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    return target | {key: item for key, item in node.items() if key != "$ref"} if isinstance(target, dict) else node
