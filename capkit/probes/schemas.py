"""Whether a JSON Schema still tells a model the same thing."""

from typing import Any

import orjson

_COMMENTS = frozenset({"$comment", "$schema", "$id", "title", "$defs", "definitions"})
_UNORDERED = frozenset({"required", "enum", "type"})


def same_schema(sent: Any, arrived: Any) -> bool:
    """Every constraint kept, and properties in their order. Comments, additions and inlined references are harmless."""
    if orjson.dumps(sent) == orjson.dumps(arrived):
        return True
    compared: set[tuple[int, int]] = set()  # references may form cycles, or be shared many times over
    pending = [(sent, arrived)]
    while pending:
        one, other = pending.pop()
        if isinstance(one, dict | list):
            if type(one) is not type(other):
                return False
            if (id(one), id(other)) in compared:
                continue
            compared.add((id(one), id(other)))
            pairs = _members(_resolved(one, sent), _resolved(other, arrived))
            if pairs is None:
                return False
            pending += pairs
        elif one != other:
            return False
    return True


def property_names(schema: Any) -> list[str]:
    """The names at the top of a schema, in the order that a model writes them."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return list(properties) if isinstance(properties, dict) else []


def _members(one: Any, other: Any) -> list[tuple[Any, Any]] | None:
    """The parts of two schemas that must agree in turn, or None if something is already missing."""
    if isinstance(one, list):
        return list(zip(one, other, strict=True)) if len(one) == len(other) else None
    pairs: list[tuple[Any, Any]] = []
    for keyword, value in one.items():
        found = other.get(keyword)
        if keyword in _COMMENTS or (found is None and value in (None, [], {})):
            continue
        if keyword == "properties" and isinstance(value, dict) and isinstance(found, dict):
            if list(value) != [name for name in found if name in value]:
                return None
            pairs += [(value[name], found[name]) for name in value]
        elif keyword in _UNORDERED and isinstance(value, list) and isinstance(found, list):
            if sorted(map(repr, value)) != sorted(map(repr, found)):
                return None
        else:
            pairs.append((value, found))
    return pairs


def _resolved(node: Any, root: Any) -> Any:
    """A schema with its local reference filled in."""
    reference = node.get("$ref") if isinstance(node, dict) else None
    if not isinstance(reference, str) or not reference.startswith("#"):
        return node
    target = root
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    return target | {key: item for key, item in node.items() if key != "$ref"} if isinstance(target, dict) else node
