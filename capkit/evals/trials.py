"""The one table that every source of scores becomes, a row for each task, route and run, and how its cells are read."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import orjson
import pandas as pd
from xxhash import xxh3_64_hexdigest

from capkit.text import folded

Status = Literal["answered", "error", "missing", "cached", "ungraded"]

# Excel writes TRUE and FALSE in the language of its menus.
_PASS = "true pass passed yes y t correct success ok wahr vrai verdadero verdadeiro vero waar ✓ ✔ ✅"
_FAIL = "false fail failed no n f incorrect wrong falsch faux falso onwaar ✗ ✘ ❌"
_NO_ANSWER = "error errored timeout skipped nan na n/a #n/a null none -"
_WORDS = {word: score for words, score in ((_PASS, 1.0), (_FAIL, 0.0), (_NO_ANSWER, None)) for word in words.split()}


class Trial(NamedTuple):
    """One attempt at one task on one route."""

    task: str
    route: str | None
    run: int
    workload: str | None
    score: float | None  # 0 to 1; None for an `error` or a `missing` call
    status: Status  # `cached` (a stored answer) and `ungraded` (no assertion) have a score that proves nothing
    where: str  # its place in the source, such as "line 7"
    question: str | None = None  # a digest of what was asked and how it was scored, where the source tells


def trial_table(trials: Iterable[Trial]) -> pd.DataFrame:
    """Trials as a DataFrame."""
    return pd.DataFrame(trials, columns=Trial._fields, dtype=object).astype({"run": int, "score": float})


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


def one_spelling(names: pd.Series) -> pd.Series:
    """Names that differ only in case or Unicode form, as typed ones do, take the first spelling."""
    first: dict[str, str] = {}
    spellings = {name: first.setdefault(folded(name), name) for name in names.dropna().unique()}
    return names.map(spellings).astype(object)
