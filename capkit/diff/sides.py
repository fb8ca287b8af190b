"""Follow every leaf of one payload across a gateway. Both sides are one call, so nothing differs by chance."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import orjson

from capkit.apis.corpus.keyed import result_text, unwrapped
from capkit.apis.leaves import Leaf, Unit
from capkit.diff.schemas import schema_changes
from capkit.groups import grouped

_JOINABLE = ("text", "thinking")
_SCHEMAS = ("schema", "output_schema")
_IN_ORDER = (("tool",), ("text", "media"), ("thinking", "redacted"), ("call_id",))
_DISTINCT_CHARS = 8  # a shorter value is often found elsewhere by coincidence
_DISTINCT_NUMBER = 1000
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+")  # Chinese and Japanese put no space between words


class Change(NamedTuple):
    """What became of a leaf: lost, changed, moved or added. `old` is None only for an added one."""

    verdict: str
    old: Leaf | None
    new: Leaf | None
    note: str = ""
    words: int = 0  # of added text

    @property
    def leaf(self) -> Leaf:
        """The leaf that names it."""
        leaf = self.old or self.new
        assert leaf
        return leaf


def follow(before: list[Leaf], after: list[Leaf], keeps_order: bool) -> list[Change]:
    """Every difference between two sides. With `keeps_order`, both APIs can interleave the kinds of block."""
    sides = _Sides(before, after)
    # Anchors come first, since they say which block or tool each of the other leaves must be found in.
    sides.pair(lambda leaf: [(leaf.name, _value(leaf), mark) for mark in sides.marks[leaf]], anchors=True)
    sides.pair(lambda leaf: [(leaf.name, _value(leaf), leaf.unit.role)], anchors=True)
    sides.pair(lambda leaf: [(leaf.name, _value(leaf))], anchors=True)
    sides.pair(lambda leaf: [leaf.name] if leaf.name == "call_id" else [], anchors=True)  # a copy may keep the old id
    sides.join()
    sides.pair(lambda leaf: [_value(leaf)] if _is_distinct(leaf) else [], anchors=True)
    sides.find_inside(anchors=True)
    sides.pair(lambda leaf: [(leaf.name, leaf.unit.role)], anchors=True)

    sides.pair(lambda leaf: [(leaf.place, _value(leaf), owner) for owner in sides.owners(leaf)])
    sides.pair(lambda leaf: [(leaf.name, _value(leaf), owner) for owner in sides.owners(leaf)])
    sides.pair(lambda leaf: [] if _is_member(leaf) else [(leaf.place, owner) for owner in sides.owners(leaf)])
    sides.pair(lambda leaf: [] if _is_member(leaf) else [(leaf.name, owner) for owner in sides.owners(leaf)])
    sides.pair(lambda leaf: [(leaf.name, _value(leaf))])
    sides.pair(lambda leaf: [_value(leaf) if _is_distinct(leaf) else (leaf.keys[-1], _value(leaf))], anchors=None)
    sides.find_inside(anchors=False)
    return [*sides.changes(), *sides.reordered(keeps_order)]


def _value(leaf: Leaf) -> Hashable:
    value: Any = leaf.value
    kind = type(value)
    if kind is str:
        if leaf.name == "text" and leaf.unit.role == "tool" and value.startswith("{"):
            value = result_text(value)
        return str(value.strip() if leaf.name in _JOINABLE else value)
    if kind in (dict, list):
        return orjson.dumps(value, option=0 if leaf.name in _SCHEMAS else orjson.OPT_SORT_KEYS)
    return kind is bool, round(value, 6)  # some gateways hold a number in 32 bits


def _is_distinct(leaf: Leaf) -> bool:
    is_long = type(leaf.value) is str and len(leaf.value) >= _DISTINCT_CHARS and leaf.keys[-1] != "type"
    return is_long or type(leaf.value) in (dict, list) or (type(leaf.value) is int and leaf.value >= _DISTINCT_NUMBER)


def _is_member(leaf: Leaf) -> bool:
    """Whether it is one of a set, in which another value is no changed form of it."""
    return type(leaf.keys[-1]) is int or leaf.name == "beta"


def _anchors(unit: Unit | None) -> list[Leaf]:
    while unit and not unit.anchors:
        unit = unit.parent
    return unit.anchors if unit else []


def _marks(leaves: list[Leaf]) -> dict[Leaf, list[Hashable]]:
    """What tells anchors of one value apart: all that is beside each, an id there, or for content the anchor before."""
    beside = grouped((leaf for leaf in leaves if not leaf.is_anchor), lambda leaf: leaf.unit)
    marks: dict[Leaf, list[Hashable]] = {}
    previous = None
    for leaf in (leaf for leaf in leaves if leaf.is_anchor):
        if leaf.keys[-1] == "type":
            own = beside.get(leaf.unit, [])
            marks[leaf] = [
                frozenset(map(_value, own)),
                *(_value(one) for one in own if str(one.keys[-1]).endswith("id")),
            ]
        else:
            marks[leaf], previous = [previous], _value(leaf)
    return marks


class _Sides:
    """Two lists of leaves, and the links that have been found between them."""

    def __init__(self, before: list[Leaf], after: list[Leaf]) -> None:
        self.before, self.after = before, after
        self.links: dict[Leaf, list[Leaf]] = {}  # from a leaf of `before`
        self.reached: set[Leaf] = set()
        self.rest: dict[Leaf, str] = {}  # of a string in which others were found, what is left over
        self.marks = _marks(before) | _marks(after)

    def open(self, anchors: bool | None) -> tuple[list[Leaf], list[Leaf]]:
        """The leaves of each side that have no link: the anchors, the others, or with None both."""
        olds = [leaf for leaf in self.before if leaf not in self.links and anchors in (None, leaf.is_anchor)]
        return olds, [leaf for leaf in self.after if leaf not in self.reached and anchors in (None, leaf.is_anchor)]

    def link(self, old: Leaf, new: Leaf) -> None:
        self.links.setdefault(old, []).append(new)
        self.reached.add(new)

    def owners(self, leaf: Leaf) -> list[Leaf | None]:
        """What a leaf's block is known by, as leaves of `after`."""
        return [new for anchor in _anchors(leaf.unit) for new in self.links.get(anchor, [anchor])[-1:]] or [None]

    def pair(self, keys: Callable[[Leaf], Iterable[Hashable]], anchors: bool | None = False) -> None:
        """Link the open leaves that share a key, in their order."""
        olds, news = self.open(anchors)
        waiting: dict[Hashable, deque[Leaf]] = defaultdict(deque)
        for new in news if olds else ():
            for key in keys(new):
                waiting[key].append(new)
        for old in olds if news else ():
            for queue in (waiting[key] for key in keys(old)):
                while queue and queue[0] in self.reached:
                    queue.popleft()
                if queue:
                    self.link(old, queue.popleft())
                    break

    def _take(self, part: Leaf, whole: Leaf) -> bool:
        """Take one string out of what is left of another, if it is there."""
        rest, text = self.rest.get(whole, whole.value), part.value.strip()
        if text and text in rest:
            self.rest[whole] = rest.replace(text, " ", 1)
        return bool(text) and text in rest

    def join(self) -> None:
        """Link texts that were joined into one, or split into several."""
        olds, news = ([x for x in side if x.name in _JOINABLE and type(x.value) is str] for side in self.open(True))
        for old in olds:
            if new := next((new for new in news if new.name == old.name and self._take(old, new)), None):
                self.link(old, new)
        for new in news:
            open_olds = (old for old in olds if old not in self.links or old in self.rest)
            if new not in self.reached and (whole := next((x for x in open_olds if self._take(new, x)), None)):
                self.link(whole, new)

    def find_inside(self, anchors: bool) -> None:
        """Link strings that have become part of another, as a document does that is put into the prompt."""
        strings = [new for new in self.after if type(new.value) is str]
        news = [new for new in strings if new not in self.reached or new in self.rest]
        ids = [new for new in strings if new.name == "call_id"]  # LiteLLM keeps Gemini's signatures there
        for old in self.open(anchors)[0]:
            holders = news + ids * (old.name == "signature") if type(old.value) is str and _is_distinct(old) else []
            if new := next((new for new in holders if new.name != old.name and self._take(old, new)), None):
                self.link(old, new)

    def changes(self) -> Iterator[Change]:
        """What the links show, and what has none. A block that is gone whole is reported once, by its anchors."""
        for old in self.before:
            if old in self.links:
                yield from self._compared(old, self.links[old][0])
            elif old.is_anchor or not _anchors(old.unit) or any(one in self.links for one in _anchors(old.unit)):
                yield Change("lost", old, None, self._copy_note(old, self.after))
        wrappers = {new for old, news in self.links.items() for new in news if new.name != old.name}
        made_for = {new.unit for new in wrappers} - {
            new.unit for new in self.after if new.keys[-1] != "type" and new.is_anchor
        }
        for new in self.after:
            if new.is_anchor and new not in self.reached and new.unit in made_for:
                yield Change("added", None, new, "wrapping")
            elif words := len(_WORD.findall(self.rest.get(new, ""))):
                yield Change(
                    "added", None, new, "wrapping" if new in wrappers else _kind_of_rest(self.rest[new]), words
                )
            elif new not in self.reached and (
                new.is_anchor or not _anchors(new.unit) or not self.reached.isdisjoint(_anchors(new.unit))
            ):
                words = len(_WORD.findall(new.value)) if type(new.value) is str else 0
                yield Change("added", None, new, self._copy_note(new, self.before), words)

    def _copy_note(self, leaf: Leaf, others: list[Leaf]) -> str:
        """`copy` for a value that the other side holds too, whole or in pieces."""
        if type(leaf.value) is not str:
            same = (other for other in others if other.keys[-1] == leaf.keys[-1] or _is_distinct(leaf))
            return "copy" if any(other.value == leaf.value for other in same) else ""
        rest = leaf.value
        for other in others:
            if other.value == leaf.value or (other.name in _JOINABLE and leaf.value in str(other.value)):
                return "copy"
            if other.name == leaf.name == "signature" and leaf.value.endswith(str(other.value)):
                return "copy"  # in a gateway's wrapping
            if other.name in _JOINABLE:
                rest = rest.replace(str(other.value).strip(), "")
        return "" if rest.strip() else "copy"

    def _compared(self, old: Leaf, new: Leaf) -> Iterator[Change]:
        if old.name != new.name:
            yield Change("moved", old, new, f"to {new.name}" if new.name[0] != "." else "elsewhere")
            return
        if self.rest.get(old, "").strip():
            yield Change("changed", old, new, "cut")
        elif old.name in _SCHEMAS:
            yield from (Change("changed", old, new, note) for note in schema_changes(old.value, new.value))
        elif _value(old) != _value(new) and new not in self.rest and old not in self.rest:
            yield Change("changed", old, new, _how(old.value, new.value))
        if old.is_anchor:
            if old.unit.role != new.unit.role and old.name in ("text", "media"):
                yield Change("moved", old, new, f"to the role {new.unit.role or 'unknown'}")
        elif set(self.owners(old)).isdisjoint(self.owners(new)) and _anchors(old.unit) and _anchors(new.unit):
            yield Change("moved", old, new, "to another block")
        elif any(self._is_followed(anchor) for anchor in _anchors(old.unit)[-1:]):
            yield Change("changed", old, new, "merged")
        if [key for key in old.keys if type(key) is str] != [key for key in new.keys if type(key) is str]:
            yield Change("moved", old, new, "respelt")

    def _is_followed(self, old: Leaf) -> bool:
        """Whether a text was joined with others that come after it."""
        return any(
            new in self.rest and not new.value.rstrip().endswith(old.value.strip()) for new in self.links.get(old, ())
        )

    def reordered(self, keeps_order: bool) -> Iterator[Change]:
        """The first leaf of each kind that comes too early; failing that, the first among the kinds together."""
        index = {leaf: at for at, leaf in enumerate(self.after)}
        kept = [
            (old, new, (index[new], new.value.find(old.value.strip()) if new in self.rest else 0))
            for old in self.before
            for new in self.links.get(old, ())[:1]
            if old.is_anchor and (old.name, old.unit.role) == (new.name, new.unit.role)
        ]
        blocks = tuple(name for names in _IN_ORDER[1:] for name in names)
        for names in (*_IN_ORDER, *[blocks] * keeps_order):
            own = [entry for entry in kept if entry[0].name in names]
            # Within one joined text, an earlier block may hold the same words.
            early = (
                b
                for a, b in pairwise(own)
                if b[2] < a[2] and not (a[1] is b[1] and b[1].value.rfind(b[0].value.strip()) > a[2][1])
            )
            if first := next(early, None):
                yield Change("changed", first[0], first[1], "regrouped" if names is blocks else "reordered")
                return


def _kind_of_rest(rest: str) -> str:
    return "joined" if any(map(str.isalnum, rest)) else "only quotes or punctuation"


def _how(old: Any, new: Any) -> str:
    if type(old) in (int, float) and type(new) in (int, float):
        return "raised" if new > old else "lowered"
    if type(old) is not type(new):
        return "retyped"
    if type(old) is dict and json.loads(json.dumps(old), parse_int=float) == json.loads(
        json.dumps(new), parse_int=float
    ):
        return "a large number rounded"
    if type(old) is str and unwrapped(old) == new:
        return "decoded"
    if type(old) is str and old.lower() == new.lower():
        return "in another case"
    if type(old) is str and (new.endswith(old) or old.endswith(new)):
        return "prefix added" if len(new) > len(old) else "prefix removed"
    return ""
