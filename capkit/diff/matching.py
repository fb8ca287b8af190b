"""Work out, once for each pair of shapes, where every leaf of the baseline is on the route."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import groupby
from typing import Any

import msgspec
from deepdiff import DeepDiff

from capkit.apis.correspondences import BLOCK_LISTS, answer_label
from capkit.diff.shapes import Node, Shape

SIGNATURE_ROLES = ("signature", "redacted", "encrypted")
# Where else a value may go, in an API that has no place of the same role.
_ALSO = {
    "signature": ("encrypted",),
    "redacted": ("encrypted",),
    "encrypted": ("signature", "redacted"),
    "server_id": ("tool_id",),
    "server_name": ("tool_name", "server_id"),
    "server_input": ("tool_arguments",),
    "server_tool": ("server_id",),
}
# Each of these needs a place of its own on the route. Texts may be joined, and counters repeated.
_ONE_EACH = ("signature", "redacted", "tool_id", "tool_name", "tool_arguments", "cache_marker", "cache_ttl", "strict")
# An API's own counters lie at most this far below its first one. A namesake that is deeper is a copy of the provider's.
_OWN_COUNTER_LEVELS = 1

# An outline is an object or a list without its data: each member's key, or each item's kind and rank, and its type.
_Outline = tuple[tuple[str, str], ...]
_Compare = Callable[[_Outline, _Outline], list[tuple[str, str]]]
_PLACEHOLDERS: dict[str, Any] = {
    "str": "text",
    "empty str": "",
    "number": 0,
    "bool": False,
    "NoneType": None,
    "dict": {},
    "list": [],
}


class Step(msgspec.Struct, frozen=True, gc=False):
    """What became of one leaf.

    `event` is kept, moved, missing, added, retyped, reordered or empty (a null or empty value that differs).
    `note` on a missing or added leaf is "absent" or "fewer" where a model's own choice could explain it.
    """

    event: str
    change: str
    leaf: Node
    to: Node | None = None
    note: str = ""


class Match(msgspec.Struct, frozen=True):
    """The steps for a pair of shapes, and the routed leaves that the baseline does not have."""

    steps: list[Step]
    new_leaves: list[Node]


class _Places(msgspec.Struct, frozen=True):
    """The routed leaves that a value may have moved to."""

    by_role: dict[str | None, list[Node]]
    by_name: dict[tuple[str | None, str], list[Node]]  # by role and name
    taken: Counter[str]  # for the roles that need one place each


def shape_matcher(requests: bool) -> Callable[[Shape, Shape], Match]:
    """Return `match(before, after)`, which remembers each pair of shapes, and each pair of outlines within them."""
    return cache(partial(_match, requests=requests, compare=cache(_compare_outlines)))


def _match(before: Shape, after: Shape, requests: bool, compare: _Compare) -> Match:
    """Compare the structures, then follow what is missing through the table of correspondences."""
    same_api = before.api == after.api
    removed: list[tuple[str, Node, Node]] = []  # the change, the leaf, and the outermost place that went with it
    added: list[tuple[str, Node, Node]] = []
    steps: list[Step] = []
    unmatched: set[Node] = set()
    for change, slot in _structural_changes(before.nodes[""], after, compare):
        old, new = before.nodes.get(slot), after.nodes.get(slot)
        old_leaves, new_leaves = (old.leaves() if old else []), (new.leaves() if new else [])
        unmatched.update(old_leaves, new_leaves)
        if old and new and not old.empty and not new.empty and (same_api or not (old.children or new.children)):
            steps.append(Step("retyped", change, old, new))
            removed += [(change, leaf, old) for leaf in old_leaves if old.children and leaf.role != "framing"]
        elif old and new and old.empty and new.empty:
            steps.append(Step("empty", change, old, new))
        else:
            removed += [(change, leaf, old) for leaf in old_leaves if old and not (new and old.empty)]
            added += [(change, leaf, new) for leaf in new_leaves if new and not (old and new.empty)]
    for leaf in before.leaves:
        if leaf not in unmatched and not leaf.embedded:
            steps.append(Step("kept", "values_changed", leaf, after.nodes[leaf.slot]))

    new_leaves = [leaf for leaf in after.leaves if leaf in unmatched or leaf.embedded]
    # Responses gives its ending in one of two places. Another choice's ending stands in for nothing.
    endings = [leaf for leaf in after.roles.get("stop_reason", ()) if "[" not in leaf.pattern]
    places = _places(new_leaves + endings if same_api else after.leaves, requests)
    for change, leaf, top in sorted(removed, key=lambda entry: (entry[1].feature == "server_tool", entry[1].position)):
        if leaf.empty:
            steps.append(Step("empty", change, leaf))
        elif to := _destination(leaf, places, requests):
            merged = leaf.role == "text" and len(before.roles["text"]) > len(after.roles["text"])
            steps.append(Step("moved", change, leaf, to, "merged" if merged else ""))
        else:
            steps.append(Step("missing", change, leaf, note="" if requests else _choice(leaf, top, after, same_api)))
    for change, leaf, top in added:
        is_copy = leaf.role in _ONE_EACH and not leaf.empty and not _same_list(leaf, after.roles[leaf.role][0])
        note = "" if requests or is_copy else _choice(leaf, top, before, same_api)
        steps.append(Step("empty" if leaf.empty else "added", change, leaf, note=note))
    steps += _reordered(before, after) if same_api else [] if requests else _regrouped(before, after)
    return Match(steps, new_leaves)


def _structural_changes(old: Node, after: Shape, compare: _Compare) -> Iterator[tuple[str, str]]:
    """Yield the name and slot of each difference in or under an object or list that both sides have."""
    # One level at a time: payloads that differ as wholes share most of their objects, and so most of DeepDiff's work.
    for change, key in compare(_outline(old), _outline(after.nodes[old.slot])):
        yield change.replace("dictionary", "iterable") if old.type_name == "list" else change, old.slot + key
    for child in old.children:
        partner = after.nodes.get(child.slot)
        if partner and partner.type_name == child.type_name and child.type_name in ("dict", "list"):
            yield from _structural_changes(child, after, compare)


def _outline(node: Node) -> _Outline:
    """Return an object's or a list's outline. One that is compared as one value has itself as its only member."""
    members = node.children or (() if node.empty else (node,))
    return tuple(
        (
            member.slot.removeprefix(node.slot),
            "empty str" if member.empty and member.type_name == "str" else member.type_name,
        )
        for member in members
    )


def _compare_outlines(before: _Outline, after: _Outline) -> list[tuple[str, str]]:
    """Return each difference that DeepDiff finds between two outlines, as its name and the member's key."""
    old, new = ({key: _PLACEHOLDERS[type_name] for key, type_name in outline} for outline in (before, after))
    # Without the threshold, two objects that have few keys in common count as one change.
    difference = DeepDiff(old, new, view="tree", threshold_to_diff_deeper=0)
    return [(change, level.path(output_format="list")[0]) for change, levels in difference.items() for level in levels]


def _name(leaf: Node) -> str:
    """Return the leaf's key in a spelling that is the same for snake case and camel case."""
    return leaf.key.replace("_", "").lower()


def _places(leaves: list[Node], requests: bool) -> _Places:
    """Index the leaves that a value may have moved to."""
    places = _Places(defaultdict(list), defaultdict(list), Counter())
    named = set()
    for leaf in leaves:
        if leaf.holds_json:
            continue
        others = places.by_role[leaf.role]
        # A gateway may give everything twice; the second copy of one signature must not stand in for another.
        if requests or leaf.role not in _ONE_EACH or not others or _same_list(leaf, others[0]):
            others.append(leaf)
        if (leaf.pattern, leaf.type_name) not in named:  # a list's later items would never be chosen
            named.add((leaf.pattern, leaf.type_name))
            places.by_name[leaf.role, _name(leaf)].append(leaf)
    return places


def _destination(leaf: Node, places: _Places, requests: bool) -> Node | None:
    """Return the routed leaf that has the same role, or failing a role the same unmistakable name."""
    if leaf.role in ("framing", "echo") or (requests and leaf.role == "text"):
        return None  # both sides of a request hold the same text, so only finding it shows that it moved
    if leaf.role is None or leaf.role in ("usage", "detail"):
        specific = "_" in leaf.key.strip("_") or not leaf.key.islower()
        named = places.by_name[leaf.role, _name(leaf)] if leaf.key else []
        return next(
            (to for to in named if to.type_name == leaf.type_name and (specific or _same_parent(leaf, to))), None
        )
    for role in (leaf.role, *_ALSO.get(leaf.role, ())):
        candidates = places.by_role[role]
        if candidates and (role not in _ONE_EACH or leaf.role == "encrypted"):
            first, namesake = candidates[0], (places.by_name[role, _name(leaf)] or candidates)[0]
            return namesake if leaf.feature or namesake.depth <= first.depth + _OWN_COUNTER_LEVELS else first
        if places.taken[role] < len(candidates):
            places.taken[role] += 1
            return candidates[places.taken[role] - 1]
    return None


def _same_parent(leaf: Node, other: Node) -> bool:
    """Say whether two leaves sit in the same feature, or under keys of the same name."""
    if leaf.feature:
        return leaf.feature == other.feature
    return bool(leaf.parent_key) and leaf.parent_key == other.parent_key


def _same_list(leaf: Node, other: Node) -> bool:
    """Say whether two leaves are items of the same list, whatever their kinds."""
    return leaf.pattern.rpartition("[")[0] == other.pattern.rpartition("[")[0]


def _choice(leaf: Node, top: Node, other: Shape, same_api: bool) -> str:
    """Say how a model's choice could explain a leaf that the other side lacks: "absent", "fewer" or not at all."""
    if leaf.feature and not other.features[leaf.feature]:
        return "absent"
    if not same_api:
        return "fewer" if leaf.role == "redacted" or (leaf.role in _ONE_EACH and leaf.role in other.roles) else ""
    emptied = top.slot in other.nodes and leaf.role not in SIGNATURE_ROLES
    return "fewer" if top.is_item or emptied or (leaf.feature == "citation" and top is not leaf) else ""


def _reordered(before: Shape, after: Shape) -> list[Step]:
    """Find the lists whose common items come in another order."""
    steps = []
    for old in before.lists:
        new = after.nodes.get(old.slot)
        if new and len(old.children) > 1:
            olds = [item for item in old.children if item.slot in after.nodes]
            news = [item for item in new.children if item.slot in before.nodes]
            if [item.slot for item in olds] != [item.slot for item in news]:
                same_kinds = [item.pattern for item in olds] == [item.pattern for item in news]
                steps.append(Step("reordered", "iterable_item_moved", old, new, "swapped" if same_kinds else ""))
    return steps


def _regrouped(before: Shape, after: Shape) -> list[Step]:
    """Find interleaved blocks that another API hands back sorted by kind."""
    (old, order), (_, other_order) = _block_order(before), _block_order(after)
    interleaved = len(order) > len(set(order))
    if old and interleaved and len(other_order) == len(set(other_order)) and set(order) <= set(after.features):
        return [Step("reordered", "iterable_item_moved", old)]
    return []


def _block_order(shape: Shape) -> tuple[Node | None, list[str]]:
    """Return the list of content blocks, and its runs of reasoning, text and tool calls."""
    blocks = next((node for node in shape.lists if node.pattern in BLOCK_LISTS), None)
    features = [answer_label(item.pattern, "")[1] for item in blocks.children] if blocks else []
    return blocks, [feature for feature, _ in groupby(f for f in features if f and f != "server_tool")]
