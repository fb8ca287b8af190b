"""Why a prefix broke: the first place where a request differs from the one before it, and the kind of change."""

import re
from collections.abc import Hashable
from typing import NamedTuple

import orjson

from capkit.apis.prompt import KEY_SETTINGS, SEGMENTS, Block, Request, common_start, without_marker

TIMESTAMP, TOOL_ORDER, KEY_ORDER = "a timestamp", "reordered tools", "reordered keys"
ID, NUMBER, SETTING, OTHER = "an id", "a number", "a changed setting", "other content"

_REMEMBERED = 256  # requests held for comparison, which bounds the prompt text in memory
_CONTEXT_CHARS = 48  # on each side of a difference; enough for the longest date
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


class Change(NamedTuple):
    """Where and how a prefix changed. It holds no text of the prompt."""

    segment: str
    path: str
    kind: str


class ChangeFinder:
    """Compares a request with the one before it in its conversation, or else in its workload."""

    def __init__(self) -> None:
        self._last: dict[Hashable, Request] = {}

    def add(self, workload: Hashable, conversation: int, request: Request, sent_before: int) -> Change | None:
        """Note a request, of which so many blocks repeat an earlier one, and return how it broke its prefix."""
        last = self._last
        turn, neighbour = last.pop(conversation, None), last.pop(workload, None)
        last[conversation] = last[workload] = request
        if len(last) > _REMEMBERED:
            self._last = dict(list(last.items())[_REMEMBERED // 2 :])
        # The last block is the next question, and so is all that follows the previous turn.
        reusable = request.prefixes.earlier or len(request.blocks) - 1
        if sent_before >= reusable or not (before := turn or neighbour):
            return None
        return _first_change(before, request, same_conversation=turn is not None)


def _first_change(before: Request, after: Request, *, same_conversation: bool) -> Change | None:
    """The first change that a cache would notice, unless it is merely another conversation."""
    old, new = before.prefixes.digests, after.prefixes.digests
    at = next((count - 1 for count in range(1, min(len(old), len(new))) if old[count] != new[count]), None)
    if at is None:
        return None
    was, block = before.blocks[at], after.blocks[at]
    if was.digest == block.digest:
        names = [name for name in KEY_SETTINGS if before.body.get(name) != after.body.get(name)]
        return Change(block.segment, f"root['{names[0]}']", SETTING) if names else None
    kind = _kind_of_change(before.blocks, after.blocks, at)
    block = min(block, was, key=lambda one: SEGMENTS.index(one.segment))
    # Two conversations differ in their histories as a matter of course, and two questions in their documents.
    by_design = after.prefixes.earlier or not _goes_on_alike(before.blocks, after.blocks, at)
    if block.segment == "messages" and not same_conversation and by_design:
        return None
    return Change(block.segment, block.path, kind)


def _kind_of_change(old: list[Block], new: list[Block], at: int) -> str:
    if new[at].segment == "tools":
        tools = [sorted(block.digest for block in blocks if block.segment == "tools") for blocks in (old, new)]
        if tools[0] == tools[1]:
            return TOOL_ORDER
    if without_marker(old[at].value) == without_marker(new[at].value):  # dicts are equal in any order
        return KEY_ORDER
    before, after = _as_text(old[at]), _as_text(new[at])
    place = common_start(before, after)
    start = max(0, place - _CONTEXT_CHARS)
    for kind, pattern in _KINDS:
        windows = (text[start : place + _CONTEXT_CHARS] for text in (before, after))
        if all(any(m.start() <= place - start <= m.end() for m in pattern.finditer(window)) for window in windows):
            return kind
    return OTHER


def _goes_on_alike(old: list[Block], new: list[Block], at: int) -> bool:
    """Whether one small edit separates two prompts: the second half of the block, or the next block, is the same."""
    text = _as_text(new[at])
    same_next = at + 2 < min(len(old), len(new)) and old[at + 1].digest == new[at + 1].digest
    return same_next or _as_text(old[at]).endswith(text[len(text) // 2 :])


def _as_text(block: Block) -> str:
    return block.text or orjson.dumps(block.value).decode()
