"""Work out, once for each pair of shapes, where every leaf of the baseline is on the route."""

from collections import Counter, defaultdict
from itertools import groupby

import msgspec

from capkit.apis.correspondences import BLOCK_LISTS, answer_label
from capkit.diff.shapes import Node, Shape
from capkit.diff.structure import KnownChanges, structural_changes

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
    """The steps for a pair of shapes, and the routed leaves that have no twin in the baseline."""

    steps: list[Step]
    fresh: list[Node]


def match_shapes(before: Shape, after: Shape, requests: bool, seen: KnownChanges) -> Match:
    """Compare the structures with DeepDiff, then follow what is missing through the table of correspondences."""
    same_api = before.api == after.api
    gone: list[tuple[str, Node, Node]] = []  # the change, the leaf, and the outermost place that went with it
    new: list[tuple[str, Node, Node]] = []
    steps: list[Step] = []
    unmatched: set[Node] = set()
    for change, old, now in structural_changes(before, after, seen):
        olds, nows = (old.leaves() if old else []), (now.leaves() if now else [])
        unmatched.update(olds, nows)
        if old and now and not old.empty and not now.empty and (same_api or not (old.children or now.children)):
            steps.append(Step("retyped", change, old, now))
            gone += [(change, leaf, old) for leaf in olds if old.children and leaf.role != "framing"]
        elif old and now and old.empty and now.empty:
            steps.append(Step("empty", change, old, now))
        else:
            gone += [(change, leaf, old) for leaf in olds if old and not (now and old.empty)]
            new += [(change, leaf, now) for leaf in nows if now and not (old and now.empty)]
    for leaf in before.leaves:
        if leaf not in unmatched and not leaf.embedded:
            steps.append(Step("kept", "values_changed", leaf, after.nodes[leaf.slot]))
    for slot, node in before.nodes.items():
        twin = after.nodes.get(slot) if node.empty and node not in unmatched else None
        if twin and twin.type_name != node.type_name:
            steps.append(Step("empty", "type_changes", node, twin))

    fresh = [leaf for leaf in after.leaves if leaf in unmatched or leaf.embedded]
    # Responses gives its ending in one of two places. Another choice's ending stands in for nothing.
    endings = [leaf for leaf in after.roles.get("stop_reason", ()) if "[" not in leaf.pattern]
    places = _places(fresh + endings if same_api else after.leaves)
    used: Counter[tuple[str | None, str]] = Counter()
    for change, leaf, top in sorted(gone, key=lambda entry: (entry[1].feature == "server_tool", entry[1].position)):
        if leaf.empty:
            steps.append(Step("empty", change, leaf))
        elif to := _destination(leaf, places, used, requests):
            merged = leaf.role == "text" and len(before.roles["text"]) > len(after.roles["text"])
            steps.append(Step("moved", change, leaf, to, "merged" if merged else ""))
        else:
            steps.append(Step("missing", change, leaf, note="" if requests else _choice(leaf, top, after, same_api)))
    for change, leaf, top in new:
        is_copy = leaf.role in _ONE_EACH and not leaf.empty and not _same_copy(leaf, after.roles[leaf.role][0])
        note = "" if requests or is_copy else _choice(leaf, top, before, same_api)
        steps.append(Step("empty" if leaf.empty else "added", change, leaf, note=note))
    steps += _reordered(before, after) if same_api else [] if requests else _regrouped(before, after)
    return Match(steps, fresh)


def _name(leaf: Node) -> str:
    """Return the leaf's key in a spelling that is the same for snake case and camel case."""
    return leaf.key.replace("_", "").lower()


def _places(leaves: list[Node]) -> dict[tuple[str | None, str], list[Node]]:
    """Index the leaves that a value may have moved to, by role and by role and name."""
    places: dict[tuple[str | None, str], list[Node]] = defaultdict(list)
    for leaf in leaves:
        if not leaf.holds_json:
            places[leaf.role, _name(leaf)].append(leaf)
            places[leaf.role, ""].append(leaf)
    return places


def _destination(
    leaf: Node, places: dict[tuple[str | None, str], list[Node]], used: Counter[tuple[str | None, str]], requests: bool
) -> Node | None:
    """Return the routed leaf that has the same role, or failing a role the same unmistakable name."""
    if leaf.role in ("framing", "echo") or (requests and leaf.role == "text"):
        return None  # both sides of a request hold the same text, so only finding it shows that it moved
    if leaf.role in (None, "usage", "detail"):
        specific = "_" in leaf.key.strip("_") or not leaf.key.islower()
        named = places.get((leaf.role, _name(leaf)), []) if leaf.key else []
        return next(
            (to for to in named[:16] if to.type_name == leaf.type_name and (specific or _same_parent(leaf, to))), None
        )
    for role in (leaf.role, *_ALSO.get(leaf.role, ())):
        candidates = places.get((role, ""), [])
        if role not in _ONE_EACH or leaf.role == "encrypted":
            if candidates:
                named = places.get((role, _name(leaf)), candidates)
                # Of two counters with one meaning, the API's own is nearer the root than a copy of the provider's.
                return named[0] if leaf.feature or named[0].depth <= candidates[0].depth + 1 else candidates[0]
            continue
        if candidates and not requests and (role, "\0") not in places:
            # A gateway may give everything twice; the second copy of one signature must not stand in for another.
            places[role, "\0"] = [to for to in candidates if _same_copy(to, candidates[0])]
        candidates = places.get((role, "\0"), candidates)
        if used[role, ""] < len(candidates):
            used[role, ""] += 1
            return candidates[used[role, ""] - 1]
    return None


def _same_parent(leaf: Node, other: Node) -> bool:
    """Say whether two leaves sit in the same feature, or under keys of the same name."""
    if leaf.feature:
        return leaf.feature == other.feature
    return bool(leaf.parent_key) and leaf.parent_key == other.parent_key


def _same_copy(leaf: Node, other: Node) -> bool:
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
        now = after.nodes.get(old.slot)
        if now and len(old.children) > 1:
            olds = [item for item in old.children if item.slot in after.nodes]
            nows = [item for item in now.children if item.slot in before.nodes]
            if [item.slot for item in olds] != [item.slot for item in nows]:
                same_kinds = [item.pattern for item in olds] == [item.pattern for item in nows]
                steps.append(Step("reordered", "iterable_item_moved", old, now, "swapped" if same_kinds else ""))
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
