"""What the four stream assemblers share."""

from typing import Any

Event = tuple[dict[str, Any], int]  # the event's JSON, and the offset at which it ends
Assembled = tuple[dict[str, Any], bool, list[int]]  # the body, whether it has its ending, and the content offsets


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
