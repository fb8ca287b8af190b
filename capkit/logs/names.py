"""Names for workloads, rows and conversations that are safe in a report: no personal data and no prompt text."""

import calendar
import re
import unicodedata
from functools import lru_cache
from typing import Any

from xxhash import xxh3_64_hexdigest

from capkit.apis.requests import opening_text, stable_start, tool_names
from capkit.apis.values import Body
from capkit.logs.patterns import sensitive_spans

MAX_WORKLOADS_PER_MODEL = 30

_LABEL = re.compile(r"\w[\w./:+&-]*( [\w./:+&()-]+){0,3}")
_MACHINE_ID = re.compile(
    r"(msg|chatcmpl|gen|req|resp)[-_][\w-]{8,80}|"
    r"(([a-tv-z]|batch|batch_req|call|case|chatcmpl|gen|id|item|job|line|log|msg|req|request|resp|row|task|test)[-_]?)?"
    r"(\d{1,6}|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12})",
    re.ASCII,
)
_OPENING_CHARS, _OPENING_WORDS = 600, 50
_CALENDAR = frozenset(
    name.lower() for name in (*calendar.day_name, *calendar.day_abbr, *calendar.month_name, *calendar.month_abbr)
) | {"am", "pm"}
_SAME_WORKLOAD = 0.6  # the share of words that two openings have in common


def digest(kind: str, text: str, digits: int = 16) -> str:
    """A name that stands for a text without showing it."""
    return f"{kind}-{xxh3_64_hexdigest(text.encode())[:digits]}"


def shareable_id(given: Any, position: int) -> str:
    """The log's id if a machine plainly made it, otherwise the call's position in the log."""
    return str(given) if given is not None and _MACHINE_ID.fullmatch(str(given)) else f"entry-{position}"


def shareable_ids(given: list[str], position: int) -> list[str]:
    """The same for calls in a row, whose ids are seldom anything but a machine's."""
    if all(map(_MACHINE_ID.fullmatch, given)):
        return given
    return [shareable_id(one, at) for at, one in enumerate(given, position)]


@lru_cache(maxsize=4096)
def shareable_label(kind: str, given: str) -> str:
    """A short name as the log gave it; a sentence, an address or a number is replaced by its digest."""
    given = unicodedata.normalize("NFC", given)
    plain = len(given) <= 60 and _LABEL.fullmatch(given) and not re.search(r"\d{7}", given)
    return given if plain and not sensitive_spans(given) else digest(kind, given, digits=8)


@lru_cache(maxsize=1024)
def shown_model(model: str | None) -> str:
    """The name of a model that the user asked for, without its snapshot date; a digest if it is anything else."""
    return shareable_label("model", re.sub(r"[-@]20\d{6}(?!\d)", "", model)) if model else "unnamed model"


class WorkloadNamer:
    """Groups requests by model and by how their tools and system prompt begin, whatever dates or ids these hold."""

    def __init__(self) -> None:
        self._known: dict[str, list[tuple[frozenset[str], str]]] = {}
        self._recent: dict[tuple[Any, ...], str] = {}

    def name(self, model: str | None, request: Body | None) -> str:
        """The workload of a call whose log names none."""
        if request is None:
            return f"{_stem(model)}-unknown"
        tools, system = stable_start(request)
        opening, names = opening_text(system, _OPENING_CHARS), tool_names(tools) if tools else ()
        key = (model, _without_numbers(opening), *names)
        if (name := self._recent.get(key)) is None:
            if len(self._recent) > 10_000:
                self._recent.clear()
            words = [word for word in re.findall(r"[^\W_]+", opening.lower()) if word.isalpha()]
            words = [word for word in words if word not in _CALENDAR and word.strip("abcdef")][:_OPENING_WORDS]
            name = self._recent[key] = self._nearest(_stem(model), frozenset((*words, *names)))
        return name

    def _nearest(self, stem: str, words: frozenset[str]) -> str:
        known = self._known.setdefault(stem, [])
        for other, name in known:
            common = len(words & other)
            if common >= _SAME_WORKLOAD * (len(words) + len(other) - common):
                return name
        if len(known) == MAX_WORKLOADS_PER_MODEL:
            return f"{stem}-other"
        known.append((words, digest(stem, " ".join(sorted(words)), digits=6)))
        return known[-1][1]


@lru_cache(maxsize=256)
def _without_numbers(opening: str) -> bytes:
    return opening.encode().translate(None, b"0123456789abcdef")[: _OPENING_CHARS // 2]


@lru_cache(maxsize=256)
def _stem(model: str | None) -> str:
    return re.sub(r"[^\w.]+", "-", (model or "").rpartition("/")[2]).strip("-")[:50] or "model"
