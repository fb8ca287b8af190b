"""Tell a key that is content from a field name. A guardrail may key its report by words from the prompt or answer."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any
from unicodedata import normalize

import orjson

from capkit.apis.correspondences import FIELD_NAMES
from capkit.diff.shapes import CONTENT_ROLES, Shape

_KEY = re.compile(r"\['([^']+)'\]")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_AS_A_NAME = re.compile(r"(^|[_-])[A-Z][a-z]")  # no API spells its fields so: patient_Lopez
_FIELD_WORDS = frozenset(word.lower() for name in FIELD_NAMES for word in _WORD.findall(name))
_SPACED = bytes(byte if chr(byte).isalnum() else ord(" ") for byte in range(256))
_SAID_IN_ANSWERS = (*CONTENT_ROLES, "tool_name")


def text_of(shape: Shape, value_at: Callable[[int], Any], is_request: bool) -> str:
    """A payload's words in lower case and without accents, each between spaces. `value_at` takes a leaf's position."""
    leaves = (
        leaf for leaf in shape.leaves if (leaf.role != "framing" if is_request else leaf.role in _SAID_IN_ANSWERS)
    )
    values = (value_at(leaf.position) for leaf in leaves if not leaf.holds_json)
    text = " ".join(v if type(v) is str else orjson.dumps(v).decode() for v in values if type(v) in (str, tuple))
    words = normalize("NFKD", text.lower()).encode("ascii", "ignore").translate(_SPACED).split()
    return f" {b' '.join(words).decode()} "


@lru_cache(maxsize=4096)
def unknown_keys(path: str) -> tuple[str, ...]:
    """The keys on a path that are no known API's field names."""
    return tuple(key for key in _KEY.findall(path) if key not in FIELD_NAMES and key != "*")


def is_content(key: str, texts: Iterable[str], may_be_in_a_map: bool, other_texts: Iterable[str] = ()) -> bool:
    """Whether a key comes from the `texts` of the calls that have it.

    A long prompt holds most everyday words. So one word of a key counts only in what may be a map, if it is spelt as a
    name, or if one of the `other_texts`, of calls without the key, lacks it.
    """
    words = [word.lower() for word in _WORD.findall(key)]
    suspects = {f" {word} " for word in words if word not in _FIELD_WORDS}
    if suspects and not (may_be_in_a_map or _AS_A_NAME.search(key)):
        suspects = {word for text in other_texts for word in suspects if word not in text}
    spellings = {f" {' '.join(words)} ", f" {''.join(words)} ", f" {re.sub(r'[_$-]+', ' ', key.lower()).strip()} "}
    for text in texts:
        if not (spellings := {one for one in spellings | suspects if one in text}):
            return False
        suspects = set()
    return True


def masked(path: str, keys: set[str]) -> str:
    """The path with a star in place of these keys."""
    return _KEY.sub(lambda key: "['*']" if key[1] in keys else key[0], path)
