"""What the converters share. They note a dropped field in `lost` as a dotted path, such as `messages[].name`."""

import re
from collections.abc import Collection
from typing import Any

from capkit.errors import CapkitError

Json = dict[str, Any]

MARKER = ("cache_control",)
SAMPLING = ("temperature", "top_p", "top_k")
# Chat requires these two names and Messages has none, so they are made up one way and recognised the other.
SCHEMA_NAME = "response"
FILE_NAME = "document.pdf"

_API_WORD = re.compile(r"[A-Za-z_]{1,40}(\d{1,2})?(_\d{8})?")


class Untranslatable(CapkitError):
    """The request cannot be put to the other API without changing what it asks."""

    def __init__(self, reason: str) -> None:
        super().__init__(f'{reason}; give the row a body for that route under "requests"')
        self.reason = reason


def no_spelling(what: str, kind: object) -> Untranslatable:
    """The refusal for a block, tool or role that the target lacks."""
    return Untranslatable(f"{what} of type {_api_word(kind)} has no common spelling in the route's API")


def refuse_fields(request: Json, names: Collection[str]) -> None:
    """Refuse a request that uses one of these fields, or asks for several answers."""
    for name in names:
        if request.get(name) not in (None, []):
            raise Untranslatable(f"{name} has no common spelling in the route's API")
    if request.get("n") not in (None, 1):
        raise Untranslatable("the route's API gives one answer a call, and n asks for more")


def pick(source: Json, names: Collection[str]) -> Json:
    """The named fields that are set."""
    return {name: source[name] for name in names if source.get(name) is not None}


def note_others(source: Json, handled: Collection[str], path: str, lost: set[str]) -> None:
    """List every field of `source` that is set and was not handled."""
    for name, value in source.items():
        if name not in handled and value is not None and value != []:
            lost.add(f"{path}.{_api_word(name)}".lstrip("."))


def as_parts(content: Any) -> list[Json]:
    """Message content as a list of blocks; empty text gives none, since Messages rejects an empty block."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content or ())


def mark_last(blocks: list[Json], message: Json) -> list[Json]:
    """Move a Chat message's own cache marker to the block that ends it."""
    if not blocks or message.get("cache_control") is None:
        return blocks
    return [*blocks[:-1], pick(message, MARKER) | blocks[-1]]


def public_path(dotted: str) -> str:
    """A dotted path in the notation of the diff tables."""
    return "root" + re.sub(r"\.?([\w*]+)", r"['\1']", dotted).replace("[]", "[*]")


def dotted_path(public: str) -> str:
    """The inverse of `public_path`."""
    return re.sub(r"\['([\w*]+)'\]", r".\1", public).replace("[*]", "[]").removeprefix("root.")


def _api_word(name: object) -> str:
    """A field or type name, or `*` where it looks like the user's data rather than an API's word."""
    word = name.replace(":", "_") if isinstance(name, str) else ""
    return word if _API_WORD.fullmatch(word) else "*"
