"""Split a payload into its values and its shape, so that all work on structure is done once for each shape."""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from capkit.apis import response_api
from capkit.apis.answers import JSON_STARTS
from capkit.apis.correspondences import ANSWER_WHOLES, OVERRULED, REQUEST_WHOLES, answer_label, kind_of, request_label
from capkit.apis.requests import request_api
from capkit.apis.values import parsed

MAX_DEPTH = 32  # anything deeper is compared as one value, which keeps recursion within Python's limit
CONTENT_ROLES = ("text", "reasoning", "tool_arguments", "server_input", "server_tool", "echo")
_EMPTY_TEXT, _JSON_TEXT = object(), object()
_EMPTY_TOKENS = (_EMPTY_TEXT, type(None), 0, (None,))  # "", null, [] and {}
_TYPE_NAMES = {str: "str", _EMPTY_TEXT: "str", _JSON_TEXT: "str", bool: "bool", type(None): "NoneType"}
# A key is data if it looks like a secret, an id (five capitals in a row, or four digits) or a sentence.
_FIELD_NAME = re.compile(r"(?!sk-|.*[A-Z]{5}|(.*\d){4}|.*_\d+[A-Za-z]{2})[A-Za-z_$][\w$-]{0,63}", re.ASCII)
Keys = tuple[str | int, ...]


class Node(msgspec.Struct, eq=False, gc=False):
    """A place in a shape."""

    slot: str  # unique; equal on both sides where two places line up
    pattern: str  # the slot without ranks: the unit by which the report counts
    path: str  # in DeepDiff's notation, and safe to share
    keys: Keys  # the real keys and indexes that lead here; private
    key: str
    parent_key: str
    depth: int
    embedded: bool  # inside JSON held in a string
    is_item: bool = False
    rank: int = 0  # among list items of its kind
    position: int = 0  # in the payload's list of values
    type_name: str = ""
    empty: bool = False
    holds_json: bool = False
    role: str | None = None
    feature: str | None = None
    children: "tuple[Node, ...]" = ()

    def leaves(self) -> "list[Node]":
        """Return the leaves at or under this place."""
        return [leaf for child in self.children for leaf in child.leaves()] if self.children else [self]


class Shape(msgspec.Struct, eq=False):
    """Everything about a payload but its values."""

    api: str | None
    nodes: dict[str, Node]
    leaves: list[Node]  # those with a value, including embedded ones
    roles: dict[str | None, list[Node]]
    features: Counter[str]  # how many leaves each feature has
    json_strings: list[Node]  # strings that hold JSON other than the model's own output
    lists: list[Node]


def shape_reader(requests: bool) -> Callable[..., tuple[Shape, list[Any]]]:
    """Return `read(body, ranks=())`, which gives a payload's shape and values and remembers each shape."""
    wholes = REQUEST_WHOLES if requests else ANSWER_WHOLES
    whole_keys = frozenset(wholes)
    label = request_label if requests else answer_label
    shapes: dict[tuple[Any, ...], Shape] = {}

    def walk(root: Any) -> tuple[tuple[Any, ...], list[Any]]:
        # Breadth first and without a call for each value: this loop is most of the cost of a large run.
        values, tokens = [root], list[Any]()
        add = tokens.append
        for value in values:
            kind = type(value)
            if kind is str:
                if value and value[0] not in "{[":
                    add(str)
                else:
                    add(_EMPTY_TEXT if not value else _JSON_TEXT if value.startswith(JSON_STARTS) else str)
            elif kind is dict:
                named = value.get("type") or value.get("role")
                add((named if type(named) is str else None, *value))
                if whole_keys.isdisjoint(value):
                    values += value.values()
                else:
                    values += [(v,) if v and type(v) in wholes.get(k, ()) else v for k, v in value.items()]
            elif kind is list:
                add(len(value))
                values += value
            else:
                add(kind if kind is not tuple else "list" if type(value[0]) is list else "dict")
        return tuple(tokens), values

    def shape_of(body: Any, tokens: tuple[Any, ...], ranks: tuple[tuple[int, int], ...]) -> Shape:
        key = (tokens, ranks)
        shape = shapes.get(key)
        if shape is None:
            api = request_api(body) if requests and isinstance(body, dict) else response_api(body)
            shape = shapes[key] = _describe(api, tokens, dict(ranks), label)
        return shape

    def read(body: Any, ranks: tuple[tuple[int, int], ...] = ()) -> tuple[Shape, list[Any]]:
        tokens, values = walk(body)
        shape = shape_of(body, tokens, ranks)
        if not shape.json_strings:
            return shape, values
        for string in shape.json_strings:
            inner_tokens, inner_values = walk(parsed(values[string.position]))
            tokens += inner_tokens
            values += inner_values
        return shape_of(body, tokens, ranks), values

    return read


def _describe(
    api: str | None, tokens: tuple[Any, ...], ranks: dict[int, int], label: Callable[[str, str], tuple[Any, Any]]
) -> Shape:
    """Rebuild the structure from the tokens, in the order in which they were written."""
    root = Node("", "", "root", (), "", "", 0, False)
    shape = Shape(api, {}, [], {}, Counter(), [], [])
    queue: list[Node] = [root]
    strings_read = 0
    for position, token in enumerate(tokens):
        if position == len(queue):  # the payload has ended, and the JSON inside its strings follows
            string = shape.json_strings[strings_read]
            inside = Node(
                string.slot + "$", string.pattern, string.path, string.keys, string.key, string.key, string.depth, True
            )
            queue.append(inside)
            strings_read += 1
        node = queue[position]
        node.position = position
        if type(token) is tuple:
            node.type_name, children = "dict", _members(node, token[1:])
        elif type(token) is int:
            node.type_name, children = "list", _items(node, tokens, len(queue), token, ranks)
        else:
            node.type_name, children = token if type(token) is str else _TYPE_NAMES.get(token, "number"), ()
        node.empty = token in _EMPTY_TOKENS
        queue += children
        if node.depth < MAX_DEPTH:
            node.children = children
        elif node.depth > MAX_DEPTH:
            continue
        if not node.embedded:
            shape.nodes[node.slot] = node
            if type(token) is int and token:
                shape.lists.append(node)
        if not node.children:
            node.role, node.feature = label(node.pattern, node.key)
            if token is _JSON_TEXT and not node.embedded and node.role not in CONTENT_ROLES:
                node.holds_json = True
                shape.json_strings.append(node)
            if not node.empty:
                shape.leaves.append(node)
    if strings_read:  # what a string holds is as near the root as the string
        starts = {string.path: string.position for string in shape.json_strings}
        shape.leaves.sort(key=lambda leaf: starts.get(leaf.path, leaf.position))
    patterns = {leaf.pattern for leaf in shape.leaves}
    for leaf in shape.leaves:
        if OVERRULED.get(leaf.pattern) in patterns:
            leaf.role = "framing"
        shape.roles.setdefault(leaf.role, []).append(leaf)
    shape.features.update(leaf.feature for leaf in shape.leaves if leaf.feature)
    return shape


@lru_cache(maxsize=4096)
def shown_key(key: str) -> str:
    """Return a key as a shareable path spells it."""
    return key if _FIELD_NAME.fullmatch(key) else "*"


def _members(parent: Node, names: tuple[str, ...]) -> tuple[Node, ...]:
    """Make the nodes for an object's members."""
    if parent.depth >= MAX_DEPTH:
        return (_too_deep(),) * len(names)
    slot, pattern, embedded, depth = parent.slot, parent.pattern, parent.embedded, parent.depth + 1
    members = []
    for key in map(str, names):
        shown = shown_key(key)
        path, keys = (parent.path, parent.keys) if embedded else (f"{parent.path}['{shown}']", (*parent.keys, key))
        members.append(Node(f"{slot}\0{key}", f"{pattern}.{shown}", path, keys, key, parent.key, depth, embedded))
    return tuple(members)


def _too_deep() -> Node:
    """Make a node that only keeps the count of positions right."""
    return Node("", "", "", (), "", "", MAX_DEPTH + 1, True)


def _items(parent: Node, tokens: tuple[Any, ...], first: int, count: int, ranks: dict[int, int]) -> tuple[Node, ...]:
    """Make the nodes for a list's items, each ranked among those of its kind."""
    if parent.depth >= MAX_DEPTH:
        return (_too_deep(),) * count
    embedded, depth = parent.embedded, parent.depth + 1
    last_rank: dict[str, int] = {}
    items = []
    for index, token in enumerate(tokens[first : first + count]):
        kind = kind_of(parent.key, token[1:], token[0]) if type(token) is tuple else ""
        last_rank[kind] = last_rank.get(kind, -1) + 1
        rank = ranks.get(first + index, last_rank[kind])
        slot, pattern = f"{parent.slot}\1{kind}\1{rank}", f"{parent.pattern}[{kind}]"
        path, keys = (parent.path, parent.keys) if embedded else (f"{parent.path}[{index}]", (*parent.keys, index))
        items.append(Node(slot, pattern, path, keys, parent.key, parent.parent_key, depth, embedded, True, rank))
    return tuple(items)


def pair_ranks(
    before: Shape, before_values: list[Any], after: Shape, after_values: list[Any]
) -> tuple[tuple[int, int], ...]:
    """Re-rank list items of one kind so that those with a value in common line up; the rest keep their order."""
    changes = []
    for routed in after.lists:
        baseline = before.nodes.get(routed.slot)
        if baseline is None or baseline.type_name != "list":
            continue
        if not any(item.rank for item in (*baseline.children, *routed.children)):
            continue
        known = _unique_strings(baseline, before_values)
        ranks: dict[Node, int] = {}
        taken = set()
        for string, item in _unique_strings(routed, after_values).items():
            partner = known.get(string)
            if item and partner and item not in ranks and (partner.pattern, partner.rank) not in taken:
                ranks[item] = partner.rank
                taken.add((partner.pattern, partner.rank))
        free: Counter[str] = Counter()
        for item in routed.children:
            if item not in ranks:
                while (item.pattern, free[item.pattern]) in taken:
                    free[item.pattern] += 1
                ranks[item] = free[item.pattern]
                free[item.pattern] += 1
        changes += [(item.position, rank) for item, rank in ranks.items() if rank != item.rank]
    return tuple(changes)


def _unique_strings(parent: Node, values: list[Any]) -> dict[tuple[str, str], Node | None]:
    """Map each string in a list's items to the one item that holds it, or to None where several do."""
    holders: dict[tuple[str, str], Node | None] = {}
    for item in parent.children:
        for leaf in item.leaves():
            if leaf.type_name == "str" and leaf.role != "framing" and not leaf.empty:
                string = (leaf.pattern, values[leaf.position])
                holders[string] = item if holders.get(string, item) is item else None
    return holders
