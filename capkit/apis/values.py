"""Forgiving access to JSON of unknown shape, and ways to build it up from a stream's pieces."""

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


def merged(body: Body, extra: Body) -> Body:
    """A copy with more fields, in which objects are merged and anything else is replaced."""
    if not extra:
        return body
    return body | {
        key: merged(body[key], value) if isinstance(value, dict) and isinstance(body.get(key), dict) else value
        for key, value in extra.items()
    }


def words(text: str) -> frozenset[str]:
    """Return the names in a space-separated list."""
    return frozenset(text.split())


def first_dict(value: Any) -> dict[str, Any]:
    """Return the first item of a list if it is an object, otherwise an empty one."""
    return as_dict(value[0]) if isinstance(value, list) and value else {}


class Pieces(list[str]):
    """A string still arriving. Joining it once at the end keeps long streams linear."""


def append_text(target: dict[str, Any], key: str, text: str) -> None:
    """Add to the string at `target[key]`."""
    held = target.get(key)
    if isinstance(held, Pieces):
        held.append(text)
    else:
        target[key] = Pieces((held, text)) if isinstance(held, str) and held else Pieces((text,))


def joined(value: Any) -> Any:
    """Return `value` with all its pieces joined into strings."""
    kind = type(value)
    if kind is dict:
        return {key: joined(item) for key, item in value.items()}
    if kind is list:
        return [joined(item) for item in value]
    return "".join(value) if kind is Pieces else value


def overwrite(target: dict[str, Any], update: dict[str, Any], skip: tuple[str, ...] = ()) -> None:
    """Apply a cumulative update: later values replace earlier ones, but a null or an empty string erases nothing."""
    for key, value in update.items():
        if key in skip:
            continue
        if value is None or value == "":
            target.setdefault(key, value)
        elif isinstance(value, dict) and isinstance(target.get(key), dict):
            overwrite(target[key], value)
        else:
            target[key] = value


def list_at(target: dict[str, Any], key: str) -> list[Any]:
    """Return the list at `target[key]`, putting one there if needed."""
    if type(target.get(key)) is not list:
        target[key] = []
    held: list[Any] = target[key]
    return held


def index_of(item: dict[str, Any], key: str, default: int) -> int:
    """Return an event's index, or `default` where it has none."""
    index = item.get(key)
    return index if isinstance(index, int) else default
