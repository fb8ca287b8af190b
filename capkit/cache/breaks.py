"""Why a prefix broke: the first place where a request differs from the one before it, and the kind of change."""

import re
from collections.abc import Hashable
from typing import NamedTuple

import orjson

from capkit.apis.caching import key_settings, text_bytes
from capkit.apis.prompt import SEGMENTS, Block, common_start, without_marker
from capkit.apis.requests import Body

TIMESTAMP, ID, TOOL_ORDER, KEY_ORDER = "a timestamp", "an id", "reordered tools", "reordered keys"
SETTING, NUMBER, OTHER = "a changed setting", "a number", "other content"
ACCIDENTS = (TIMESTAMP, ID, TOOL_ORDER, KEY_ORDER, SETTING, NUMBER)  # changes that are seldom meant to cost a miss

_REMEMBERED = 256  # requests held for comparison, which bounds the prompt text in memory
_WINDOW = 48
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = re.compile(
    r"\d{4}[-/]\d\d?[-/]\d\d?([T ]\d\d?:\d\d(:\d\d([.,]\d+)?)?)?"
    r"|\b\d\d?[/.]\d\d?[/.]\d{2,4}\b|\b\d\d?:\d\d(:\d\d(\.\d+)?)?"
    rf"|\b1[5-9]\d{{8}}(\d{{3}}|\.\d+)?\b|\b{_MONTH} \d\d?\b|\b\d\d? {_MONTH}"
    r"|\b(mon|tues|wednes|thurs|fri|satur|sun)day\b",
    re.IGNORECASE,
)
_KINDS = (
    (TIMESTAMP, _TIME),
    (ID, re.compile(r"(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{6,}|\d{5,}", re.ASCII)),
    (NUMBER, re.compile(r"\d+")),
)


class Break(NamedTuple):
    """Where and how a prefix changed. It holds no text of the prompt."""

    segment: str
    path: str
    kind: str
    size: int  # of the prompt before that place


class BreakFinder:
    """Compares each request with the one before it in its conversation, or else in its workload."""

    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[Body, list[Block]]] = {}

    def add(self, workload: Hashable, conversation: str | None, request: Body, blocks: list[Block]) -> Break | None:
        """Note a request, and return how it broke the prefix of the one before, if it did."""
        turn = self._last.pop((workload, conversation), None) if conversation else None
        neighbour = self._last.pop((workload, None), None)
        self._last[workload, conversation] = self._last[workload, None] = (request, blocks)
        while len(self._last) > _REMEMBERED:
            del self._last[next(iter(self._last))]
        before = turn or neighbour
        return first_break(*before, request, blocks, same_conversation=turn is not None) if before else None


def first_break(
    old_request: Body, old: list[Block], request: Body, new: list[Block], *, same_conversation: bool
) -> Break | None:
    """The first change that a cache would notice, unless it is merely the next question or another conversation."""
    at = next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a.digest != b.digest), None)
    reached = SEGMENTS.index(new[at].segment) if at is not None else len(SEGMENTS)
    for segment, name in _changed_settings(old_request, request):
        # A setting that only the messages depend on costs nothing where the messages differ anyway.
        if segment <= reached and (segment < 2 or same_conversation or at is None or at == len(new) - 1):
            size = sum(text_bytes(block) for block in new if SEGMENTS.index(block.segment) < segment)
            return Break(SEGMENTS[segment], f"root['{name}']", SETTING, size)
    if at is None:
        return None
    block = min(new[at], old[at], key=lambda one: SEGMENTS.index(one.segment))
    if block.segment == "messages" and at >= min(len(old), len(new)) - 1:
        return None
    kind = _kind_of_change(old, new, at)
    if block.segment == "messages" and not same_conversation:
        same_after = old[at + 1].digest == new[at + 1].digest and at + 2 < len(new)
        if kind == OTHER or not (same_after or _differs_only_there(old[at], new[at])):
            return None
    return Break(block.segment, block.path, kind, sum(map(text_bytes, new[:at])))


def _changed_settings(old: Body, new: Body) -> list[tuple[int, str]]:
    """The cache-key settings that differ, earliest segment first."""
    before, after = key_settings(old), key_settings(new)
    changed = [one for one in before if one not in after] + [one for one in after if one not in before]
    return sorted((SEGMENTS.index(segment), name) for name, segment, _ in changed)


def _kind_of_change(old: list[Block], new: list[Block], at: int) -> str:
    if new[at].segment == "tools":
        tools = [sorted(block.digest for block in blocks if block.segment == "tools") for blocks in (old, new)]
        if tools[0] == tools[1]:
            return TOOL_ORDER
    if without_marker(old[at].value) == without_marker(new[at].value):  # dicts are equal in any order
        return KEY_ORDER
    before, after = _as_text(old[at]), _as_text(new[at])
    place = common_start(before, after)
    start = max(0, place - _WINDOW)
    for kind, pattern in _KINDS:
        windows = (text[start : place + _WINDOW] for text in (before, after))
        if all(any(m.start() <= place - start <= m.end() for m in pattern.finditer(window)) for window in windows):
            return kind
    return OTHER


def _as_text(block: Block) -> str:
    return block.text or orjson.dumps(block.value).decode()


def _differs_only_there(old: Block, new: Block) -> bool:
    """Whether two long blocks end alike, so that one small edit separates them."""
    return new.size_bytes > 2000 and _as_text(old)[-1000:] == _as_text(new)[-1000:]
