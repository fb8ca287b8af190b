"""Explain each difference between the two sides of a call. What no rule in rules.toml calls harmless is reported."""

import re
import tomllib
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from capkit.apis.answers import ENDINGS, read_answer
from capkit.apis.asked import Asked
from capkit.apis.correspondences import ENUMERATIONS, FIELD_NAMES
from capkit.apis.defined import Side
from capkit.apis.leaves import MEANINGS, Leaf, answer_leaves
from capkit.apis.models import is_other_model, model_facts
from capkit.apis.requests import stream_reports_usage
from capkit.apis.usage import PROBLEMS
from capkit.calls import Call
from capkit.diff.shapes import shown_key
from capkit.diff.sides import Change, follow
from capkit.findings import Severity
from capkit.probes.corpus import meaning, spelling, vocabulary
from capkit.text import counted

FRAMING_TOKENS = 8  # what a gateway may count for its own framing
CATCH_ALL = {"request": "request_fields", "answer": "answer_fields"}

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_FATES = {
    "request": {
        "lost": "never reached the provider",
        "changed": "arrived changed",
        "added": "was added to the request",
    },
    "answer": {"lost": "never came back", "changed": "came back changed", "added": "was added to the answer"},
}
_CODES = {"lost": "field_lost", "added": "field_added", "changed": "value_changed", "moved": "value_changed"}
_SAFE_VALUES = ENUMERATIONS | {*ENDINGS.values(), *PROBLEMS}
_BETA_FLAG = re.compile(r"[a-z0-9-]{3,50}-20\d\d-\d\d-\d\d")
_VALUE_CHARS = 200  # of a value, for a rule's pattern


class Rule(Struct, frozen=True, forbid_unknown_fields=True, rename={"subject": "is"}):
    """A line of rules.toml, which explains the keys."""

    subject: str
    place: str = ".*"
    role: str = ".*"
    note: str = ".*"
    value: str = ".*"
    below: int | None = None
    when: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    default: bool = False
    harmless: str = ""
    severity: Severity | None = None
    capability: str = ""
    code: str = ""
    says: str = ""


class Difference(Struct, frozen=True):
    """One explained difference. Every field is safe to share."""

    side: str  # request or response
    translated: bool
    verdict: str
    field: str  # a dotted path, with each list item's kind in place of its index
    path: str | None = None
    to_path: str | None = None
    note: str = ""
    values: str = ""
    severity: Severity | None = None  # None: harmless, for the reason in `note`
    capability: str | None = None
    code: str | None = None  # where it is not the capability's own
    message: str = ""


def circumstances(call: Call, sent: Asked, arrived: Asked, answered: list[Leaf]) -> set[str]:
    """What a rule's `when` can ask about a whole call."""
    model = model_facts(arrived.model)
    flags = {
        "translated": sent.api != arrived.api,
        "stream": call.stream,
        "claude": arrived.api == "messages" or model.caches == "at markers",
        "thinks only if asked": model.thinks_only_if_asked,
    }
    holding = {f"to {arrived.api}", f"from {sent.api}", *(f"refuses {setting}" for setting in model.refuses)}
    for verb, leaves in (("sent", sent.leaves), ("arrived", arrived.leaves), ("answered", answered)):
        for name, role in {(leaf.name, leaf.unit.role) for leaf in leaves}:
            holding |= {f"{verb} {name}", f"{verb} {name} as {role}"}
        holding.update(
            f"{verb} {leaf.name}={leaf.value}" for leaf in leaves if leaf.name in (*MEANINGS["enumerated"], "ending")
        )
    return holding | {name for name, holds in flags.items() if holds}


def explain(call: Call, sent: Asked, arrived: Asked, answer: Any, private: bool) -> tuple[list[Difference], set[str]]:
    """The differences in both directions, and the call's circumstances. A `private` call holds the user's words."""
    has_counts = not call.stream or stream_reports_usage(sent.api, sent.body)
    is_answered = not call.error and call.body is not None
    issued, returned = (answer_leaves(body or {}, has_counts) if is_answered else [] for body in (answer, call.body))
    holding = circumstances(call, sent, arrived, issued) | ({"sample"} if private else set())
    if any(
        leaf.value == read_answer(answer).stop_reason
        for leaf in returned
        if "reason" in leaf.place[-9:] or leaf.name == "ending"
    ):
        holding.add("original kept")
    for side, leaves, api in (
        (("request", sent.leaves, arrived.api), ("answer", issued, sent.api)) if sent.api != arrived.api else ()
    ):
        meanings = vocabulary(api, side)[0]
        if any(leaf.name[0] == "." and leaf.name not in meanings and leaf.is_anchor for leaf in leaves):
            holding.add(f"foreign {side}")
    keeps_order = "chat" not in (sent.api, arrived.api)  # Chat has a field for each kind of block
    changes = follow(sent.leaves, arrived.leaves, keeps_order)
    if sent.api != arrived.api and (known := vocabulary(arrived.api, "request")[1]):
        copied = set(map(spelling, sent.leaves)) - known
        named = (leaf for leaf in arrived.leaves if leaf.name[0] != "." and leaf.keys[0] not in ("headers", "model"))
        changes += [Change("moved", leaf, leaf, "untranslated") for leaf in named if spelling(leaf) in copied]
    differences = [
        *_explained("request", changes, sent.leaves, arrived.api, holding),
        *_explained("answer", follow(issued, returned, keeps_order), issued, sent.api, holding),
    ]
    return differences, holding


def used_capabilities(sent: Asked, holding: set[str]) -> set[str]:
    """The capabilities that a request depends on: those that the loss of one of its leaves would harm."""
    leaves = {
        (leaf.name, leaf.unit.role, str(leaf.value)[:2] * (not leaf.is_anchor), "image" in leaf.place): leaf
        for leaf in sent.leaves
    }
    rules = (_rule("request", Change("lost", leaf, None), holding) for leaf in leaves.values())
    met = (names.split() for condition, names in _TABLE["met_by"].items() if _holds(condition, holding))
    return {rule.capability for rule in rules if rule.capability}.union(*met)


def _explained(
    side: Side, changes: list[Change], before: list[Leaf], api: str, holding: set[str]
) -> Iterator[Difference]:
    meanings, spellings = vocabulary(api, side)
    beside: dict[Any, set[str]] = {}
    for leaf in before if changes else ():
        own = beside.setdefault(leaf.unit, set())
        own.add(f"beside {leaf.name}")
        if meanings and (leaf.is_anchor or leaf.name == "tool_choice") and meaning(leaf) not in meanings:
            own.add("with no counterpart")
    for change in changes:
        beside.setdefault(change.leaf.unit, set()).add(f"{change.verdict} with {change.leaf.name}")
    for change in changes:
        old, new, leaf = change.old, change.new, change.leaf
        own = {one.removeprefix(f"{change.verdict} ") for one in beside[leaf.unit]}
        if leaf.unit.role or leaf.name[0] != ".":
            unit = leaf.unit
            while unit.parent and (unit := unit.parent).parent:
                own |= beside.get(unit, set()) & {"with no counterpart"}
        own |= {"no counterpart"} if meanings and old and meaning(old) not in meanings else set()
        own |= {"unknown spelling"} if spellings and new and spelling(new) not in spellings else set()
        if old and new and old.name == new.name == "model" and is_other_model(str(old.value), str(new.value)):
            change = change._replace(note="another model")
        elif old and new and old.name == new.name == "input_tokens" and abs(old.value - new.value) <= FRAMING_TOKENS:
            change = change._replace(note="by a few")
        if not (rule := _rule(side, change, holding | own)).default:
            yield _difference(side, change, rule, holding | own, spellings)


@lru_cache(maxsize=8192)
def _candidates(side: str, subject: str, role: str, note: str) -> list[Rule]:
    return [
        rule
        for rule in _rules(side)
        if all(map(re.fullmatch, (rule.subject, rule.role, rule.note), (subject, role, note)))
    ]


@cache
def _rules(side: str) -> list[Rule]:
    return msgspec.convert(_TABLE[side], list[Rule])


def _holds(condition: str, holding: set[str]) -> bool:
    return not holding.isdisjoint(condition.split("|"))


def _rule(side: Side, change: Change, holding: set[str]) -> Rule:
    leaf = change.leaf
    values = [one.value for one in (change.old, change.new if change.verdict != "moved" else None) if one]
    is_bare = (
        leaf.name == "schema"
        and isinstance(leaf.value, dict)
        and not any(v for k, v in leaf.value.items() if k != "type")
    )
    value = "no parameters" if is_bare else " -> ".join(str(one)[:_VALUE_CHARS] for one in values)
    size = leaf.value if type(leaf.value) is int else change.words
    subject = f"{change.verdict} {leaf.name}".replace("\n", " ")
    return next(
        rule
        for rule in _candidates(side, subject, leaf.unit.role, change.note)
        if re.fullmatch(rule.value, value, re.DOTALL)
        and re.fullmatch(rule.place, leaf.place, re.DOTALL)
        and (rule.below is None or size < rule.below)
        and all(_holds(condition, holding) for condition in rule.when)
        and not any(_holds(condition, holding) for condition in rule.unless)
    )


def _difference(side: Side, change: Change, rule: Rule, holding: set[str], spellings: frozenset[str]) -> Difference:
    private, leaf, verdict = "sample" in holding, change.leaf, change.verdict
    field, path = _where(leaf, private, spellings)
    to_field, to_path = _where(change.new, private, spellings) if change.new and verdict == "moved" else (None, None)
    shown = [_shown(one, private) for one in (change.old, change.new if verdict != "moved" else None) if one]
    values = " -> ".join(shown) if all(shown) else ""
    note = change.note if change.note not in ("copy", "joined", "wrapping") else ""
    note = note or (counted(change.words, "word") if verdict == "added" and leaf.name == "text" else "")
    fate = (
        _FATES[side].get(verdict)
        or f"was moved {note if note.startswith(('to the', 'to another')) else f'to `{to_field}`'}"
    )
    fate = "arrived untranslated" if note == "untranslated" else fate
    details = ", ".join(filter(None, (note if verdict != "moved" else "", values)))
    noun = _TABLE["nouns"].get(leaf.name)
    message = f"{f'{noun} at ' if noun else ''}`{field}` {fate}{f' ({details})' if details else ''}"
    capability = rule.capability or CATCH_ALL[side] if rule.severity else None
    return Difference(
        side="request" if side == "request" else "response",
        translated="translated" in holding,
        verdict=verdict,
        field=field,
        path=path,
        to_path=to_path,
        note=rule.harmless or note,
        values=values,
        severity=rule.severity,
        capability=capability,
        code=rule.code or (_CODES[verdict] if capability == CATCH_ALL[side] else None),
        message=f"{message}{f', {rule.says}' if rule.says else ''}." if rule.severity else "",
    )


def _shown(leaf: Leaf, private: bool) -> str:
    """A value, if it is nobody's text."""
    value = leaf.value
    if type(value) in (int, float, bool):
        return (
            ""
            if leaf.name in ("result_id", "parallel") or (private and "metadata" in leaf.keys)
            else f"{value:,}"
            if type(value) is int
            else str(value)
        )
    is_word = type(value) is str and (value in _SAFE_VALUES or (leaf.name == "beta" and _BETA_FLAG.fullmatch(value)))
    return str(value) if is_word and leaf.name not in ("text", "thinking", "stop") else ""


def _where(leaf: Leaf, private: bool, spellings: frozenset[str]) -> tuple[str, str]:
    """A leaf's field and its path. In the user's rows a key below an unknown one may be content, and is a star."""
    kinds = re.findall(r"\[([^\]]*)\]", leaf.place)
    kinds = kinds if len(kinds) == sum(type(key) is int for key in leaf.keys) else []
    field, path, in_a_map = "", "root", False
    for key in leaf.keys:
        if isinstance(key, int):
            kind = kinds.pop(0) if kinds else ""
            field += f"[{kind if re.fullmatch(r'[a-z_.]{1,40}([0-9]{8})?', kind) else ''}]"
            path += f"[{key}]"
            continue
        is_known = key in FIELD_NAMES or key in _keys_in(spellings) or key == "headers"
        shown = (
            key
            if is_known and not (private and in_a_map and key != "user_id")
            else "*"
            if private and in_a_map
            else shown_key(key)
        )
        in_a_map = in_a_map or not is_known or key == "metadata"
        field, path = f"{field}.{shown}", f"{path}['{shown}']"
    return field[1:], path


@cache
def _keys_in(spellings: frozenset[str]) -> frozenset[str]:
    return frozenset(key for keys in spellings for key in keys.split("."))
