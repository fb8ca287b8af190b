"""What the simulated model writes: exact answers to a few kinds of question, filler, and values for a JSON Schema."""

import math
import re
from collections import Counter
from random import Random
from typing import Any

import xxhash

from capkit.sandbox.requests import Part
from capkit.sandbox.serving import Json

MAX_WORDS = 20_000
_EXACTLY = re.compile(r"\b(?:reply|respond|answer|repeat|say)\b[^:\n]{0,30}\bexactly[^:\n]{0,30}:\s*(.+)", re.I | re.S)
_SECRET = re.compile(r"\b(?:what|which|tell me|give me)\b[^.?]{0,40}?\b(code ?word|secret word|password)", re.I)
_COUNT = re.compile(r"\bfrom (\d{1,6}) (?:up )?to (\d{1,6})\b")
_SUM = re.compile(r"\bwhat is (\d{1,12}(?: ?[-+*] ?\d{1,12}){1,9})", re.I)
_RECORD = re.compile(r"\bwhat is the value of ([\w-]+)", re.I)
_LABELS = re.compile(r"\bone of(?: these\b[^:.\n]{0,20})?: ?([\w -]+(?:, ?[\w -]+)+)", re.I)
_WORDS = re.compile(r"\b(\d[\d,]{0,6})[ -]words?\b")
_PHRASES = [
    ("The order", "Your account", "The last invoice", "That request", "The shipment", "Our record", "The plan"),
    ("was checked", "has been updated", "will be reviewed", "can be changed", "is confirmed", "stays open"),
    ("against the policy", "by the duty team", "in the usual way", "without a fee", "with the details given"),
    ("today", "this week", "before noon", "within two days", "as agreed", "for now", "once you reply"),
]


def _fraction_for(question: str) -> float:
    """A number in [0, 1) that is fixed for a question, so that hard questions stay hard on every route."""
    return xxhash.xxh3_64_intdigest(question.encode()) / 2**64


def prose(words: float, rng: Random) -> str:
    """About that many words, different on every call."""
    sentences = max(2, round(min(words, MAX_WORDS) * rng.uniform(0.9, 1.1) / 10.5))
    columns = [rng.choices(phrases, k=sentences) for phrases in _PHRASES]
    return " ".join(" ".join(sentence) + "." for sentence in zip(*columns, strict=True))


def words_wanted(question: str) -> float:
    """The length of a free answer: as asked, or else short."""
    asked = _WORDS.search(question)
    return int(asked[1].replace(",", "")) if asked else 30 + 30 * _fraction_for(question)


def exact_answer(question: str, parts: list[Part], weak: bool, asked: Counter[float], caller: str) -> str | None:
    """The answer to a question that has just one, or None. A `weak` model makes more mistakes."""
    if match := _EXACTLY.search(question):
        return match[1].strip().strip('"')
    if match := _SECRET.search(question):
        return _recall(match[1].lower(), parts)
    if (match := _COUNT.search(question)) and re.search(r"\b(count|numbers|integers)\b", question, re.I):
        first = int(match[1])
        separator = "\n" if "per line" in question else ", " if "comma" in question else " "
        return separator.join(map(str, range(first, min(int(match[2]), first + MAX_WORDS) + 1)))
    if match := _SUM.search(question):
        terms = re.findall(r"[-+]?[\d*]+", match[1].replace(" ", ""))
        total = sum(math.prod(map(int, term.split("*"))) for term in terms)
        return str(total + 10 * _is_wrong(question, weak, asked, caller))
    if (match := _RECORD.search(question)) and (value := re.search(rf"\b{match[1]}=([\w-]+)", question)):
        return "unknown" if _is_wrong(question, weak, asked, caller) else value[1]
    return _label(question, parts)


def _is_wrong(question: str, weak: bool, asked: Counter[float], caller: str) -> bool:
    """6% of questions always go wrong and 10% half of the time; a weak model fails four times as many."""
    ease = _fraction_for(question) / (4 if weak else 1)
    if not 0.06 <= ease < 0.16:
        return ease < 0.06
    # The outcome depends on who asks and how often, not on the order of calls, so that an eval can be reproduced.
    asked[key := _fraction_for(caller + question)] += 1
    return _fraction_for(f"{key} {asked[key]}") < 0.5


def _recall(name: str, parts: list[Part]) -> str:
    """The word last given anywhere in the prompt."""
    for part in reversed(parts):
        if words := re.findall(rf"{name}(?: is(?: now)?:?|:) [\"']?([\w-]+)", part.text, re.I):
            return words[-1]
    return "I was not given one."


def _label(question: str, parts: list[Part]) -> str | None:
    """A classifier's choice: the label that the text mentions, or else one fixed for that text."""
    instructions = [part.text[-1000:] for part in parts if part.segment == "system"][-1:]
    for text in (question, *instructions):
        if "ne of" in text and (match := _LABELS.search(text)):
            labels = [label.strip().removeprefix("or ") for label in match[1].split(",")]
            subject = question.replace(match[0], "").lower()
            fallback = labels[int(_fraction_for(question) * len(labels))]
            return next((label for label in labels if label.lower() in subject), fallback)
    return None


# Values that follow a JSON Schema, for tool arguments and structured output

_MAX_DEPTH = 6
_TYPES: dict[str, type | tuple[type, ...]] = {"string": str, "integer": int, "number": (int, float), "boolean": bool}


def fill_schema(schema: Json, subject: str, asked: Json, strict: bool) -> Any:
    """A value for a schema. Where the prompt `asked` for something that it forbids, only `strict` says no."""
    value = _example(schema, schema, subject, 0)
    if isinstance(value, dict):
        properties = schema.get("properties") or {}
        for name, wanted in asked.items():
            if not strict or (name in properties and _allows(_resolve(properties[name], schema), wanted)):
                value[name] = wanted
    return value


def is_closed(schema: Any) -> bool:
    """Whether a schema's top object forbids other properties, as strict mode requires."""
    return not isinstance(schema, dict) or not schema.get("properties") or schema.get("additionalProperties") is False


def _resolve(schema: Any, root: Json) -> Json:
    """One step through a local reference, then into the first alternative that is not null."""
    if not isinstance(schema, dict):
        return {}
    if isinstance(reference := schema.get("$ref"), str):
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step, {}) if isinstance(schema, dict) else {}
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or []
    return next((option for option in options if isinstance(option, dict) and option.get("type") != "null"), schema)


def _type(schema: Json) -> str:
    kind = schema.get("type") or ("object" if "properties" in schema else "string")
    return kind[0] if isinstance(kind, list) else kind


def _allows(schema: Json, value: Any) -> bool:
    if not isinstance(value, _TYPES.get(_type(schema), ())) or value not in schema.get("enum", [value]):
        return False
    if isinstance(value, str):
        return schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", len(value))
    return schema.get("minimum", value) <= value <= schema.get("maximum", value)


def _example(schema: Any, root: Json, subject: str, depth: int) -> Any:
    schema = _resolve(_resolve(schema, root), root)  # twice: an optional field is often a reference inside a union
    if "const" in schema:
        return schema["const"]
    if options := schema.get("enum"):
        return subject if subject in options else options[0]
    kind = _type(schema)
    if kind == "object":
        properties = (schema.get("properties") or {}) if depth < _MAX_DEPTH else {}
        # Below the top only required fields are filled, or a recursive schema would grow exponentially.
        wanted = properties if depth < 2 else schema.get("required") or ()
        return {name: _example(each, root, subject, depth + 1) for name, each in properties.items() if name in wanted}
    if kind == "array":
        count = min(schema.get("minItems") or (depth < 3), schema.get("maxItems", 20), 20) if depth < _MAX_DEPTH else 0
        return [_example(schema.get("items"), root, subject, depth + 1)] * count
    if kind in ("integer", "number"):
        low = schema.get("minimum", schema.get("exclusiveMinimum", 2) + 1)
        return min(low, schema.get("maximum", schema.get("exclusiveMaximum", low + 1) - 1))
    if kind in ("boolean", "null"):
        return True if kind == "boolean" else None
    return subject.ljust(min(schema.get("minLength", 0), 1000), "x")[: schema.get("maxLength")]
