"""Forgiving access to JSON of unknown shape."""

from typing import Any

import orjson

Body = dict[str, Any]


def as_dict(value: Any) -> dict[str, Any]:
    """Return `value` if it is an object, otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def dicts(value: Any) -> list[dict[str, Any]]:
    """Return the objects in `value` if it is a list, otherwise none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str | None:
    """Return `value` if it is a string with something in it."""
    return value if isinstance(value, str) and value else None


def parsed(value: Any) -> Any:
    """Return the JSON held in a string; anything else comes back as it is."""
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        return value


def words(text: str) -> frozenset[str]:
    """Return the names in a space-separated list."""
    return frozenset(text.split())


def first_dict(value: Any) -> dict[str, Any]:
    """Return the first item of a list if it is an object, otherwise an empty one."""
    return as_dict(value[0]) if isinstance(value, list) and value else {}
