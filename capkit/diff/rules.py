"""Explain each difference between the two sides of a call. What no rule in rules.toml calls harmless is reported."""

import re
import tomllib
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from capkit.apis.answers import read_answer
from capkit.apis.asked import Asked
from capkit.apis.corpus import meaning, spelling, vocabulary
from capkit.apis.corpus.keyed import answer_leaves
from capkit.apis.defined import Side
from capkit.apis.leaves import MEANINGS, Leaf
from capkit.apis.models import is_other_model, model_facts
from capkit.apis.requests import stream_reports_usage
from capkit.calls import Call
from capkit.diff.sides import Change, follow
from capkit.diff.wording import Wording
from capkit.findings import Severity
from capkit.groups import grouped
from capkit.text import counted

FRAMING_TOKENS = 8  # what a gateway may count for its own framing
CATCH_ALL = {"request": "request_fields", "answer": "answer_fields"}

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_OUTCOMES = {
    "request": {
        "lost": "never reached the provider",
        "changed": "arrived changed",
        "added": "was added to the request",
    },
    "answer": {"lost": "never came back", "changed": "came back changed", "added": "was added to the answer"},
}
_CODES = {"lost": "field_lost", "added": "field_added", "changed": "value_changed", "moved": "value_changed"}
_MOVES = {
    "untranslated": "arrived untranslated",
    "to another block": "was moved to another block",
    "to the role system": "was moved ahead of the history, into the system prompt",
}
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
    message: str = ""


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

    @property
    def cause(self) -> tuple[str | None, ...]:
        """What it shares with the same thing in other calls, whose indexes, numbers and counts of words vary."""
        word = self.values if self.values[:1].isalpha() and self.severity else ""
        return (
            self.side,
            self.verdict,
            self.field,
            self.severity,
            self.capability,
            self.note.lstrip("0123456789,"),
            word,
        )


def circumstances(stream: bool, sent: Asked, arrived: Asked, answered: list[Leaf]) -> set[str]:
    """What a rule's `when` can ask about a whole call."""
    model = model_facts(arrived.model)
    flags = {
        "translated": sent.api != arrived.api,
        "stream": stream,
        "claude": arrived.api == "messages" or model.caches == "at markers",
        "thinks only if asked": model.thinks_only_if_asked,
    }
    holding = {f"to {arrived.api}", f"from {sent.api}", *(f"refuses {setting}" for setting in model.refuses)}
    for verb, leaves in (("sent", sent.leaves), ("arrived", arrived.leaves), ("answered", answered)):
        for name, role in {(leaf.name, leaf.unit.role) for leaf in leaves}:
            holding |= {f"{verb} {name}", f"{verb} {name} as {role}", f"{verb} kind {_kind(name)}"}
        holding.update(
            f"{verb} {leaf.name}={leaf.value}" for leaf in leaves if leaf.name in (*MEANINGS["enumerated"], "ending")
        )
    return holding | {name for name, holds in flags.items() if holds}


@lru_cache(maxsize=8192)
def _kind(name: str) -> str | None:
    return next((kind for kind, pattern in MEANINGS["kinds"].items() if re.search(pattern, name)), None)


def explain(call: Call, sent: Asked, arrived: Asked, answer: Any, private: bool) -> tuple[list[Difference], set[str]]:
    """The differences in both directions, and the call's circumstances. A `private` call holds the user's words."""
    if sent.api != arrived.api and not all(vocabulary(one.api, "request")[0] for one in (sent, arrived)):
        return [], set()  # without both vocabularies, a translation could not be told from a loss
    has_counts = not call.stream or stream_reports_usage(sent.api, sent.body)
    is_answered = not call.error and call.body is not None
    issued, returned = (answer_leaves(body or {}, has_counts) if is_answered else [] for body in (answer, call.body))
    holding = circumstances(call.stream, sent, arrived, issued) | ({"sample"} if private else set())
    reasons = [leaf.value for leaf in returned if leaf.place.endswith("reason")]
    holding |= {"original kept"} if reasons and read_answer(answer).stop_reason in reasons else set()

    keeps_order = "chat" not in (sent.api, arrived.api)  # Chat has a field for each kind of block
    requests = follow(sent.leaves, arrived.leaves, keeps_order) + _untranslated(sent, arrived)
    sides: dict[Side, tuple[list[Change], list[Leaf], str]] = {
        "request": (requests, sent.leaves, arrived.api),
        "answer": (follow(issued, returned, keeps_order), issued, sent.api),
    }
    for side, (_, before, to_api) in sides.items() if sent.api != arrived.api else ():
        meanings = vocabulary(to_api, side)[0]
        if any(leaf.is_anchor and leaf.name[0] == "." and leaf.name not in meanings for leaf in before):
            holding.add(f"foreign {side}")
    wording = Wording((sent.api, arrived.api), [*sent.leaves, *issued] if private else None)
    differences = [
        _difference(side, change, rule, wording)
        for side, own in sides.items()
        for change, rule in _ruled(side, *own, holding)
        if not rule.default
    ]
    return differences, holding


def _untranslated(sent: Asked, arrived: Asked) -> list[Change]:
    """The leaves that a translator copied in the client's spelling, which the provider's API does not have."""
    if sent.api == arrived.api or not (known := vocabulary(arrived.api, "request")[1]):
        return []
    copied = set(map(spelling, sent.leaves)) - known
    named = (leaf for leaf in arrived.leaves if leaf.name[0] != "." and leaf.keys[0] != "headers")
    return [Change("moved", leaf, leaf, "untranslated") for leaf in named if spelling(leaf) in copied]


def used_capabilities(sent: Asked, holding: set[str]) -> set[str]:
    """The capabilities that a request depends on: those that the loss of one of its leaves would harm."""
    leaves = {
        (leaf.name, leaf.unit.role, str(leaf.value)[:2] * (not leaf.is_anchor), "image" in leaf.place): leaf
        for leaf in sent.leaves
    }
    rules = (_rule("request", Change("lost", leaf, None), holding) for leaf in leaves.values())
    met = (names.split() for condition, names in _TABLE["met_by"].items() if _holds(condition, holding))
    return {rule.capability for rule in rules if rule.capability}.union(*met)


def _ruled(
    side: Side, changes: list[Change], before: list[Leaf], to_api: str, holding: set[str]
) -> Iterator[tuple[Change, Rule]]:
    """Each change, and the rule that fits it in the call's circumstances and its own."""
    meanings, spellings = vocabulary(to_api, side)
    blocks = grouped(before if changes else (), lambda leaf: leaf.unit)
    by_verdict = grouped(changes, lambda change: (change.leaf.unit, change.verdict))
    foreign = {
        leaf.unit
        for leaves in blocks.values()
        for leaf in leaves
        if meanings and (leaf.is_anchor or leaf.name == "tool_choice") and meaning(leaf) not in meanings
    }
    for change in changes:
        old, new, unit = change.old, change.new, change.leaf.unit
        kind = _kind(change.leaf.name)
        flags = {
            "kind on both sides": kind and {f"sent kind {kind}", f"arrived kind {kind}"} <= holding,
            "no counterpart": meanings and old and meaning(old) not in meanings,
            "with no counterpart": unit in foreign or (unit.role and unit.parent in foreign and unit.parent.role),
            "unknown spelling": spellings and new and spelling(new) not in spellings,
        }
        own = {name for name, holds in flags.items() if holds}
        own.update(f"beside {leaf.name}" for leaf in blocks.get(unit, ()))
        own.update(f"with {other.leaf.name}" for other in by_verdict[unit, change.verdict])
        if old and new and old.name == new.name == "model" and is_other_model(str(old.value), str(new.value)):
            change = change._replace(note="another model")
        elif old and new and old.name == new.name == "input_tokens" and abs(old.value - new.value) <= FRAMING_TOKENS:
            change = change._replace(note="by a few")
        yield change, _rule(side, change, holding | own)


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


def _difference(side: Side, change: Change, rule: Rule, wording: Wording) -> Difference:
    leaf, verdict, note = change.leaf, change.verdict, change.note
    field, path = wording.where(leaf)
    to_field, to_path = wording.where(change.new) if change.new and verdict == "moved" else (None, None)
    values = wording.values([one for one in (change.old, None if to_path else change.new) if one])
    if note in ("copy", "joined", "wrapping", "") and verdict in ("added", "lost"):
        note = counted(change.words, "word") if verdict == "added" and leaf.name == "text" else ""

    outcome = _OUTCOMES[side].get(verdict) or _MOVES.get(note) or f"was moved to `{to_field}`"
    outcome = f"was moved {note}" if note.startswith("to the role") and note not in _MOVES else outcome
    details = ", ".join(filter(None, ("" if to_path else note, values)))
    words = [f"{_TABLE['nouns'][leaf.name]} at"] if leaf.name in _TABLE["nouns"] else []
    words += [f"`{field}`", outcome, *[f"({details})"] * bool(details)]
    message = rule.message.format(values=values) or ", ".join(filter(None, (" ".join(words), rule.says))) + "."
    capability = rule.capability or CATCH_ALL[side] if rule.severity else None
    return Difference(
        side="request" if side == "request" else "response",
        translated=len(set(wording.apis)) > 1,
        verdict=verdict,
        field=field,
        path=path,
        to_path=to_path,
        note=rule.harmless or note,
        values=values,
        severity=rule.severity,
        capability=capability,
        code=rule.code or (_CODES[verdict] if capability == CATCH_ALL[side] else None),
        message=message if rule.severity else "",
    )
