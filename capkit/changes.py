"""Why a prefix broke: the first place where a request differs from the one before it, and the request without that."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from itertools import combinations
from operator import attrgetter
from typing import Any, NamedTuple

import orjson
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from capkit.apis.models import model_facts
from capkit.apis.prompt import KEY_SETTINGS, Block, Request, common_start

TIMESTAMP, TOOL_ORDER, KEY_ORDER = "a timestamp", "reordered tools", "reordered keys"
ID, NUMBER, SETTING, TAIL, OTHER = "an id", "a number", "a changed setting", "a varying tail", "other text"

_REMEMBERED, _REMEMBERED_BYTES = 256, 2**27  # requests held for comparison, and their size: some carry images
_REMEMBERED_BLOCKS = 100_000
_MOST_EDITS = 8  # of a workload
_MOST_CHANGES = 3  # in one request: it is traced again without every combination of them
_PATIENCE, _THEN_EVERY = 200, 32  # after so many comparisons that taught nothing, new conversations get fewer
_CONTEXT_CHARS = 48  # on each side of a difference; enough for the longest date
_LABEL_CHARS = 8  # ahead of a value, by which it is found again; more could take in a tenant's name
_ALIKE_CHARS = 200  # behind a value: two texts that share these are one template
_VALUE_CHARS = 200  # the longest text that is taken for a value, such as a name and address
_WORTH_A_BLOCK_CHARS = 2048  # about the shortest prefix that any provider caches
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m\b)?"
_TIME = (
    rf"(?i:\d{{4}}[-/]\d\d?[-/]\d\d?([T ]{_CLOCK})?|\b\d\d?[/.]\d\d?[/.]\d{{2,4}}\b|\b{_CLOCK}"
    rf"|\b1[5-9]\d{{8}}(\d{{3}}|\.\d+)?\b|\b{_MONTH} \d\d?\b|\b\d\d? {_MONTH}"
    r"|\b(mon|tues|wednes|thurs|fri|satur|sun)day\b)"
)
_IN_ID = r"[A-Za-z\d_+/-]"  # with base64's signs
# What shows a value to be of a kind, and what any value in the same place can be: a random id may lack a digit.
_KINDS = (
    (TIMESTAMP, re.compile(_TIME), _TIME),
    (ID, re.compile(rf"(?={_IN_ID}*\d)(?={_IN_ID}*[A-Za-z]){_IN_ID}{{6,}}|\d{{5,}}"), f"{_IN_ID}+"),
    (NUMBER, re.compile(r"\d+"), r"\d+"),
)

_size_of = attrgetter("size_bytes")

Edit = Callable[[Request], Request]  # returns the request itself if there is nothing to edit


class Change(NamedTuple):
    """Where and how a prefix changed. It holds no text of the prompt."""

    segment: str
    path: str
    kind: str


class _Learned(NamedTuple):
    """A change, and the edit that undoes it. Edits are made in the order of their places."""

    change: Change
    place: tuple[int, int]  # the block, and the character in it
    edit: Edit
    name: Hashable  # equal for edits that would do the same


class ChangeFinder:
    """Compares a request with the one before it in its conversation, or else in its workload.

    From each change it learns an edit, which gives later requests the value that came first. Earlier ones need none.
    """

    def __init__(self) -> None:
        self._last: dict[Hashable, Request] = {}
        self._added_bytes = 0  # since older requests were last forgotten
        self._learned: dict[Hashable, list[_Learned]] = {}
        self._fruitless: Counter[Hashable] = Counter()

    def repairs(self, workload: Hashable, request: Request) -> list[tuple[tuple[Change, ...], Request]]:
        """The request without each combination of the known changes that it shows. The last lacks them all."""
        if not (learned := self._learned.get(workload)):
            return []
        steady, shown = _edited(request, learned)
        if len(shown) < 2:
            return [(shown, steady)] * len(shown)
        if len(shown) > _MOST_CHANGES:
            steady, shown = _edited(request, [one for one in learned if one.change in shown[:_MOST_CHANGES]])
        return [
            *((some, _edited(request, [one for one in learned if one.change in some])[0]) for some in _subsets(shown)),
            (shown, steady),
        ]

    def learn(self, workload: Hashable, conversation: int, request: Request, sent_before: int) -> bool:
        """Note a request, of which so many blocks repeat an earlier one, and say whether it taught a new edit."""
        last = self._last
        turn, neighbour = last.pop(conversation, None), last.pop(workload, None)
        last[conversation] = last[workload] = request
        self._added_bytes += _size_bytes(request) - (_size_bytes(turn) if turn else 0)
        if len(last) > _REMEMBERED or self._added_bytes > _REMEMBERED_BYTES // 2:
            self._last, self._added_bytes = dict(list(last.items())[len(last) // 2 :]), 0
        # The last block is the next question, unless it has room for instructions too. So is all after the last turn.
        blocks = request.blocks
        reusable = request.prefixes.earlier or len(blocks) - (blocks[-1].size_bytes < _WORTH_A_BLOCK_CHARS)
        if sent_before >= reusable or not (before := turn or neighbour):
            return False
        self._fruitless[workload] = tries = self._fruitless[workload] + 1
        if not turn and tries > _PATIENCE and tries % _THEN_EVERY:
            return False
        known = len(learned := self._learned.setdefault(workload, []))
        while fix := _first_change(before, request, same_conversation=turn is not None):
            if len(learned) == _MOST_EDITS or any(one.name == fix.name for one in learned):
                break
            learned[:] = sorted([*learned, fix], key=lambda one: one.place)
            self._fruitless[workload] = 0
            before, request = fix.edit(before), fix.edit(request)
            self._last[conversation] = self._last[workload] = request
        return len(learned) > known


def _size_bytes(request: Request) -> int:
    return sum(map(_size_of, request.blocks))


def _subsets(changes: tuple[Change, ...]) -> Iterator[tuple[Change, ...]]:
    return (some for count in range(1, len(changes)) for some in combinations(changes, count))


def _edited(request: Request, learned: list[_Learned]) -> tuple[Request, tuple[Change, ...]]:
    shown: dict[Change, None] = {}
    for change, _, edit, _ in learned:
        if (edited := edit(request)) is not request:
            request, shown[change] = edited, None
    return request, tuple(shown)


def _first_change(before: Request, after: Request, *, same_conversation: bool) -> _Learned | None:
    """The first change that a cache would notice, unless it is merely another conversation or cannot be undone."""
    old, new = before.prefixes.digests, after.prefixes.digests
    at = next((count - 1 for count in range(1, min(len(old), len(new))) if old[count] != new[count]), None)
    if at is None:
        return None
    was, block = before.blocks[at], after.blocks[at]
    if was.digest == block.digest:
        name = next((name for name in KEY_SETTINGS if before.body.get(name) != after.body.get(name)), None)
        change = Change(block.segment, f"root['{name}']", SETTING)
        return _Learned(change, (at, 0), _keep_setting(name, before.body.get(name)), name) if name else None
    # Two conversations differ in their histories as a matter of course.
    is_message = was.segment == block.segment == "messages" and not same_conversation
    if (is_message and after.prefixes.earlier) or was.path != block.path or not block.path:
        return None
    if block.text is None and (kind := _reordering(before.blocks, after.blocks, at)):
        # Where the order of a list is random, so is the first item that is out of place.
        change = Change(block.segment, re.sub(r"\[\d+\].*", "", block.path), kind)
        return _Learned(change, (-1, 0), _keep_order(before, block.segment, kind), change)
    return _changed_text(before, after, at, must_go_on=is_message or at + 1 == len(after.blocks))


def _reordering(old: list[Block], new: list[Block], at: int) -> str | None:
    if _in_any_order(old[at]) == _in_any_order(new[at]):
        return TOOL_ORDER if _declared(old[at]) != _declared(new[at]) else KEY_ORDER
    is_tool = new[at].segment == "tools"
    elsewhere = is_tool and _in_any_order(new[at]) in (_in_any_order(one) for one in old if one.segment == "tools")
    # A tool that is merely missing shifts the others too.
    return TOOL_ORDER if elsewhere and _in_any_order(old[at]) in map(_in_any_order, new[at:]) else None


def _changed_text(earlier: Request, request: Request, at: int, *, must_go_on: bool) -> _Learned | None:
    """A value that varies in a text which goes on alike, or else the point from which a long text varies."""
    old, new = earlier.blocks, request.blocks
    block, before, after = new[at], old[at].content, new[at].content
    place = common_start(before, after)
    can_split = place >= _WORTH_A_BLOCK_CHARS and bool(block.text) and not model_facts(request.model).automatic
    # In a question, an id or a number is what is asked about. Only an id that opens the whole prompt is not.
    kinds = _KINDS if at + 1 < len(new) else _KINDS[: 2 if not at and place < _WORTH_A_BLOCK_CHARS else 1]
    same_next = at + 2 < min(len(old), len(new)) and old[at + 1].digest == new[at + 1].digest
    for kind, pattern, any_value in kinds:
        if not ((was := _around(pattern, before, place)) and (now := _around(pattern, after, place))):
            continue
        rest = after[now.end() : now.end() + _ALIKE_CHARS]
        is_alike = before.startswith(rest, was.end()) or before.endswith(after[(len(after) + now.end()) // 2 :])
        # Two questions differ in their numbers too, and what follows those is worth nothing to a cache.
        if must_go_on and not (same_next or (is_alike and len(rest) == _ALIKE_CHARS)):
            break
        if is_alike or not can_split:
            return _value(block, (at, now.start()), kind, any_value, was[0])
        break
    word = max(after.rfind(" ", 0, place), after.rfind("\n", 0, place), place - _CONTEXT_CHARS)
    # What differs in a message is what is asked about.
    if block.text and block.segment == "system":
        goes_on = same_next and new[at + 1].size_bytes >= _WORTH_A_BLOCK_CHARS
        if free_text := _free_text(before, after, word + 1, may_end=goes_on):
            return _value(block, (at, word + 1), OTHER, *free_text)
    if not can_split:
        return None
    return _Learned(Change(block.segment, block.path, TAIL), (at, word), _split(block.path, word), word)


def _free_text(before: str, after: str, start: int, *, may_end: bool) -> tuple[str, str] | None:
    """A pattern for a value such as a name, which only the text behind it marks off, and the value that came first."""
    rest = after[start + _VALUE_CHARS : start + _VALUE_CHARS + _ALIKE_CHARS]
    if not (before.find(rest, start) >= 0 if len(rest) == _ALIKE_CHARS else may_end and not rest):
        return None
    # A time or a long id nearby is a change of its own, and may be the only one worth undoing.
    ends = (re.escape(rest) or r"\Z", _TIME, rf"{_IN_ID}{{24}}")
    patterns = (re.compile(rf"(?s:.{{0,{2 * _VALUE_CHARS}}}?)(?={end})") for end in ends)
    was = min(filter(None, (one.match(before, start) for one in patterns)), key=re.Match.end, default=None)
    now = was and was.re.match(after, start)
    return (was.re.pattern, was[0]) if was and now and was[0] != now[0] else None


def _value(block: Block, place: tuple[int, int], kind: str, any_value: str, first: str) -> _Learned:
    label = block.content[max(0, place[1] - _LABEL_CHARS) : place[1]]
    edit = _keep_value(block.path, place[1] - len(label), label, any_value, first)
    return _Learned(Change(block.segment, block.path, kind), place, edit, (block.path, label, kind))


def _around(pattern: re.Pattern[str], text: str, place: int) -> re.Match[str] | None:
    matches = pattern.finditer(text, max(0, place - _CONTEXT_CHARS), place + _CONTEXT_CHARS)
    return next((match for match in matches if match.start() <= place <= match.end()), None)


def _place_of(request: Request, path: str) -> int | None:
    for at, block in enumerate(request.blocks):
        if block.path == path:
            return at
    return None


def _keep_value(path: str, offset: int, label: str, any_value: str, first: str) -> Edit:
    pattern = re.compile(rf"{re.escape(label) or '^'}({any_value})")

    def edit(request: Request) -> Request:
        if (at := _place_of(request, path)) is None:
            return request
        text = request.blocks[at].content
        if not (match := pattern.match(text, offset) or (label and pattern.search(text))) or match[1] == first:
            return request
        blocks = request.blocks.copy()
        blocks[at] = blocks[at].holding(text[: match.start(1)] + first + text[match.end(1) :])
        return request.with_blocks(blocks)

    return edit


def _split(path: str, length: int) -> Edit:
    """Make a block of the start of a text, so that a marker can end there."""

    def edit(request: Request) -> Request:
        if (at := _place_of(request, path)) is None or len(text := request.blocks[at].text or "") <= length:
            return request
        blocks, block = request.blocks.copy(), request.blocks[at]
        blocks[at : at + 1] = replace(block.holding(text[:length]), ttl_s=None), block.holding(text[length:])
        blocks[at + 1].path = ""
        return request.with_blocks(blocks)

    return edit


def _keep_setting(name: str, first: Any) -> Edit:
    def edit(request: Request) -> Request:
        if request.body.get(name) == first:
            return request
        others = {key: value for key, value in request.body.items() if key != name}
        return request.with_blocks(request.blocks, others if first is None else others | {name: first})

    return edit


def _keep_order(first: Request, segment: str, kind: str) -> Edit:
    """Give the tools, or the keys of each block, the order that they had in the first request."""
    known: dict[int, tuple[int, int]] = {}  # by digest, in one order or any: a rank, and the digest that came first

    def first_seen(block: Block) -> tuple[int, int]:
        if (seen := known.get(block.digest)) is None:
            seen = known.get(content := _in_any_order(block), (len(known), block.digest))
            if len(known) < _REMEMBERED_BLOCKS:
                known[block.digest] = known[content] = seen
        return seen

    def edit(request: Request) -> Request:
        places = [at for at, block in enumerate(request.blocks) if block.segment == segment and block.text is None]
        sent = [request.blocks[at] for at in places]
        own = sorted(sent, key=first_seen) if kind == TOOL_ORDER else sent
        digests = [first_seen(one)[1] if kind == KEY_ORDER or _functions(one.value) else one.digest for one in own]
        if digests == [block.digest for block in sent]:
            return request
        blocks = request.blocks.copy()
        for at, block, digest in zip(places, own, digests, strict=True):
            blocks[at] = replace(block, digest=digest, path=blocks[at].path, ttl_s=blocks[at].ttl_s)
        return request.with_blocks(blocks)

    edit(first)
    return edit


def _declared(block: Block) -> list[Any]:
    """The names of Gemini's functions, which share one block."""
    return [one.get("name") for one in _functions(block.value)]


def _functions(tool: Any) -> list[dict[str, Any]]:
    listed = isinstance(tool, dict) and (tool.get("functionDeclarations") or tool.get("function_declarations"))
    return [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []


def _in_any_order(block: Block) -> int:
    """A digest of a block's content to which the order of keys, and of functions, makes no difference."""
    if block.text is not None:
        return block.digest
    value = sorted(_functions(block.value), key=lambda one: str(one.get("name"))) or block.bare
    return xxh3_64_intdigest(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))
