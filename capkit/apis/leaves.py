"""Take a request or an answer apart into its values, each named by what it means in any API. See meanings.toml."""

import base64
import re
import tomllib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from capkit.apis import APIS
from capkit.apis.answers import ENDINGS, JSON_STARTS, read_answer
from capkit.apis.api import BLOCK_MARKERS, SYSTEM_ROLES
from capkit.apis.defined import Side
from capkit.apis.usage import read_usage
from capkit.apis.values import Body, parsed, words

MEANINGS = tomllib.loads(Path(__file__).with_name("meanings.toml").read_text(encoding="utf-8"))
ANCHORS: list[str] = MEANINGS["anchors"]
COUNTS = [f"{kind}_tokens" for kind in ("input", "output", "cache_read", "cache_write", "long_write", "reasoning")]

_WHOLES, _PACKED = words(MEANINGS["wholes"]), words(MEANINGS["packed"])
_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")
MAX_DEPTH = 24  # anything deeper is one value
_MODEL_ITEMS = re.compile(r"reasoning$|_call$")
_RESULTS = re.compile(r"^tool$|^function$|^tool_result$|_call_output$")
# The order in which a provider reads a request, whatever the order of the keys.
_FIRST = dict.fromkeys(("tools", "functions"), -2) | dict.fromkeys(("system", "instructions"), -1)


class Unit(Struct, eq=False):
    """An object in a list, such as a turn, a block or a tool; or the payload itself."""

    role: str  # tools, system, later (a later system message), user, assistant, tool or top; else empty
    parent: "Unit | None" = None
    anchors: "list[Leaf]" = []  # what it is known by: its own, and those of the block that ends it


class Leaf(Struct, eq=False):
    """One value."""

    name: str
    value: Any
    place: str  # as in meanings.toml
    keys: tuple[str | int, ...]  # private
    unit: Unit
    is_anchor: bool = False


@lru_cache(maxsize=16384)
def name_of(side: Side, place: str) -> str:
    """What a place means."""
    if place.endswith("_call].id") and place.count("[") == 1:  # a Responses item has this beside its `call_id`
        return "item_id" if side == "request" else "id"
    for pattern, short in MEANINGS[side]["shorten"]:
        place = re.sub(pattern, short, place)
    return next((name for name, pattern in MEANINGS[side]["names"].items() if re.fullmatch(pattern, place)), place)


def request_leaves(body: Body, headers: Mapping[str, str]) -> list[Leaf]:
    """A request's values in the order of its prompt, and then its beta flags and its other headers."""
    leaves, root = _leaves("request", body)
    in_body = body.get("anthropic_beta")
    flags = [*headers.get("anthropic-beta", "").split(","), *(in_body if isinstance(in_body, list) else ())]
    for flag in sorted({str(flag).strip() for flag in flags} - {""}):
        leaves.append(Leaf("beta", flag, ".headers.anthropic-beta", ("headers", "anthropic-beta"), root))
    for name, value in headers.items():
        if name != "anthropic-beta":
            leaves.append(Leaf(f"header:{name}", value, f".headers.{name}", ("headers", name), root))
    calls: dict[str, int] = {}
    for leaf in leaves:  # ids may be rewritten, as long as each result still names its call
        if leaf.name == "call_id":
            calls[str(leaf.value)] = len(calls)
        elif leaf.name == "result_id":
            leaf.value = calls.get(str(leaf.value), leaf.value)
    last = next((leaf.unit for leaf in reversed(leaves) if leaf.is_anchor and leaf.unit.role), root)
    top = Unit("top", last)  # a marker on the whole request is one on its last block
    for leaf in leaves:
        if leaf.keys[0] in BLOCK_MARKERS:
            leaf.unit = top
    return leaves


def answer_leaves(body: Body, counted: bool = True) -> list[Leaf]:
    """An answer's values, its ending, and if it is `counted` its token counts in one convention."""
    leaves, root = _leaves("answer", body)
    leaves = [leaf for leaf in leaves if leaf.name != "counter" and (counted or leaf.keys[0] != "usage")]
    answer, usage = read_answer(body), read_usage(body)
    if answer.api and answer.stop_reason:
        as_said = ENDINGS.get(answer.stop_reason.lower(), "other")
        ending = as_said if APIS[answer.api].names_tool_calls else answer.ending
        key = next((key for key in ("choices", "stop_reason", "status") if key in body), "stop_reason")
        keys = ("choices", 0, "finish_reason") if key == "choices" else (key,)
        leaves.append(Leaf("ending", answer.stop_reason if ending == "other" else ending, f".{keys[-1]}", keys, root))
    for name in COUNTS if counted else ():
        if count := getattr(usage, name):
            leaves.append(Leaf(name, count, f".usage.{name}", ("usage", name), root))
    if counted and usage.problem:
        leaves.append(Leaf("contradiction", usage.problem, ".usage", ("usage",), root))
    return leaves


def _leaves(side: Side, body: Body) -> tuple[list[Leaf], Unit]:
    leaves: list[Leaf] = []
    root, in_dialogue = Unit(""), False

    def add(value: Any, place: str, keys: tuple[str | int, ...], unit: Unit) -> None:
        if (name := name_of(side, place)) in ("framing", "skipped"):
            return
        if name == "media" and type(value) is str:
            if inline := _DATA_URL.match(value):
                leaves.append(Leaf("media_type", inline[1], place, keys, unit))
                value = text_in(value[inline.end() :]) if inline[1].startswith("text/") else value[inline.end() :]
        elif name == "arguments":
            value = parsed(value)
        elif name == "parallel" and keys[-1] == "disable_parallel_tool_use":
            value = not value
        elif name in MEANINGS["synonyms"] and type(value) is str:
            value = MEANINGS["synonyms"][name].get(value, value)
        if value != {} or len(keys) == 1:
            leaves.append(leaf := Leaf(name, value, place, keys, unit))
            if unit is not root and (name in ANCHORS or (name[0] == "." and place.endswith("].type"))):
                leaf.is_anchor = True
                unit.anchors.append(leaf)

    def walk(value: Any, place: str, keys: tuple[str | int, ...], unit: Unit) -> None:
        nonlocal in_dialogue
        key = keys[-1]
        if type(value) is str and key in _PACKED and value.startswith(JSON_STARTS):
            value = parsed(value)
        if value is None or value == "" or value == []:
            return
        is_whole = key in _WHOLES and len(keys) > 1 and (key != "input" or type(value) is dict)
        if is_whole or len(keys) > MAX_DEPTH or not (value and type(value) in (dict, list)):
            add(value, place, keys, unit)
        elif type(value) is dict:
            for name in sorted(value, key=lambda name: name == "tool_calls") if "tool_calls" in value else value:
                walk(value[name], f"{place}.{name}", (*keys, name), unit)
        else:
            inner = unit
            for index, item in enumerate(value):
                kind, inner = "", unit
                if type(item) is dict:
                    kind = str(item.get("type") or item.get("role") or "")
                    if kind == "custom" and "input_schema" in item:  # Messages' ordinary tool, with its default type
                        kind, item = "", item | {"type": None}
                    role = _role(item, kind, unit.role, in_dialogue) if side == "request" else ""
                    in_dialogue = in_dialogue or role in ("user", "assistant", "tool")
                    inner = Unit(role, unit)
                walk(item, f"{place}[{kind}]", (*keys, index), inner)
            if inner is not unit and unit is not root and key not in ("citations", "annotations"):
                unit.anchors += inner.anchors

    for name in sorted(body, key=lambda name: (_FIRST.get(name, 0), name == "functions")):
        role = {-2: "tools", -1: "system"}.get(_FIRST.get(name, 0), "user" if name == "input" else "")
        is_prompt = side == "request" and role and (name != "input" or type(body[name]) is str)
        walk(body[name], f".{name}", (name,), Unit(role, root) if is_prompt else root)
    return leaves, root


def _role(item: Body, kind: str, outer: str, in_dialogue: bool) -> str:
    if outer == "tools":
        return outer
    if item.get("role") in SYSTEM_ROLES:
        return "later" if in_dialogue else "system"
    if _RESULTS.search(kind) and (kind != "function" or "role" in item):
        return "tool"
    if item.get("role") in ("user", "assistant"):
        return str(item["role"])
    return outer or ("assistant" if _MODEL_ITEMS.search(kind) else "")


def text_in(encoded: str) -> str:
    try:
        return base64.b64decode(encoded).decode()
    except ValueError:
        return encoded
