"""Look for each missing value elsewhere in the routed payload. A value that is found outranks the table."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from typing import Any

import msgspec

from capkit.diff.hits import Group, Hit
from capkit.diff.matching import SIGNATURE_ROLES, Match, Step
from capkit.diff.shapes import Node

# The roles of the strings that a missing one may have become part of.
_CONTAINERS: dict[str | None, tuple[str | None, ...]] = {
    "text": ("text",),
    "reasoning": ("reasoning", "text"),
    **dict.fromkeys(SIGNATURE_ROLES, (*SIGNATURE_ROLES, "tool_id", None)),
}
_Found = dict[tuple[Node, str], list[int]]  # offsets by destination and note


class Search(msgspec.Struct):
    """A group's new places, and the indexes of their values, which are made when first needed."""

    group: Group
    requests: bool
    places: list[Node]
    pool: set[Any]
    equal: dict[int, dict[Any, list[Node]]] = {}
    inside: dict[tuple[int, str | None], tuple[str, list[int], list[Node]]] = {}


def follow(group: Group, match: Match, requests: bool) -> list[Hit]:
    """Apply the shapes' match to the group's values."""
    places = [leaf for leaf in match.fresh if leaf.role != "framing"]
    scalars = (group.after[leaf.position] for leaf in places if leaf.type_name in ("str", "number"))
    search = Search(group, requests, places, set().union(*scalars))
    hits = []
    for step in match.steps:
        found = _find(search, step) if step.event in ("moved", "missing") and step.leaf.role != "framing" else None
        if not found:
            hits.append(Hit(group, step))
            continue
        for (to, note), offsets in found.items():
            hits.append(Hit(group, Step("moved", step.change, step.leaf, to, note), sorted(offsets)))
        if rest := set(range(len(group.pairs))).difference(*found.values()):
            hits.append(Hit(group, step, sorted(rest)))
    # A destination is already on its source's line.
    arrived = {hit.step.to.path for hit in hits if hit.step.event == "moved" and hit.step.to}
    return [hit for hit in hits if hit.step.event != "added" or hit.step.leaf.path not in arrived]


def _find(search: Search, step: Step) -> _Found:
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
    found: _Found = defaultdict(list)
    for offset, value in enumerate(column if wanted or contained else ()):
        if expected and expected[offset] == value:
            continue
        if value in wanted and (to := _place_of(search, offset, leaf, value)):
            found[to, step.note if step.to and to.role == "text" else ""].append(offset)
        elif contained and (group.sameness or _is_distinctive(value)) and (to := _container(search, offset, leaf)):
            found[to, "merged" if to.role == leaf.role == "text" else ""].append(offset)
    return found


def _find_whole(search: Search, leaf: Node) -> _Found:
    """Find an object that is compared as one value."""
    column, after = search.group.before[leaf.position], search.group.after
    places = (to for to in search.places if to.type_name == leaf.type_name)
    to = next((to for to in places if after[to.position] == column), None)
    return {(to, ""): list(range(len(column)))} if to else {}


def _place_of(search: Search, offset: int, leaf: Node, value: Any) -> Node | None:
    """Return a new place that holds this very value in one pair."""
    if offset not in search.equal:
        index = search.equal[offset] = defaultdict(list)
        for place in search.places:
            if place.type_name in ("str", "number"):
                index[search.group.after[place.position][offset]].append(place)
    return next((to for to in search.equal[offset].get(value, ()) if _could_hold(to, leaf)), None)


def _container(search: Search, offset: int, leaf: Node) -> Node | None:
    """Return a string that has the leaf's value in it. One that is as it was in the baseline has received nothing."""
    group = search.group
    if (offset, leaf.role) not in search.inside:
        places, texts = [], []
        for role in _CONTAINERS[leaf.role]:
            for to in group.routed_shape.roles.get(role, ()):
                text, twin = group.after[to.position][offset], group.shape.nodes.get(to.slot)
                if type(text) is str and not (twin and group.before[twin.position][offset] == text):
                    places.append(to)
                    texts.append(text)
        search.inside[offset, leaf.role] = "\0".join(texts), list(accumulate(len(t) + 1 for t in texts)), places
    joined, ends, places = search.inside[offset, leaf.role]
    start = joined.find(group.before[leaf.position][offset])
    return places[bisect_right(ends, start)] if start >= 0 else None


def _is_distinctive(value: Any) -> bool:
    """Say whether two equal values are unlikely to be a coincidence."""
    if type(value) is str:
        return len(value) >= 12 or (len(value) >= 8 and not (value.isalpha() and value.islower()))
    return type(value) is not bool and len(repr(abs(value)).replace(".", "").strip("0")) >= 4


def _could_hold(place: Node, leaf: Node) -> bool:
    """Say whether equal values at two places can be the same fact. Two different counters are often equal."""
    if place.role == leaf.role or (place.role in SIGNATURE_ROLES and leaf.role in SIGNATURE_ROLES):
        return True
    if leaf.type_name == "number":
        return place.role in (None, "usage") and (place.role is None or leaf.role is not None)
    if leaf.role == "text":
        return place.feature in (None, "reasoning")
    return place.role != "text" or leaf.role in (None, "reasoning")
