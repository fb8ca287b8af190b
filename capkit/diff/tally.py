"""Group pairs by their shapes, and collect what became of each path, a column of values at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Any

import msgspec

from capkit.diff.matching import SIGNATURE_ROLES, Match, Step, match_shapes
from capkit.diff.shapes import Node, Shape, pair_ranks, shape_reader
from capkit.diff.structure import Seen
from capkit.errors import CapkitError

# How much two payloads are known to have had in common before the route touched one of them.
LIVE, SAME_TEXT, SAME_CALL = 0, 1, 2
_JOINABLE = ("text", "reasoning")
_MAX_SEARCHED = 256  # texts searched for one that contains a missing text


class Group(msgspec.Struct, eq=False):
    """The pairs that have the same two shapes. `before[node.position]` is one value for each pair."""

    shape: Shape
    routed_shape: Shape
    sameness: int
    pairs: list[int] = []
    before: list[Any] = []
    after: list[Any] = []


class Hit(msgspec.Struct, frozen=True, gc=False):
    """A step, and the pairs of a group to which it applies: all, or those at `offsets`."""

    group: Group
    step: Step
    offsets: list[int] | None = None

    def pick(self, column: Sequence[Any]) -> Sequence[Any]:
        """Return this hit's part of one of the group's columns."""
        return column if self.offsets is None else [column[offset] for offset in self.offsets]

    def places(self) -> Sequence[int]:
        """Return the offsets in the group to which this hit applies."""
        return range(len(self.group.pairs)) if self.offsets is None else self.offsets

    def where(self, wanted: Iterable[Any]) -> "Hit":
        """Narrow this hit to the pairs for which `wanted` is true."""
        offsets = list(compress(self.places(), wanted))
        return self if len(offsets) == len(self.places()) else Hit(self.group, self.step, offsets)

    def split(self, *columns: Sequence[Any]) -> dict[tuple[str, ...], "Hit"]:
        """Split this hit by the values in `columns`, taken as text."""
        if all(column.count(column[0]) == len(column) for column in columns):
            return {tuple(str(column[0]) for column in columns): self}
        offsets = defaultdict(list)
        for offset, key in zip(self.places(), zip(*(map(str, column) for column in columns), strict=True), strict=True):
            offsets[key].append(offset)
        return {key: Hit(self.group, self.step, same) for key, same in offsets.items()}

    def values(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the values on both sides of a step that has a destination."""
        to = self.step.to or self.step.leaf
        return self.pick(self.group.before[self.step.leaf.position]), self.pick(self.group.after[to.position])


def pair_count(hits: Iterable[Hit]) -> int:
    """Count the pairs to which any of the hits applies."""
    whole: set[Group] = set()
    parts: dict[Group, set[int]] = defaultdict(set)
    for hit in hits:
        if hit.offsets is None:
            whole.add(hit.group)
        else:
            parts[hit.group].update(hit.offsets)
    return sum(len(group.pairs) for group in whole) + sum(len(part) for g, part in parts.items() if g not in whole)


class Tally(msgspec.Struct, frozen=True):
    """Hits by (event, change, pattern, destination's pattern, note), and the groups that they come from."""

    hits: dict[tuple[str, str, str, str, str], list[Hit]]
    groups: list[Group]
    possible: Counter[str]  # in how many baseline payloads each pattern has a value
    size: int


def tally_pairs(pairs: Iterable[tuple[Any, Any]], requests: bool, trust_ids: bool = True) -> Tally:
    """Follow every leaf of every pair."""
    groups = _grouped(pairs, requests, trust_ids)
    hits: dict[tuple[str, str, str, str, str], list[Hit]] = defaultdict(list)
    possible: Counter[str] = Counter()
    seen: Seen = {}
    sizes: Counter[Shape] = Counter()
    for group in groups:
        group.before, group.after = (_columns(side, len(group.pairs)) for side in (group.before, group.after))
        sizes[group.shape] += len(group.pairs)
        for hit in _follow(group, match_shapes(group.shape, group.routed_shape, requests, seen), requests):
            step = hit.step
            hits[step.event, step.change, step.leaf.pattern, step.to.pattern if step.to else "", step.note].append(hit)
    for shape, size in sizes.items():
        for pattern in {node.pattern for node in shape.nodes.values() if not node.empty}:
            possible[pattern] += size
    return Tally(hits, groups, possible, sizes.total())


def _columns(values: list[Any], rows: int) -> list[list[Any]]:
    """Turn the values of payloads of one shape, laid end to end, into a column for each place."""
    width = len(values) // rows
    return [values[position::width] for position in range(width)]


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
        if shape.api == routed.api and (ranks := pair_ranks(shape, before, routed, after)):
            routed, after = read(pair[1], ranks)
        sameness = (
            SAME_CALL if requests else _sameness(shape, clues(shape, routed), before, after) if trust_ids else LIVE
        )
        group = groups.get((shape, routed, sameness))
        if group is None:
            group = groups[shape, routed, sameness] = Group(shape, routed, sameness)
        group.pairs.append(index)
        group.before += before
        group.after += after
    return list(groups.values())


def _sameness(shape: Shape, clues: list[tuple[int, int, int]], before: list[Any], after: list[Any]) -> int:
    """Recognise one answer seen on both sides of a gateway, where nothing is left to chance."""

    for ours, theirs, sameness in clues:
        if (before[ours] == after[theirs]) != (sameness == LIVE):
            return sameness
    return LIVE if shape.api else SAME_CALL


def _clues(shape: Shape, routed: Shape) -> list[tuple[int, int, int]]:
    """List the places to compare, in order: unequal lengths mean LIVE, and after that the first equal value decides."""
    roles: list[tuple[tuple[str, ...], int]] = [
        (("output_tokens",), LIVE),
        (("id",), SAME_CALL),
        (("signature",), SAME_CALL),
    ]
    if "output_tokens" in shape.roles and "output_tokens" in routed.roles:
        roles += [(("server_id", "tool_id"), SAME_CALL), (("text",), SAME_TEXT)]
    clues = []
    for names, sameness in roles:
        ours, theirs = ([leaf for name in names for leaf in side.roles.get(name, ())] for side in (shape, routed))
        if ours and theirs:
            clues.append((ours[0].position, theirs[0].position, sameness))
    return clues


def _follow(group: Group, match: Match, requests: bool) -> list[Hit]:
    """Apply the shapes' match to the group's values. A value found elsewhere outranks the table."""
    scalars = [leaf for leaf in match.fresh if leaf.type_name in ("str", "number") and leaf.role != "framing"]
    pool = set().union(*[group.after[leaf.position] for leaf in scalars])
    indexes: dict[int, dict[Any, list[Node]]] = {}
    hits, added = [], []
    for step in match.steps:
        if step.event == "added":
            added.append(step)
            continue
        found: dict[Node, list[int]] = {}
        if step.event in ("moved", "missing") and step.leaf.role != "framing":
            found = _found_equal(group, step, scalars, pool, indexes) or _found_inside(group, step, requests)
        if not found:
            hits.append(Hit(group, step))
            continue
        for to, offsets in found.items():
            note = "" if to.role not in _JOINABLE else step.note if step.to else _joined_note(group, step, to, offsets)
            hits.append(Hit(group, Step("moved", step.change, step.leaf, to, note), offsets))
        rest = set(range(len(group.pairs))).difference(*found.values())
        if rest:
            hits.append(Hit(group, step, sorted(rest)))
    # A destination is already on its source's line.
    arrived = {hit.step.to.path for hit in hits if hit.step.event == "moved" and hit.step.to}
    return hits + [Hit(group, step) for step in added if step.leaf.path not in arrived]


def _joined_note(group: Group, step: Step, to: Node, offsets: list[int]) -> str:
    """Say whether a text was found as only part of another."""
    return "" if group.before[step.leaf.position][offsets[0]] == group.after[to.position][offsets[0]] else "merged"


def _found_equal(
    group: Group, step: Step, scalars: list[Node], pool: set[Any], indexes: dict[int, dict[Any, list[Node]]]
) -> dict[Node, list[int]]:
    """Find the pairs in which the leaf's very value is at a new place, other than the one expected."""
    leaf, found = step.leaf, defaultdict(list)
    column = group.before[leaf.position]
    expected = group.after[step.to.position] if step.to else None
    if leaf.type_name not in ("str", "number") or column == expected:
        return {}
    wanted = set(filter(_is_distinctive, pool.intersection(column)))
    for offset, value in enumerate(column if wanted else ()):
        if value in wanted and not (expected and expected[offset] == value):
            if offset not in indexes:
                indexes[offset] = defaultdict(list)
                for place in scalars:
                    indexes[offset][group.after[place.position][offset]].append(place)
            if to := next((to for to in indexes[offset].get(value, ()) if _could_hold(to, leaf)), None):
                found[to].append(offset)
    return found


def _found_inside(group: Group, step: Step, requests: bool) -> dict[Node, list[int]]:
    """Find the pairs in which a missing text is part of a longer one, or a signature part of a new string."""
    leaf, routed = step.leaf, group.routed_shape
    found: dict[Node, list[int]] = defaultdict(list)
    if step.to or leaf.embedded or leaf.role not in (None, *_JOINABLE, *SIGNATURE_ROLES):
        return {}
    if leaf.role is None:  # an object that is compared whole
        places = routed.roles.get(None, []) if leaf.type_name in ("dict", "list") else []
        places = [to for to in places if to.slot not in group.shape.nodes and to.type_name == leaf.type_name]
    elif leaf.role in _JOINABLE:
        places = routed.roles.get(leaf.role, []) + (routed.roles.get("text", []) if leaf.role != "text" else [])
    else:
        places = [to for role in (None, "tool_id", *SIGNATURE_ROLES) for to in routed.roles.get(role, ())]
    for to in places[:_MAX_SEARCHED]:
        # A place that still holds just what it held in the baseline has received nothing.
        twin = group.shape.nodes.get(to.slot)
        held = group.before[twin.position] if twin else [None] * len(group.pairs)
        taken = set().union(*found.values())
        columns = zip(group.before[leaf.position], group.after[to.position], held, strict=True)
        for offset, (value, there, earlier) in enumerate(columns):
            if type(value) is str:
                telling = requests or group.sameness or _is_distinctive(value)
                inside = type(there) is str and value in there and there != earlier and telling
            else:
                inside = type(value) is tuple and value == there
            if inside and offset not in taken:
                found[to].append(offset)
    return found


def _is_distinctive(value: Any) -> bool:
    """Say whether two equal values are unlikely to be a coincidence."""
    if type(value) is str:
        return len(value) >= 12 or (len(value) >= 8 and not (value.isalpha() and value.islower()))
    return len(repr(abs(value)).replace(".", "").strip("0")) >= 4


def _could_hold(place: Node, leaf: Node) -> bool:
    """Say whether equal values at two places can be the same fact. Two different counters are often equal."""
    if place.role == leaf.role or (place.role in SIGNATURE_ROLES and leaf.role in SIGNATURE_ROLES):
        return True
    if leaf.type_name == "number":
        return place.role in (None, "usage") and (place.role is None or leaf.role is not None)
    if leaf.role == "text":
        return place.feature in (None, "reasoning")
    return place.role != "text" or leaf.role in (None, "reasoning")
