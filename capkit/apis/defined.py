"""What each API defines: the fields, types and enumerations of its official SDK, from the tables in types/.

A table has a line for each record. A field lists what it may hold: a JSON type, `=word`, a record's name, or in
brackets a list of these. A required field's name ends in `!`.
"""

from functools import cache
from pathlib import Path
from typing import Any, Literal

import orjson
from msgspec import Struct

from capkit.apis.values import as_text

Side = Literal["request", "answer"]
Problem = Literal["type", "value", "missing"]

_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int, float),
    "number": (int, float),
    "boolean": (bool,),
    "object": (dict,),
    "any": (str, int, float, bool, dict, list),
}
_TAGS = ("type", "role")  # the fields that tell a union's records apart


class Record(Struct, eq=False):
    """An object with known fields."""

    fields: dict[str, "Union"] = {}
    required: tuple[str, ...] = ()


class Union(Struct, frozen=True, eq=False):
    """What one place may hold."""

    scalars: tuple[str, ...]
    free: frozenset[type]  # any value of these will do
    words: tuple[str, ...]
    items: "Union | None"
    records: tuple[Record, ...]
    tagged: dict[tuple[Any, Any], list[Record]] = {}  # filled as tags are met

    def fitting(self, value: dict[str, Any]) -> list[Record]:
        """The records that an object's type and role allow."""
        tags = (as_text(value.get("type")), as_text(value.get("role")))
        if (known := self.tagged.get(tags)) is None:
            known = [record for record in self.records if all(map(_allows, (record, record), _TAGS, tags))]
            if known:
                self.tagged[tags] = known
        return known


def _allows(record: Record, name: str, tag: str | None) -> bool:
    field = record.fields.get(name)
    return not (tag and field) or tag in field.words or str in field.free


@cache
def defined(api: str, side: Side) -> Union | None:
    """The type of an API's request or answer; None for an API that has no table."""
    path = Path(__file__).with_name("types") / f"{api}.json"
    if not path.exists():
        return None
    table = orjson.loads(path.read_bytes())[side]
    records = {name: Record() for name in table}

    def union(options: list[Any]) -> Union:
        names = [option for option in options if isinstance(option, str)]
        inner = [item for option in options if isinstance(option, list) for item in option]
        scalars = tuple(name for name in names if name in _PYTHON_TYPES)
        return Union(
            scalars,
            frozenset(kind for name in scalars for kind in _PYTHON_TYPES[name]),
            tuple(name[1:] for name in names if name.startswith("=")),
            union(inner) if inner else None,
            tuple(records[name] for name in names if name in records),
        )

    for name, fields in table.items():
        records[name].fields = {field.rstrip("!"): union(options) for field, options in fields.items()}
        records[name].required = tuple(field[:-1] for field in fields if field.endswith("!"))
    return union([next(iter(table))])


def undefined(api: str, side: Side, body: Any, needed: frozenset[str] = frozenset()) -> list[tuple[str, Problem, Any]]:
    """Each place at which a body holds what its API does not define: a dotted path, the problem and the value.

    Unknown fields pass. A required field is missed only if it is among those `needed`.
    """
    root = defined(api, side)
    return _problems(body, root, needed) if root else []


def _problems(value: Any, union: Union, needed: frozenset[str]) -> list[tuple[str, Problem, Any]]:
    """Paths are built on the way out, so that a good body, the usual case, costs no string."""
    kind = type(value)
    if kind is str and union.words:
        return [] if value in union.words else [("", "value", value)]
    if kind is list and (items := union.items):
        odd = (item for item in value if item is not None and type(item) not in items.free)
        return [(f"[]{path}", *rest) for item in odd for path, *rest in _problems(item, items, needed)]  # type: ignore[misc]
    if kind is not dict or not union.records:
        return [("", "type", value)]
    fewest: list[tuple[str, Problem, Any]] | None = None
    for record in union.fitting(value):
        own: list[tuple[str, Problem, Any]] = []
        for name in record.required:
            if name in needed and value.get(name) is None:
                own.append((f".{name}", "missing", None))
        for name, item in value.items():
            if item is not None and (field := record.fields.get(name)) and type(item) not in field.free:
                for path, problem, odd_value in _problems(item, field, needed):
                    own.append((f".{name}{path}", problem, odd_value))
        if not own:
            return own
        fewest = own if fewest is None or len(own) < len(fewest) else fewest
    tag = next((name for name in _TAGS if value.get(name)), _TAGS[0])
    return fewest or [(f".{tag}", "value", value.get(tag))]
