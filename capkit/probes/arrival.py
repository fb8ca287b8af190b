"""Did what a request asked for reach the provider? The wire test puts these to its probes and to the user's rows.

Each check takes the request as sent and as it arrived. It returns None where the request did not ask, or where the
provider's API has no such thing and so nothing was there to lose.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import orjson

from capkit.apis.api import SYSTEM_ROLES
from capkit.apis.asked import Asked, Marker
from capkit.apis.models import USUAL_TTL_S, model_facts

Check = Callable[[Asked, Asked], bool | None]

_KEPT = 0.9  # of a text's length, which allows for tidied white space
_EDGE = 80  # characters by which a block is recognised after a gateway has merged or wrapped it
_COMMENTS = frozenset({"$comment", "$schema", "$id", "title", "$defs", "definitions"})
_UNORDERED = frozenset({"required", "enum", "type"})


def same_schema(sent: Any, arrived: Any) -> bool:
    """Every constraint kept, and properties in their order. Comments, additions and inlined references are harmless."""
    if orjson.dumps(sent) == orjson.dumps(arrived):
        return True
    compared: set[tuple[int, int]] = set()  # references may form cycles, or be shared many times over
    pending = [(sent, arrived)]
    while pending:
        one, other = pending.pop()
        if isinstance(one, dict | list):
            if type(one) is not type(other):
                return False
            if (id(one), id(other)) in compared:
                continue
            compared.add((id(one), id(other)))
            pairs = _members(_resolved(one, sent), _resolved(other, arrived))
            if pairs is None:
                return False
            pending += pairs
        elif one != other:
            return False
    return True


def property_names(schema: Any) -> list[str]:
    """The names at the top of a schema, in the order that a model writes them."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return list(properties) if isinstance(properties, dict) else []


def _members(one: Any, other: Any) -> list[tuple[Any, Any]] | None:
    """The parts of two schemas that must agree in turn, or None if something is already missing."""
    if isinstance(one, list):
        return list(zip(one, other, strict=True)) if len(one) == len(other) else None
    pairs: list[tuple[Any, Any]] = []
    for keyword, value in one.items():
        twin = other.get(keyword)
        if keyword in _COMMENTS or (twin is None and value in (None, [], {})):
            continue
        if keyword == "properties" and isinstance(value, dict) and isinstance(twin, dict):
            if list(value) != [name for name in twin if name in value]:
                return None
            pairs += [(value[name], twin[name]) for name in value]
        elif keyword in _UNORDERED and isinstance(value, list) and isinstance(twin, list):
            if sorted(map(repr, value)) != sorted(map(repr, twin)):
                return None
        else:
            pairs.append((value, twin))
    return pairs


def _resolved(node: Any, root: Any) -> Any:
    """A schema with its local reference filled in."""
    reference = node.get("$ref") if isinstance(node, dict) else None
    if not isinstance(reference, str) or not reference.startswith("#"):
        return node
    target = root
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, dict) else None
    return target | {key: item for key, item in node.items() if key != "$ref"} if isinstance(target, dict) else node


def _takes_anthropic_fields(arrived: Asked) -> bool:
    return arrived.api == "messages" or model_facts(arrived.model).caches == "at markers"


def _anthropic_only(check: Check) -> Check:
    """Dropping such a field on the way to another provider is right."""

    def checked(sent: Asked, arrived: Asked) -> bool | None:
        intact = check(sent, arrived)
        return intact if intact or _takes_anthropic_fields(arrived) else None

    return checked


def _surviving(markers: list[Marker], arrived: Asked) -> list[Marker | None]:
    """For each marker, the one that arrived in its place."""
    left = list(arrived.markers)
    kept = []
    for marker in markers:
        end = marker.text.rstrip()[-_EDGE:]
        if not any(end in (block.text or "") for block in arrived.blocks) and marker.place in ("system", "messages"):
            end = ""  # the text itself was edited, so only the place is left to know the marker by
        match = next((other for other in left if end in other.text and (end or other.place == marker.place)), None)
        if match and (match.place == "tools") == (marker.place == "tools"):
            left.remove(match)
        else:
            match = None
        kept.append(match)
    return kept


def _markers(place: str, sent: Asked, arrived: Asked) -> bool | None:
    own = sent.markers[:-1] if sent.marked_at_top else sent.markers  # the last block's marker is the top level's
    markers = [marker for marker in own if marker.place == place]
    return all(_surviving(markers, arrived)) if markers else None


def _top_level(sent: Asked, arrived: Asked) -> bool | None:
    return any(block.ttl_s for block in arrived.blocks[-1:]) if sent.marked_at_top else None


def _long_lifetime(sent: Asked, arrived: Asked) -> bool | None:
    """Judged on the markers that arrive: one that is gone has its own check."""
    markers = [marker for marker in sent.markers if marker.ttl_s > USUAL_TTL_S]
    kept = [twin.ttl_s >= one.ttl_s for one, twin in zip(markers, _surviving(markers, arrived), strict=True) if twin]
    return all(kept) if kept else None


def _later_system(sent: Asked, arrived: Asked) -> bool | None:
    """Any role will do, as long as the words stay among the messages."""
    later = [b.text for b in sent.blocks if b.segment == "messages" and b.role in SYSTEM_ROLES and b.text]
    if not later:
        return None
    history = [block.text for block in arrived.blocks if block.segment == "messages" and block.text]
    return all(any(words.strip()[:_EDGE] in text for text in history) for words in later)


def _text(sent: Asked, arrived: Asked) -> bool | None:
    """Every text, in its order. Tool results are left to the differ, since each API nests them in its own way."""
    if [block.digest for block in sent.blocks] == [block.digest for block in arrived.blocks]:
        return True
    prompt = "\n".join([block.text or "" for block in arrived.blocks])
    reached: Counter[bool] = Counter()  # instructions and dialogue each keep their own order
    for block in sent.blocks:
        if text := block.role != "tool" and (block.text or "").strip():
            instruction = block.role in SYSTEM_ROLES
            hoistable = instruction and block.segment == "messages"  # where it lands has its own check
            start = prompt.find(text[:_EDGE], 0 if hoistable else reached[instruction])
            if start < 0 or prompt.find(text[-_EDGE:], start + max(int(_KEPT * len(text)) - _EDGE, 0)) < 0:
                return False
            if not hoistable:
                reached[instruction] = start
    return True


def _tools(sent: Asked, arrived: Asked) -> bool | None:
    return len(arrived.tools) >= len(sent.tools) if sent.tools else None


def _each_tool(sent: Asked, arrived: Asked, strict_only: bool) -> bool | None:
    by_name = {tool.name: tool for tool in arrived.tools}
    kept = [
        by_name[tool.name].strict if strict_only else same_schema(tool.schema, by_name[tool.name].schema)
        for tool in sent.tools
        if tool.name in by_name and (tool.strict or not strict_only)
    ]
    return all(kept) if kept else None


def _structured_output(sent: Asked, arrived: Asked) -> bool | None:
    """A forced call of a tool with that schema is the older way to ask for the same."""
    if not sent.output_schema:
        return None
    schemas = [arrived.output_schema, *(tool.schema for tool in arrived.tools if arrived.forced_tool)]
    return any(schema and property_names(schema) == property_names(sent.output_schema) for schema in schemas)


def _budget(sent: Asked, arrived: Asked) -> bool | None:
    if not sent.budget_tokens:
        return None
    if arrived.budget_tokens:
        return arrived.budget_tokens >= sent.budget_tokens
    return None if arrived.effort or arrived.thinks else False  # a budget and an effort cannot be compared


def _effort(sent: Asked, arrived: Asked) -> bool | None:
    if not sent.effort:
        return None
    if arrived.effort:
        return arrived.effort == sent.effort
    converted = arrived.budget_tokens and not sent.budget_tokens
    return None if converted or (sent.effort == "none" and not arrived.thinks) else False


def _signatures(sent: Asked, arrived: Asked) -> bool | None:
    """A gateway may have wrapped the provider's signature in one of its own."""
    if not sent.signatures:
        return None
    returned = set(arrived.signatures)
    return all(own in returned or any(inner in own for inner in returned) for own in sent.signatures)


def _stop_sequences(sent: Asked, arrived: Asked) -> bool | None:
    return all(stop in arrived.stop_sequences for stop in sent.stop_sequences) if sent.stop_sequences else None


def _output_limit(sent: Asked, arrived: Asked) -> bool | None:
    return (arrived.output_limit or sent.output_limit) >= sent.output_limit if sent.output_limit else None


def _media(kind: str, sent: Asked, arrived: Asked) -> bool | None:
    """A text document that was put into the prompt as text still reaches the model."""
    missing = (Counter(sent.media) - Counter(arrived.media))[kind]
    if missing and kind == "document" and _text_bytes(arrived) > _text_bytes(sent) + _EDGE:
        return None
    return not missing if kind in sent.media else None


def _text_bytes(request: Asked) -> int:
    return sum(block.size_bytes for block in request.blocks if block.segment == "messages" and block.text)


def _same(field: str, sent: Asked, arrived: Asked) -> bool | None:
    value: Any = getattr(sent, field)
    return None if value is None or value is False else bool(getattr(arrived, field) == value)


def _cache_key(sent: Asked, arrived: Asked) -> bool | None:
    return None if arrived.api == "messages" else _same("cache_key", sent, arrived)


def _betas(sent: Asked, arrived: Asked) -> bool | None:
    return sent.betas <= arrived.betas if sent.betas else None


def _failed_results(sent: Asked, arrived: Asked) -> bool | None:
    return arrived.failed_results >= sent.failed_results if sent.failed_results else None


CHECKS: dict[str, Check] = {
    "cache_system": _anthropic_only(partial(_markers, "system")),
    "cache_tools": _anthropic_only(partial(_markers, "tools")),
    "cache_messages": _anthropic_only(partial(_markers, "messages")),
    "cache_tool_result": _anthropic_only(partial(_markers, "tool_result")),
    "cache_top_level": _anthropic_only(_top_level),
    "cache_ttl_1h": _anthropic_only(_long_lifetime),
    "cache_key": _cache_key,
    "later_system": _later_system,
    "reasoning_signature": _signatures,
    "reasoning_budget": _budget,
    "reasoning_effort": _effort,
    "strict_tools": partial(_each_tool, strict_only=True),
    "tool_schema": partial(_each_tool, strict_only=False),
    "tool_choice": partial(_same, "forced_tool"),
    "tool_errors": _anthropic_only(_failed_results),
    "parallel_limit": partial(_same, "one_call"),
    "structured_output": _structured_output,
    "whole_prompt": lambda sent, arrived: _text(sent, arrived) and _tools(sent, arrived) is not False,
    "documents": partial(_media, "document"),
    "images": partial(_media, "image"),
    "citations": _anthropic_only(partial(_same, "cites")),
    "stop_sequences": _stop_sequences,
    "no_output_cap": _output_limit,
    "temperature": partial(_same, "temperature"),
    "user_id": partial(_same, "user_id"),
    "beta_headers": _anthropic_only(_betas),
}
