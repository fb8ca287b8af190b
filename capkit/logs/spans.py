"""OpenTelemetry's wrappings of a span or an event, and the merging of several records of one call."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from capkit.apis.usage import Usage
from capkit.apis.values import Body, as_dict, dicts
from capkit.groups import grouped
from capkit.logs.counts import flattened
from capkit.logs.entry import Entry, Located, Span, parsed

# The lists that lead from an export to its records, in OTLP's JSON, in protobuf's own spelling, and in Tempo's.
_RESOURCES = ("resourceSpans", "resource_spans", "resourceLogs", "resource_logs", "batches")
_SCOPES = ("scopeSpans", "scope_spans", "scopeLogs", "scope_logs", "instrumentationLibrarySpans")
_RECORDS = ("spans", "logRecords", "log_records")
_ATTRIBUTES = ("attributes", "tags", "SpanAttributes", "LogAttributes")
_TELLING = ("gen_ai.", "llm.", "openinference.", "event.name", "span.type")
_SHARED_FIELDS = ("id", "api", "host", "conversation", "workload", "ttft_s")
_HELD = 1024  # records on either side of one that may belong to its call; an exporter's batch has 512


def exported_records(export: Body) -> list[Body] | None:
    """The spans or events of an OTLP export, each with the attributes of its resource. None for anything else."""
    if export.keys().isdisjoint(_RESOURCES):
        return None
    records = []
    for resource in _listed(export, _RESOURCES):
        shared = _attributes(as_dict(resource.get("resource")).get("attributes"))
        for scope in _listed(resource, _SCOPES):
            records += [shared | record | {"body": _value(record.get("body"))} for record in _listed(scope, _RECORDS)]
    return records


def _listed(parent: Body, names: tuple[str, ...]) -> list[Body]:
    return [item for name in names for item in dicts(parent.get(name))]


def flat_record(record: Body) -> Body | None:
    """A span or an event about a model, with its attributes beside its own fields. None for anything else."""
    if (holder := _holder(tuple(record))) is None:
        return None
    if holder:
        attributes = _attributes(parsed(record[holder]))
    else:  # a table with a column for each attribute
        attributes = {name.removeprefix("attributes."): value for name, value in record.items()}
    if not any(name.startswith(_TELLING) for name in attributes):
        return None
    return record | {name: value for name, value in attributes.items() if not _is_of_a_message(name)}


@lru_cache(maxsize=1024)
def _holder(keys: tuple[str, ...]) -> str | None:
    in_columns = any(key.startswith("attributes.") for key in keys)
    return "" if in_columns else next((name for name in _ATTRIBUTES if name in keys), None)


@lru_cache(maxsize=4096)
def _is_of_a_message(name: str) -> bool:
    """Such attributes are numbered, so with them no two spans would have the same keys."""
    return bool(re.search(r"\.\d+\.", name))


def _attributes(given: Any) -> Body:
    if isinstance(given, dict):
        return flattened(given)
    return {str(pair.get("key")): _value(pair.get("value")) for pair in dicts(given)}


def _value(typed: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    return next(iter(typed.values()), None) if isinstance(typed, dict) else typed


def merged(entries: Iterable[Located]) -> Iterator[Located]:
    """The entries, with one for each call that several spans describe."""
    held: list[Located] = []
    reported: set[tuple[str, str]] = set()  # models, and the counts that some span gives for them
    apart: Counter[tuple[str, str]] = Counter()  # by model and counter: spans whose input lacks it, less the others
    for located in entries:
        if not located[2].span:
            yield located
            continue
        held.append(located)
        if len(held) > 2 * _HELD:
            held = _one_for_each_call(held, reported, apart)
            yield from held[:-_HELD]
            del held[:-_HELD]
    yield from _one_for_each_call(held, reported, apart)


def _one_for_each_call(
    held: list[Located], reported: set[tuple[str, str]], apart: Counter[tuple[str, str]]
) -> list[Located]:
    spans = [(entry, entry.span) for _, _, entry in held if entry.span]
    _add_cache_to_input(spans, apart)
    kept = _without_wrappers(spans)
    calls: dict[Any, Entry] = {}
    for entry, span in spans:
        if id(entry) in kept:
            first = calls.setdefault((span.trace, str(entry.id or span.id or id(entry)), _input_tokens(entry)), entry)
            if first is not entry:
                kept.remove(id(entry))
                _fill(first, entry)
    _restore_zeros([entry for entry, _ in spans], reported)
    return [located for located in held if id(located[2]) in kept]


def _add_cache_to_input(spans: list[tuple[Entry, Span]], apart: Counter[tuple[str, str]]) -> None:
    """A writer whose input is mostly too small to hold the cached tokens never includes them."""
    named = [(entry, span, [(str(entry.model), name) for name in span.cache_names]) for entry, span in spans]
    for entry, span, names in named:
        apart.update(dict.fromkeys(names, 1 if entry.usage == span.with_cache_added else -1))
    for entry, span, names in named:
        if names and all(apart[name] >= 0 for name in names):
            entry.usage = span.with_cache_added
        span.cache_names = ()  # it may be held for the next batch, and must not count again


def _without_wrappers(spans: list[tuple[Entry, Span]]) -> set[int]:
    """The identities of the entries that are left when each span that repeats or adds up those inside it is gone."""
    kept = {id(entry) for entry, _ in spans}
    children = grouped(spans, lambda pair: (pair[1].trace, pair[1].parent))
    for outer, span in spans:
        inner = [
            pair for pair in children.get((span.trace, span.id), ()) if id(pair[0]) in kept and pair[0] is not outer
        ]
        if not (span.id and inner and id(outer) in kept):
            continue
        usages = [entry.usage for entry, _ in inner if entry.usage and entry.usage.input_tokens is not None]
        if outer.usage and outer.usage.input_tokens is not None:
            if not usages:
                kept -= {id(entry) for entry, _ in inner}
            if not (usages and _is_sum(outer.usage, usages)):
                continue
        kept.remove(id(outer))
        for entry, own in inner:
            own.parent = span.parent
            if len(usages) < 2:
                _fill(entry, outer)
        children.setdefault((span.trace, span.parent), []).extend(inner)
    return kept


def _is_sum(outer: Usage, inner: list[Usage]) -> bool:
    """Either count is enough, since a wrapper may leave the cache out of its input or miscount a stream's output."""
    names = ("input_tokens", "output_tokens")
    return any(getattr(outer, name) == sum(getattr(usage, name) or 0 for usage in inner) for name in names)


def _input_tokens(entry: Entry) -> int | None:
    return entry.usage.input_tokens if entry.usage else None


def _fill(entry: Entry, other: Entry) -> None:
    """Complete one record of a call from another. The counts with the lifetimes are the provider's own."""
    for name in _SHARED_FIELDS:
        if getattr(entry, name) is None:
            setattr(entry, name, getattr(other, name))
    if entry.request is None:
        entry.request, entry.problem = other.request, other.problem
    if entry.usage and other.usage and _detail(other) > _detail(entry):
        entry.usage = other.usage


def _detail(entry: Entry) -> int:
    counts = ("cache_read_tokens", "cache_write_tokens", "long_write_tokens")
    return sum(getattr(entry.usage, name) is not None for name in counts)


def _restore_zeros(entries: list[Entry], reported: set[tuple[str, str]]) -> None:
    """Tracing tools leave out a count of zero. That shows where they give the counter for other calls of the model."""
    for name in ("cache_read_tokens", "cache_write_tokens"):
        counted = [(entry, entry.usage) for entry in entries if entry.usage and entry.usage.input_tokens is not None]
        reported |= {(str(entry.model), name) for entry, usage in counted if getattr(usage, name) is not None}
        for entry, usage in counted:
            if getattr(usage, name) is None and (str(entry.model), name) in reported:
                entry.usage = replace(usage, **{name: 0})
