"""The corpus: requests and answers that hold every field of an API, each leaf with a value of its own.

An entry is part of a body. Each API's file lists entries and the places to put them, and says where the examples go
that are made from the SDK's types. `common.toml` explains the format.
"""

import re
import tomllib
from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from capkit.apis.corpus.keyed import KEYED, meanings_of
from capkit.apis.defined import Record, Side, Union, defined
from capkit.apis.leaves import MEANINGS, Leaf, answer_leaves, request_leaves
from capkit.apis.values import Body, as_dict

ENTRIES_A_CALL = 12  # a refused call is sent again entry by entry, so larger ones would not save calls
MAX_MARKERS = 4  # Anthropic's limit, beyond which a gateway is right to drop some
DIALECT = ", dialect"  # in the label of an entry that no API promises to take
_SLOT = re.compile(r"\$([a-z]+)")


class Entry(NamedTuple):
    """Part of a request or of an answer."""

    kind: str  # its type or role, or else its fields
    label: str
    body: Body  # with slots, such as $text, still to be filled
    source: str  # written, dialect (not in the SDK's types), or generated
    novel: bool = True  # False for a generated entry whose kind an earlier entry has
    leads: bool = False  # it must come first in its call


@cache
def corpus_of(api: str) -> Body:
    """An API's data; empty if it has no corpus."""
    common, own = (Path(__file__).with_name(f"{name}.toml") for name in ("common", api))
    return tomllib.loads(common.read_text("utf-8")) | tomllib.loads(own.read_text("utf-8")) if own.exists() else {}


@cache
def entries(api: str, side: Side) -> list[Entry]:
    """The written entries, each in each of its places, and then the generated ones."""
    data, root = as_dict(corpus_of(api).get(side)), defined(api, side)
    if not data or root is None:
        return []

    def entry(place: str, value: Any, kind: str, source: str, novel: bool = True) -> Entry:
        body = _put(data["places"][place], value)
        if prefix := data.get("id_prefixes", {}).get(place):
            body = orjson.loads(orjson.dumps(body).replace(b"$id", f"{prefix}$id".encode()))
        body = body[0] | body[1] if isinstance(body, list) else body
        label = f"{_label(value)} ({place}{DIALECT * (source == 'dialect')})"
        return Entry(kind, label, body, source, novel, place in data["exclusive"])

    made = [
        entry(place, value, _kind(value), source)
        for source in ("written", "dialect")
        for places, *values in data.get(source, ())
        for value in values
        for place in places.split("|")
    ]
    kinds, seen = {one.kind for one in made}, set[Record]()
    hints = data.get("hints", []) + corpus_of(api)["hints"]
    for path, *placings in data["generated"]:
        for value in _examples_at(root, path, seen, hints):
            text, kind = orjson.dumps(value).decode(), _kind(value)
            if place := next(place for pattern, place in placings if re.search(pattern, text)):
                made.append(entry(place, value, kind, "generated", kind not in kinds or not path))
                kinds.add(kind)
    return made


def _kind(value: Any) -> str:
    fields = as_dict(value)
    return str(fields.get("type") or fields.get("role") or ", ".join(fields) or "string")


def _label(value: Any) -> str:
    """Enough to tell an entry from the others of its kind: a block's fields, or a setting's value."""
    kind, fields = _kind(value), as_dict(value)
    if fields.get("type") == kind and isinstance(fields.get(kind), dict):  # Chat nests a block's fields under its type
        fields = fields[kind]
    elif list(fields) == [kind]:
        word = as_dict(fields[kind]).get("type", fields[kind])
        return f"{kind} = {'a string' if '$' in str(word) else word}" if isinstance(word, str | int | float) else kind
    names = [name for name in fields if name not in ("type", "role")]
    return f"{kind}: {', '.join(names[:4])}" if kind != ", ".join(fields) and names else kind


def _put(template: Any, value: Any) -> Any:
    if isinstance(template, dict):
        return {name: _put(item, value) for name, item in template.items()}
    return (
        [_put(item, value) for item in template]
        if isinstance(template, list)
        else value
        if template == "$"
        else template
    )


def _examples_at(root: Union, path: str, seen: set[Record], hints: list[Any]) -> Iterator[Any]:
    """Examples of what a dotted path may hold; for the empty path, of each top-level field on its own."""
    if not path:
        for name, field in root.records[0].fields.items():
            yield from ({name: value} for value in _examples(field, name, set(), hints))
        return
    unions = [root]
    for name in path.split("."):
        fields = (record.fields[name] for union in unions for record in union.records if name in record.fields)
        unions = [field.items or field for field in fields]
    for union in unions:
        for record in union.records:
            yield from () if record in seen else _record_examples(record, seen, hints)


def _examples(union: Union, key: str, seen: set[Record], hints: list[Any]) -> list[Any]:
    """As few values as hold each alternative, enumeration value and field between them."""
    values: list[Any] = []
    for scalar in union.scalars:
        hinted = (own for kinds, pattern, *own in hints if scalar in kinds.split() and re.fullmatch(pattern, key))
        values += next(hinted)
    values += () if "string" in union.scalars else union.words
    for record in union.records:
        values += _record_examples(record, seen, hints)
    return values + [[item] for item in (_examples(union.items, key, seen, hints) if union.items else ())]


def _record_examples(record: Record, seen: set[Record], hints: list[Any]) -> list[Body]:
    """A record that is `seen` has been covered elsewhere, and gets one example with only what it needs."""
    if record in seen:
        needed = [name for name in record.fields if name in record.required or name == "type"]
        return [{name: _first(record.fields[name], name, seen, hints) for name in needed}]
    seen.add(record)
    columns = {name: _examples(field, name, seen, hints) for name, field in record.fields.items()}
    return [
        {
            name: own[at % len(own)]
            for name, own in columns.items()
            if at < len(own) or name in (*record.required, "type")
        }
        for at in range(max(map(len, columns.values()), default=1))
    ]


def _first(union: Union, key: str, seen: set[Record], hints: list[Any]) -> Any:
    """One example, without entering the other alternatives, which may lead back here."""
    if union.items and not (union.scalars or union.words or union.records):
        return [_first(union.items, key, seen, hints)]
    narrowed = Union(union.scalars, union.free, union.words, None, union.records[: not (union.scalars or union.words)])
    return _examples(narrowed, key, seen | set(union.records), hints)[0]


def packed(api: str, side: Side, chosen: list[int]) -> list[list[int]]:
    """Share entries, given by their indexes, among as few calls as keep them from getting in each other's way."""
    clashing, packs = corpus_of(api)["clashing"], list[tuple[list[int], set[str], list[int]]]()
    whole = []
    for index in chosen:
        entry, text = entries(api, side)[index], orjson.dumps(entries(api, side)[index].body).decode()
        settings = [
            name
            for name, value in entry.body.items()
            if name not in corpus_of(api)["joined"] or type(value) is not list
        ]
        claims = {"clash" if re.fullmatch(clashing, name) else name for name in settings}
        claims |= {"lead"} if entry.leads else set()
        claims |= {"ttl"} if '"ttl"' in text else set()  # lifetimes must come in order, so such a marker goes alone
        markers = MAX_MARKERS if "ttl" in claims else text.count('"cache_control"') + text.count('_breakpoint"')
        # A string cannot be joined with a list, and a written answer is whole.
        if set(settings) & set(corpus_of(api)["joined"]) or (
            side == "answer" and (entry.leads or entry.source == "dialect")
        ):
            whole.append([index])
            continue
        for members, taken, marked in packs:
            if (
                len(members) < ENTRIES_A_CALL
                and taken.isdisjoint(claims)
                and (not markers or sum(marked) + markers <= MAX_MARKERS)
            ):
                break
        else:
            packs.append((members := [], taken := set(), marked := []))
        members.insert(0 if entry.leads else len(members), index)
        taken |= claims
        marked.append(markers)
    return whole + [members for members, _, _ in packs]


def assembled(api: str, parts: list[Body], slots: dict[str, str]) -> Body:
    """One body from its parts, with their slots filled. Where two parts set one thing, the first wins."""
    body: Body = {}
    numbers, fillers = count(101), corpus_of(api)["slots"] | slots | {"null": None}

    def filled(value: Any, part: int) -> Any:
        if isinstance(value, dict):
            return {name: filled(item, part) for name, item in value.items()}
        if isinstance(value, list):
            return [filled(item, part) for item in value]
        if not isinstance(value, str) or "$" not in value:
            return value
        if not isinstance(whole := fillers.get(value[1:], ""), str):
            return whole
        text = _SLOT.sub(lambda slot: fillers[slot[1]], value)
        return text.replace("<leaf>", str(next(numbers))).replace("<entry>", f"{part:02d}")

    for at, part in enumerate(parts):
        body = _merged(body, filled(part, at), "")
    return body


def _merged(first: Any, second: Any, key: str) -> Any:
    if type(first) is type(second) is dict:
        return first | {
            name: _merged(first[name], item, name) if name in first else item for name, item in second.items()
        }
    if type(first) is type(second) is list:
        return [_merged(first[0], second[0], ""), *first[1:]] if key == "choices" else first + second
    return first


def meaning(leaf: Leaf) -> str:
    """What must be in an API's vocabulary for a leaf to have a counterpart there."""
    return f"{leaf.name}={leaf.value}" if leaf.name in MEANINGS["enumerated"] else leaf.name


def spelling(leaf: Leaf) -> str:
    """The keys that lead to a leaf."""
    return ".".join(key for key in leaf.keys if isinstance(key, str))


def leaves_of(api: str, side: Side, entry: Entry) -> list[Leaf]:
    """An entry's own leaves."""
    body = assembled(
        api,
        [entry.body, corpus_of(api)[side]["base"], {"model": "$word"}],
        dict.fromkeys(("url", "ask", "stamp"), "http:"),
    )
    return request_leaves(body, {}) if side == "request" else answer_leaves(body)


@cache
def vocabulary(api: str, side: Side) -> tuple[frozenset[str], frozenset[str]]:
    """The meanings that an API has a place for, and every spelling that it or one of its dialects uses."""
    if api in KEYED:  # there, a leaf has a name only under the API's own spelling
        return meanings_of(api, side), frozenset()
    meanings, spellings = set[str](), set[str]()
    for entry in entries(api, side):
        leaves = leaves_of(api, side, entry)
        spellings.update(map(spelling, leaves))
        meanings.update(map(meaning, leaves if entry.source != "dialect" else ()))
    return frozenset(meanings), frozenset(spellings)
