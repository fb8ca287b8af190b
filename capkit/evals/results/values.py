"""What the readers of results share: scores as people spell them, and choosing among several."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import orjson
from xxhash import xxh3_64_hexdigest

from capkit.errors import CapkitError

T = TypeVar("T")

# Excel writes TRUE and FALSE in the language of its menus.
_PASS = "true pass passed yes y t correct success ok wahr vrai verdadero verdadeiro vero waar ✓ ✔ ✅"
_FAIL = "false fail failed no n f incorrect wrong falsch faux falso onwaar ✗ ✘ ❌"
_NO_ANSWER = "error errored timeout skipped nan na n/a #n/a null none -"
_WORDS = {word: score for words, score in ((_PASS, 1.0), (_FAIL, 0.0), (_NO_ANSWER, None)) for word in words.split()}


def read_score(value: Any) -> float | None:
    """A score from 0 to 1, or None where the value says that there was no answer. Raises ValueError."""
    if isinstance(value, str):
        text = value.strip().casefold()
        if text in _WORDS:
            return _WORDS[text]
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError("not a score")
    return float(value)


def choose(found: Collection[str], wanted: str | tuple[str, ...], key: str, path: Path) -> str:
    """The one score or filter to read. capkit never picks among several, since they can disagree."""
    names = [wanted] if isinstance(wanted, str) else wanted
    if chosen := next((name for name in names if name in found), None):
        return chosen
    if not found:
        raise CapkitError(f"{path} holds no scores. Run or score the eval again with a scorer.")
    if len(found) == 1 and not names:
        return next(iter(found))
    raise CapkitError(
        f"{path}: say which {key} to read, one of {', '.join(sorted(found))}. "
        f'In the config, under [eval], write {key} = "{min(found)}".'
    )


def checked(value: Any, kind: type[T], where: str, tool: str) -> T:
    """A tool's record as `kind`, or an error that says which field is off."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise CapkitError(f"{where}: not as {tool} writes it ({error}). Export the results again.") from None


def digest(*parts: Any) -> str:
    """A short name for some content that gives none of it away."""
    try:
        return xxh3_64_hexdigest(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS))
    except orjson.JSONEncodeError:  # a lone surrogate, or nesting past orjson's limit
        return xxh3_64_hexdigest(ascii(parts).encode())


def label(value: Any) -> str | None:
    """A name or number as text, so that 7, 7.0 and "7" are one task; None for anything else."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return (str(value).strip() or None) if isinstance(value, str | int | float) else None
