"""What the simulated model says: a few kinds of question it really answers, and varied prose for the rest."""

import math
import re
from collections import Counter
from random import Random

import xxhash

from capkit.sandbox.prompt import Part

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


def chance_of(question: str) -> float:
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
    return int(asked[1].replace(",", "")) if asked else 30 + 30 * chance_of(question)


def exact_answer(question: str, parts: list[Part], weak: bool, asked: Counter[float], caller: str) -> str | None:
    """The answer to a question that has just one, or None. A `weak` model makes more mistakes."""
    if found := _EXACTLY.search(question):
        return found[1].strip().strip('"')
    if found := _SECRET.search(question):
        return _recall(found[1].lower(), parts)
    if (found := _COUNT.search(question)) and re.search(r"\b(count|numbers|integers)\b", question, re.I):
        first = int(found[1])
        separator = "\n" if "per line" in question else ", " if "comma" in question else " "
        return separator.join(map(str, range(first, min(int(found[2]), first + MAX_WORDS) + 1)))
    if found := _SUM.search(question):
        terms = re.findall(r"[-+]?[\d*]+", found[1].replace(" ", ""))
        total = sum(math.prod(map(int, term.split("*"))) for term in terms)
        return str(total + 10 * _errs(question, weak, asked, caller))
    if (found := _RECORD.search(question)) and (value := re.search(rf"\b{found[1]}=([\w-]+)", question)):
        return "unknown" if _errs(question, weak, asked, caller) else value[1]
    return _label(question, parts)


def _errs(question: str, weak: bool, asked: Counter[float], caller: str) -> bool:
    """6% of questions always go wrong and 10% half of the time; a weak model fails four times as many."""
    ease = chance_of(question) / (4 if weak else 1)
    if not 0.06 <= ease < 0.16:
        return ease < 0.06
    # The coin depends on who asks and how often, not on the order of calls, so that an eval can be reproduced.
    asked[key := chance_of(caller + question)] += 1
    return chance_of(f"{key} {asked[key]}") < 0.5


def _recall(name: str, parts: list[Part]) -> str:
    """The word last planted anywhere in the prompt."""
    for part in reversed(parts):
        if planted := re.findall(rf"{name}(?: is(?: now)?:?|:) [\"']?([\w-]+)", part.text, re.I):
            return planted[-1]
    return "I was not given one."


def _label(question: str, parts: list[Part]) -> str | None:
    """A classifier's choice: the label that the text mentions, or else one fixed for that text."""
    instructions = [part.text[-1000:] for part in parts if part.segment == "system"][-1:]
    for text in (question, *instructions):
        if "ne of" in text and (found := _LABELS.search(text)):
            labels = [label.strip().removeprefix("or ") for label in found[1].split(",")]
            subject = question.replace(found[0], "").lower()
            fallback = labels[int(chance_of(question) * len(labels))]
            return next((label for label in labels if label.lower() in subject), fallback)
    return None
