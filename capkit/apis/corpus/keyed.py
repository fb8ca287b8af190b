"""The leaves of Gemini and Converse, which tell a block's kind by its key. See keyed.toml."""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson

from capkit.apis import LIVE_APIS
from capkit.apis import leaves as typed
from capkit.apis.answers import read_answer
from capkit.apis.api import MODEL_ROLES
from capkit.apis.defined import Side
from capkit.apis.gemini import camel
from capkit.apis.leaves import ANCHORS, COUNTS, MAX_DEPTH, MEANINGS, Leaf, Unit, name_of, text_in
from capkit.apis.translate.gemini import as_json_schema
from capkit.apis.values import Body, as_dict, parsed, words

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
KEYED = tuple(name for name, sending in LIVE_APIS.items() if sending.text_type is None)
KEYS = frozenset(
    key
    for api in KEYED
    for side in _TABLE[api].values()
    for pattern in side["names"].values()
    for key in re.findall(r"(?<!\\)\w{2,}", pattern)
) | {"contents", "safetySettings", "cachedContent", "usageMetadata", *_TABLE["roles"]}

_WHOLES = words(_TABLE["wholes"]) | words(MEANINGS["wholes"])
_MODELS_OWN = ".additionalModelRequestFields"  # Bedrock hands these to the model as they are
_RESULT_KEYS = ("output", "content", "result")  # Gemini takes only an object, so a text is put under one of these
_FIRST = dict.fromkeys(("tools", "toolConfig"), -2) | dict.fromkeys(("system", "systemInstruction"), -1)
_ENDING_KEYS: dict[str, tuple[str | int, ...]] = {
    "gemini": ("candidates", 0, "finishReason"),
    "converse": ("stopReason",),
}
_MODES = {0: "disabled", -1: "adaptive"}  # as Gemini's budgets


def meanings_of(api: str, side: Side) -> frozenset[str]:
    """What the API has a place for."""
    return words(_TABLE[api][side]["takes"]) | frozenset(_TABLE[api][side]["names"])


def request_leaves(api: str, body: Body, headers: Mapping[str, str]) -> list[Leaf]:
    """The values of a request in any API."""
    if api not in KEYED:
        return typed.request_leaves(body, headers)
    leaves = _leaves(api, "request", body)
    _number_results(leaves)
    by_name = {leaf.name: leaf for leaf in leaves}
    if api == "gemini":  # it has no words of its own for these
        if (choice := by_name.get("tool_choice")) and sum(leaf.name == "forced_tool" for leaf in leaves) == 1:
            choice.value = "tool" if choice.value == "any" else choice.value
        if "format" in by_name and "output_schema" in by_name:
            by_name["format"].value = "json_schema"
        if (budget := by_name.get("budget")) and type(budget.value) is int and budget.value in _MODES:
            budget.name, budget.value = "thinking_mode", _MODES[budget.value]
    return leaves + typed.request_leaves({}, headers)


def answer_leaves(body: Body, counted: bool = True) -> list[Leaf]:
    """The values of an answer in any API."""
    usual = typed.answer_leaves(body, counted)
    if (api := read_answer(body).api) not in KEYED:
        return usual
    read = [leaf for leaf in usual if leaf.name in ("ending", "contradiction", *COUNTS)]
    for leaf in read:
        leaf.keys = _ENDING_KEYS[str(api)] if leaf.name == "ending" else leaf.keys
    return [leaf for leaf in _leaves(str(api), "answer", body) if counted or leaf.name != "total"] + read


def result_text(result: Any) -> str:
    """A tool's result as one text, whether it came as an object or as JSON in a string."""
    value = as_dict(parsed(result)) or result
    if isinstance(value, dict) and len(value) == 1 and isinstance(inner := next(iter(value.values())), str):
        value = inner if next(iter(value)) in _RESULT_KEYS else value
    return value if isinstance(value, str) else orjson.dumps(value).decode()


@lru_cache(maxsize=8192)
def _name(api: str, side: Side, place: str) -> str:
    names = _TABLE[api][side]["names"].items()
    own = name_of(side, place.removeprefix(_MODELS_OWN)) if place.startswith(f"{_MODELS_OWN}.") else place
    return next((name for name, pattern in names if re.fullmatch(pattern, place)), own)


def unwrapped(redacted: str) -> str:
    """Claude's redacted thinking, which Converse holds as bytes and so encodes once more."""
    inner = text_in(redacted) if redacted.isascii() else redacted
    return inner if re.fullmatch(r"[\w+/=-]+", inner, re.ASCII) else redacted


def _media_type(holder: Body) -> str:
    given = str(holder.get("mimeType") or holder.get("format"))
    return str(_TABLE["synonyms"]["media_type"].get(given, given))


def _meant(name: str, key: str | int, value: Any, holder: Body) -> Any:
    """A value as the other APIs give it."""
    if name == "text" and key != "text":
        return result_text(value)
    if key in ("parameters", "responseSchema"):
        with suppress(AttributeError):  # one that is no schema is compared as it is
            return as_json_schema(value)
    if name == "output_schema":
        return parsed(value)
    if key == "disable_parallel_tool_use":
        return not value
    if type(value) is not str:
        return value
    if name == "media" and key != "text" and _media_type(holder).startswith("text/"):
        return text_in(value)
    if name == "redacted":
        return unwrapped(value)
    value = value.lower() if name in ("tool_choice", "effort", "tier", ".modalities[]") else value
    return _TABLE["synonyms"].get(name, {}).get(value, value)


def _leaves(api: str, side: Side, body: Body) -> list[Leaf]:
    leaves, root = list[Leaf](), Unit("")
    latest = root  # the last block or tool that has ended

    def add(name: str, value: Any, place: str, keys: tuple[str | int, ...], unit: Unit) -> None:
        if name not in ("framing", "skipped", "counter") and value != "":
            leaves.append(leaf := Leaf(name, value, place, keys, unit, unit is not root and name in ANCHORS))
            unit.anchors += [leaf] * leaf.is_anchor

    def walk(value: Any, place: str, keys: tuple[str | int, ...], unit: Unit, holder: Body) -> None:
        nonlocal latest
        key, name = keys[-1], _name(api, side, place)
        if value is None or value == "" or value == []:
            return
        if key == "toolChoice" and type(value) is dict:
            add(name, next(iter(value), ""), place, keys, unit)
        if key in _WHOLES or len(keys) > MAX_DEPTH or not (value and type(value) in (dict, list)):
            # An empty object turns something on only where it is a tool, such as Google's search.
            if value != {} or (unit.role == "tools" and key not in _WHOLES):
                name = "thinking" if name == "text" and holder.get("thought") else name
                name = "short_write_tokens" if key == "inputTokens" and holder.get("ttl") == "5m" else name
                image = "[image]" * (name == "media" and _media_type(holder).startswith("image/"))
                add(name, _meant(name, key, value, holder), place + image, keys, unit)
        elif type(value) is dict:
            own = camel(value) if api == "gemini" else value
            if name.endswith(".functionCall") and not own.get("id"):  # its name then stands for an id
                add("call_id", f"{own.get('name')} {len(leaves)}", f"{place}.name", (*keys, "name"), unit)
            if key == "functionResponse" and own.get("id"):
                own.pop("name", None)
            for field, item in own.items():
                walk(item, f"{place}.{field}", (*keys, field), unit, holder if key == "source" else own)
        else:
            last = None
            for index, item in enumerate(value):
                inner = unit
                if type(item) is dict and "cachePoint" in item:  # it marks the block before it
                    inner = Unit(latest.role, latest)
                elif type(item) is dict:
                    inner = last = Unit(_role(item, str(key), unit.role) if side == "request" else "", unit)
                walk(item, f"{place}[]", (*keys, index), inner, {})
                latest = last or latest
            if last and unit is not root and key != "citations":
                unit.anchors += last.anchors

    # A field that Gemini does not define keeps its spelling, so that it is known for the same on the other side.
    known = {key: own for key in body for own in camel({key: None}) if api == "gemini" and own in KEYS}
    fields = {known.get(key, key): value for key, value in body.items()}
    for key in sorted(fields, key=lambda key: _FIRST.get(key, 0)):
        unit = Unit("system", root) if key == "systemInstruction" else root
        walk(fields[key], f".{key}", (key,), unit, {})
    return leaves


def _role(item: Body, key: str, outer: str) -> str:
    if role := next(filter(None, map(_TABLE["roles"].get, (key, *camel(item)))), None):
        return str(role)
    return "assistant" if item.get("role") in MODEL_ROLES else outer or "user"


def _number_results(leaves: list[Leaf]) -> None:
    """Give each result the number of its call: the one with its id, or else the first open one with its name."""
    calls = [leaf for leaf in leaves if leaf.name == "call_id"]
    names = {leaf.unit: leaf.value for leaf in leaves if leaf.name == "call_name"}
    waiting = dict(enumerate(calls))
    for leaf in (leaf for leaf in leaves if leaf.name == "result_id"):
        fitting = (at for at, call in waiting.items() if leaf.value in (call.value, names.get(call.unit)))
        if (number := next(fitting, None)) is not None:
            leaf.value = number
            del waiting[number]
