"""Group pairs by their shapes, and collect what became of each path, a column of values at a time."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate, compress
from typing import Any

import msgspec

from capkit.diff.matching import SIGNATURE_ROLES, Match, Step, shape_matcher
from capkit.diff.shapes import Node, Shape, pair_ranks, shape_reader
from capkit.errors import CapkitError

# How much two payloads are known to have had in common before the route touched one of them.
SEPARATE_CALLS, SAME_TEXT, SAME_CALL = 0, 1, 2

# Shorter values are often equal by coincidence.
_MIN_WORD_CHARS = 12  # for a lower-case word, such as "standard"
_MIN_TEXT_CHARS = 8  # for any other string
_MIN_SIGNIFICANT_DIGITS = 4

# The roles of the strings that a missing one may have become part of.
_CONTAINERS: dict[str | None, tuple[str | None, ...]] = {
    "text": ("text",),
    "reasoning": ("reasoning", "text"),
    **dict.fromkeys(SIGNATURE_ROLES, (*SIGNATURE_ROLES, "tool_id", None)),
}
_Destinations = dict[tuple[Node, str], list[int]]  # offsets in a group, by the place that a value went to and a note


class Group(msgspec.Struct, eq=False):
    """The pairs that have the same two shapes. `before[node.position]` is one value for each pair."""

    shape: Shape
    routed_shape: Shape
    sameness: int
    pairs: list[int] = []
    before: list[Any] = []
    after: list[Any] = []


class Case(msgspec.Struct, frozen=True, gc=False):
    """A step, and the pairs of a group to which it applies: all, or those at `offsets`."""

    group: Group
    step: Step
    offsets: list[int] | None = None

    def pick(self, column: Sequence[Any]) -> Sequence[Any]:
        """Return this case's part of one of the group's columns."""
        return column if self.offsets is None else [column[offset] for offset in self.offsets]

    def members(self) -> Sequence[int]:
        """Return the offsets in the group to which this case applies."""
        return range(len(self.group.pairs)) if self.offsets is None else self.offsets

    def pairs(self) -> Sequence[int]:
        """Return the positions, among all pairs, to which this case applies."""
        return self.pick(self.group.pairs)

    def where(self, wanted: Iterable[Any]) -> "Case":
        """Narrow this case to the pairs for which `wanted` is true."""
        offsets = list(compress(self.members(), wanted))
        return self if len(offsets) == len(self.members()) else Case(self.group, self.step, offsets)

    def split(self, *columns: Sequence[Any]) -> dict[tuple[str, ...], "Case"]:
        """Split this case by the values in `columns`, taken as text."""
        if all(column.count(column[0]) == len(column) for column in columns):
            return {tuple(str(column[0]) for column in columns): self}
        offsets = defaultdict(list)
        keys = zip(*(map(str, column) for column in columns), strict=True)
        for offset, key in zip(self.members(), keys, strict=True):
            offsets[key].append(offset)
        return {key: Case(self.group, self.step, same) for key, same in offsets.items()}

    def values(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the values on both sides of a step that has a destination."""
        to = self.step.to or self.step.leaf
        return self.pick(self.group.before[self.step.leaf.position]), self.pick(self.group.after[to.position])


class Tally(msgspec.Struct, frozen=True):
    """Cases by (event, change, pattern, destination's pattern, note), and the groups that they come from."""

    cases: dict[tuple[str, str, str, str, str], list[Case]]
    groups: list[Group]
    possible: dict[str, int]  # in how many baseline payloads each pattern has a value
    size: int  # the number of pairs


class _Search(msgspec.Struct):
    """A group's new places, and the indexes of their values, which are made when first needed."""

    group: Group
    requests: bool
    places: list[Node]
    pool: set[Any]
    equal: dict[int, dict[Any, list[Node]]] = {}
    inside: dict[tuple[int, str | None], tuple[str, list[int], list[Node]]] = {}


def pair_count(cases: Sequence[Case]) -> int:
    """Count the pairs to which any of the cases applies."""
    whole = {case.group for case in cases if case.offsets is None}
    parts: dict[Group, set[int]] = defaultdict(set)
    for case in cases:
        if case.offsets and case.group not in whole:
            parts[case.group].update(case.offsets)
    return sum(len(group.pairs) for group in whole) + sum(map(len, parts.values()))


def tally_pairs(pairs: Iterable[tuple[Any, Any]], requests: bool, trust_ids: bool = True) -> Tally:
    """Follow every leaf of every pair."""
    groups = _grouped(pairs, requests, trust_ids)
    cases: dict[tuple[str, str, str, str, str], list[Case]] = defaultdict(list)
    possible: dict[str, int] = defaultdict(int)
    match = shape_matcher(requests)
    sizes: Counter[Shape] = Counter()
    for group in groups:
        group.before, group.after = (_columns(side, len(group.pairs)) for side in (group.before, group.after))
        sizes[group.shape] += len(group.pairs)
        for case in _follow(group, match(group.shape, group.routed_shape), requests):
            step = case.step
            destination = step.to.pattern if step.to else ""
            cases[step.event, step.change, step.leaf.pattern, destination, step.note].append(case)
    for shape, size in sizes.items():
        for pattern in {node.pattern for node in shape.nodes.values() if not node.empty}:
            possible[pattern] += size
    return Tally(cases, groups, possible, sizes.total())


def _columns(values: list[Any], rows: int) -> list[tuple[Any, ...]]:
    """Turn the values of payloads of one shape, laid end to end, into a column for each place."""
    # Tuples, because the garbage collector stops visiting one that holds only strings and numbers.
    flat, width = tuple(values), len(values) // rows
    return [flat[position::width] for position in range(width)] if rows > 1 else list(zip(flat))


def _grouped(pairs: Iterable[tuple[Any, Any]], requests: bool, trust_ids: bool) -> list[Group]:
    """Read the pairs into groups."""
    read, clues = shape_reader(requests), cache(_clues)
    groups: dict[tuple[Shape, Shape, int], Group] = {}
    for index, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and type(pair[0]) is type(pair[1]) is dict):
            raise CapkitError(
                f"Pair {index + 1} is not two JSON objects. Pass (baseline body, routed body) pairs of dicts; "
                "assemble_stream turns a stream into one."
            )
        shape, before = read(pair[0])
        routed, after = read(pair[1])
        if (requests or shape.api == routed.api) and (ranks := pair_ranks(shape, before, routed, after)):
            routed, after = read(pair[1], ranks)
        sameness = SAME_CALL if requests else _sameness(shape, clues(shape, routed, trust_ids), before, after)
        group = groups.get((shape, routed, sameness))
        if group is None:
            group = groups[shape, routed, sameness] = Group(shape, routed, sameness)
        group.pairs.append(index)
        group.before += before
        group.after += after
    return list(groups.values())


def _sameness(shape: Shape, clues: list[tuple[int, int, int]], before: list[Any], after: list[Any]) -> int:
    """Recognise one answer seen on both sides of a gateway, where nothing is left to chance."""
    for baseline_at, routed_at, sameness in clues:
        if sameness == SEPARATE_CALLS:
            if before[baseline_at] != after[routed_at]:
                return SEPARATE_CALLS
        elif (
            before[baseline_at] == after[routed_at] and "redacted" not in str(before[baseline_at]).lower()
        ):  # placeholders recur
            return sameness
    return SEPARATE_CALLS if shape.api else SAME_CALL


def _clues(shape: Shape, routed: Shape, trust_ids: bool) -> list[tuple[int, int, int]]:
    """List the places to compare. Unequal lengths mean separate calls; after that the first equal value decides."""
    roles: list[tuple[tuple[str, ...], int]] = [
        (("output_tokens",), SEPARATE_CALLS),
        (("id",), SAME_CALL),
        (("signature",), SAME_CALL),
    ]
    if "output_tokens" in shape.roles and "output_tokens" in routed.roles:
        roles += [(("server_id", "tool_id"), SAME_CALL), (("text",), SAME_TEXT)]
    clues = []
    for names, sameness in roles:
        olds, news = ([leaf for name in names for leaf in side.roles.get(name, ())] for side in (shape, routed))
        if olds and news and (trust_ids or sameness != SAME_CALL):
            clues.append((olds[0].position, news[0].position, sameness))
    return clues


def _follow(group: Group, match: Match, requests: bool) -> list[Case]:
    """Apply the shapes' match to the group's values. A missing value that is found elsewhere outranks the match."""
    places = [leaf for leaf in match.new_leaves if leaf.role != "framing"]
    scalars = (group.after[leaf.position] for leaf in places if leaf.type_name in ("str", "number"))
    search = _Search(group, requests, places, set().union(*scalars))
    cases = []
    for step in match.steps:
        destinations = (
            _find(search, step) if step.event in ("moved", "missing") and step.leaf.role != "framing" else None
        )
        if not destinations:
            cases.append(Case(group, step))
            continue
        for (to, note), offsets in destinations.items():
            cases.append(Case(group, Step("moved", step.change, step.leaf, to, note), sorted(offsets)))
        if rest := set(range(len(group.pairs))).difference(*destinations.values()):
            cases.append(Case(group, step, sorted(rest)))
    # A destination is already on its source's line.
    arrived = {case.step.to.path for case in cases if case.step.event == "moved" and case.step.to}
    return [case for case in cases if case.step.event != "added" or case.step.leaf.path not in arrived]


def _find(search: _Search, step: Step) -> _Destinations:
    """Find the pairs in which the leaf's value is at a place other than the one expected."""
    leaf, group = step.leaf, search.group
    column = group.before[leaf.position]
    expected = group.after[step.to.position] if step.to else None
    if column == expected or (expected and leaf.role == "stop_reason"):  # clients read the API's own stop reason
        return {}
    if leaf.type_name in ("dict", "list"):
        return {} if step.to else _find_whole(search, leaf)
    if leaf.holds_json and not step.to:  # it may have been unpacked
        inner = (part for part in group.shape.leaves if part.embedded and part.path == leaf.path)
        steps = (Step("missing", step.change, part) for part in inner if part.role != "framing")
        if unpacked := next(filter(None, (_find(search, part) for part in steps)), None):
            return unpacked
    # Both sides of a request hold the same text, so even a short one is no coincidence.
    any_text = search.requests and leaf.role == "text"
    wanted = {value for value in search.pool.intersection(column) if any_text or _is_distinctive(value)}
    contained = not step.to and leaf.type_name == "str" and leaf.role in _CONTAINERS
    destinations: _Destinations = defaultdict(list)
    for offset, value in enumerate(column if wanted or contained else ()):
        if expected and expected[offset] == value:
            continue
        if value in wanted and (to := _place_of(search, offset, leaf, value)):
            destinations[to, step.note if step.to and to.role == "text" else ""].append(offset)
        elif contained and (group.sameness or _is_distinctive(value)) and (to := _container(search, offset, leaf)):
            destinations[to, "merged" if to.role == leaf.role == "text" else ""].append(offset)
    return destinations


def _find_whole(search: _Search, leaf: Node) -> _Destinations:
    """Find an object that is compared as one value."""
    column, after = search.group.before[leaf.position], search.group.after
    places = (to for to in search.places if to.type_name == leaf.type_name)
    to = next((to for to in places if after[to.position] == column), None)
    return {(to, ""): list(range(len(column)))} if to else {}


def _place_of(search: _Search, offset: int, leaf: Node, value: Any) -> Node | None:
    """Return a new place that holds this very value in one pair."""
    if offset not in search.equal:
        index = search.equal[offset] = defaultdict(list)
        for place in search.places:
            if place.type_name in ("str", "number"):
                index[search.group.after[place.position][offset]].append(place)
    return next((to for to in search.equal[offset].get(value, ()) if _could_hold(to, leaf)), None)


def _container(search: _Search, offset: int, leaf: Node) -> Node | None:
    """Return a string that has the leaf's value in it. One that is as it was in the baseline has received nothing."""
    group = search.group
    if (offset, leaf.role) not in search.inside:
        places, texts = [], []
        for role in _CONTAINERS[leaf.role]:
            for to in group.routed_shape.roles.get(role, ()):
                text, original = group.after[to.position][offset], group.shape.nodes.get(to.slot)
                if type(text) is str and not (original and group.before[original.position][offset] == text):
                    places.append(to)
                    texts.append(text)
        search.inside[offset, leaf.role] = "\0".join(texts), list(accumulate(len(t) + 1 for t in texts)), places
    joined, ends, places = search.inside[offset, leaf.role]
    start = joined.find(group.before[leaf.position][offset])
    return places[bisect_right(ends, start)] if start >= 0 else None


def _is_distinctive(value: Any) -> bool:
    """Say whether two equal values are unlikely to be a coincidence."""
    if type(value) is str:
        return len(value) >= (_MIN_WORD_CHARS if value.isalpha() and value.islower() else _MIN_TEXT_CHARS)
    return type(value) is not bool and len(repr(abs(value)).replace(".", "").strip("0")) >= _MIN_SIGNIFICANT_DIGITS


def _could_hold(place: Node, leaf: Node) -> bool:
    """Say whether equal values at two places can be the same fact. Two different counters are often equal."""
    if place.role == leaf.role or (place.role in SIGNATURE_ROLES and leaf.role in SIGNATURE_ROLES):
        return True
    if leaf.type_name == "number":
        return place.role in (None, "usage") and (place.role is None or leaf.role is not None)
    if leaf.role == "text":
        return place.feature in (None, "reasoning")
    return place.role != "text" or leaf.role in (None, "reasoning")
