"""The formats that a table can describe: how each is recognised, and where it keeps a call's fields.

A path is a key of the entry, in any case and punctuation, then keys or indices inside it after `/`. Of several paths,
the first that holds a value counts.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.requests import is_request, turns_of
from capkit.apis.usage import read_usage
from capkit.apis.values import Body, as_dict
from capkit.files import parse_time, plain_name
from capkit.logs.counts import Input, counter_kind, counter_names, read_counts, with_strays
from capkit.logs.entry import HIDDEN, NOT_A_CALL, TRACE, Entry, Span, damage, inside, parsed

Find = Callable[[str], Any]  # the value at some paths

_RECORD = "or make a log with `capkit record`"
_BUCKETS = f"a usage summary, whose rows are periods and not calls. Export a log of single calls, {_RECORD}"


class Source(Struct, frozen=True, eq=False):
    """One format."""

    signs: dict[str, str | None]  # paths, and a pattern for their value, which is empty if absent; None: any value
    refusal: str | None = None  # why its entries are not read, and what to give instead
    fields: dict[str, str] = {}  # paths for the fields of Entry, and for those that `read_source` combines
    fixed: dict[str, Any] = {}  # fields that are the same in every entry
    usage: str = ""  # paths to an object of counters. Failing that, they are among the entry's own fields,
    counters: str = ".*"  # and their names match this
    input_is: Input = Input.USUALLY_WITH_CACHE
    complete: Callable[[Entry, Find], None] | None = None  # adds what no path leads to


def _sent_body(logged: Any) -> Body | None:
    """An SDK's arguments, if they are a body. A framework's own messages have no role, or come in lists of lists."""
    body = as_dict(parsed(logged))
    if "model" not in body or "contents" in body or not is_request(body):
        return None
    return body if all(isinstance(turn, dict) and turn.keys() & {"role", "type"} for turn in turns_of(body)) else None


def _complete_span(entry: Entry, find: Find) -> None:
    """Only OpenInference keeps the request. The other instrumentations drop its cache markers."""
    answer = as_dict(parsed(find("output.value")))
    entry.id = entry.id or answer.get("id")
    raw = parsed(find("gen_ai.usage.raw ai.response.providerMetadata/anthropic/usage"))
    if (usage := read_usage(raw or answer)).input_tokens is not None:
        if raw and entry.usage and (entry.usage.output_tokens or 0) > (usage.output_tokens or 0):  # a stream's start
            usage = replace(usage, output_tokens=entry.usage.output_tokens)
        entry.usage, entry.doubt = usage, None
        entry.span = entry.span and replace(entry.span, cache_names=())
    if find("openinference.span.kind span_kind") and (body := _sent_body(find("input.value"))):
        entry.request, entry.problem = body, damage(body, [HIDDEN])
    entry.error = entry.error or str(find("status/code status/status_code status_code")).upper().endswith("ERROR")
    entry.error = entry.error or find("status/code") == 2


def _complete_run(entry: Entry, find: Find) -> None:
    """LangSmith's wrappers keep the arguments, but put Anthropic's `system` among the messages."""
    provider = find("extra/metadata/ls_provider")
    if provider not in ("anthropic", "openai", "azure") or not (body := _sent_body(find("inputs"))):
        return
    first = inside(body, ("messages", "0"))
    if provider == "anthropic" and "system" not in body and as_dict(first).get("role") == "system":
        body = body | {"system": first.get("content"), "messages": body["messages"][1:]}
    entry.request, entry.problem, entry.api = body, None, "messages" if provider == "anthropic" else None


def _complete_claude_event(entry: Entry, find: Find) -> None:
    """Its transcript may be among the logs too."""
    if entry.usage and find("speed") == "fast":
        entry.usage = replace(entry.usage, premiums=("fast",))
    entry.model = str(entry.model).removesuffix("[1m]") if entry.model else None
    entry.key = (str(entry.id or (entry.conversation, entry.time)), entry.usage and entry.usage.input_tokens)


_EVENT_END = "event.timestamp timestamp timeUnixNano"
_SPAN_MODEL = "gen_ai.request.model llm.request.model_name llm.model_name gen_ai.response.model"
_CLAUDE_EVENT = Source(
    {"event.name span.type name body": r"(claude_code\.)?(api|llm)_request", "cache_creation_tokens": None},
    fields={
        "id": "request_id",
        "model": "model",
        "time": "startTimeUnixNano",
        "end": _EVENT_END,
        "duration_ms": "duration_ms",
        "conversation": "session.id",
        "thread": "agent_id query_source",  # a subagent or a title has a prompt of its own
        "ttft_ms": "ttft_ms",
    },
    fixed={"api": "messages", "workload": "claude-code"},
    counters="(?i)(input|output|cache).*",
    input_is=Input.WITHOUT_CACHE,
    complete=_complete_claude_event,
)
_GENERATION = Source(
    {"type": "(?i)generation", "startTime usageDetails": None, "traceId usageDetails": None},
    fields={
        "id": "id",
        "model": "model providedModelName",
        "time": "startTime",
        "conversation": "sessionId",
        "workload": "metadata/workload promptName",
        "status": "level",
        "trace": "traceId",
        "span": "id",
        "parent": "parentObservationId",
    },
    fixed={"problem": TRACE},
    usage="usageDetails providedUsageDetails usage",
    input_is=Input.WITHOUT_CACHE,
)

# The first that matches counts.
SOURCES = (
    # Claude Code's and Codex's OpenTelemetry events. Their others repeat parts of these calls.
    _CLAUDE_EVENT,
    Source(
        {"event.name": r"codex\.(sse|websocket)_event", "input_token_count": r"\d+"},
        fields={"model": "model", "end": _EVENT_END, "conversation": "conversation.id"},
        fixed={"api": "responses", "workload": "codex"},
        counters="(?!tool).*",  # `tool_token_count` holds the total
    ),
    Source({"event.name": ".+", "event.timestamp": None, "terminal.type": None}, NOT_A_CALL),
    # OpenTelemetry's GenAI spans and events, and OpenInference. An agent's span adds up its calls.
    Source({"logfire.span_type": "pending_span"}, NOT_A_CALL),
    Source(  # Logfire opens a stream with this, and gives its usage in a later record
        {"logfire.span_type": "span", "request_data": None, "gen_ai.usage.input_tokens status/code": "[01]?"},
        NOT_A_CALL,
    ),
    Source(
        {
            _SPAN_MODEL: ".+",
            "openinference.span.kind span_kind": "(?i)(llm|client|internal|span_kind_.*)?",
            "gen_ai.operation.name llm.request.type": "(?i)(.*(chat|completion|generate_content|respons|messages).*)?",
        },
        fields={
            "id": "gen_ai.response.id",
            "model": _SPAN_MODEL,
            "host": "server.address gen_ai.openai.api_base",
            "time": "startTimeUnixNano start_time start_timestamp timeUnixNano timestamp",
            "conversation": "gen_ai.conversation.id session.id traceloop.association.properties.session_id",
            "workload": "workload gen_ai.agent.name",
            "error": "error.type",
            "ttft_s": "gen_ai.response.time_to_first_chunk",
            "trace": "traceId context/trace_id context.trace_id trace.trace_id",
            "span": "spanId context/span_id context.span_id trace.span_id id",
            "parent": "parentSpanId parent_id parentSpanContext/spanId trace.parent_id references/0/spanID",
        },
        fixed={"problem": TRACE},
        counters=r"(?i)(gen_ai|llm|ai|anthropic)[._](usage|token_count)[._].*",
        complete=_complete_span,
    ),
    Source(
        {f"{_SPAN_MODEL} gen_ai.operation.name gen_ai.usage.input_tokens openinference.span.kind": None}, NOT_A_CALL
    ),
    Source(
        {"resourceMetrics": None},
        "OpenTelemetry metrics, which add calls up. Export the spans or the log events",
    ),
    # LangSmith. A chain adds up its calls, and `session_id` is the project.
    Source(
        {"run_type": "(?i)llm"},
        fields={
            "id": "id",
            "model": "inputs/model extra/metadata/ls_model_name metadata/ls_model_name outputs/model "
            "extra/invocation_params/model",
            "time": "start_time",
            "conversation": "extra/metadata/thread_id extra/metadata/session_id extra/metadata/conversation_id "
            "thread_id",
            "workload": "extra/metadata/workload",
            "error": "error",
            "trace": "trace_id",
            "span": "id",
            "parent": "parent_run_id",
        },
        fixed={"problem": TRACE},
        usage="outputs/usage_metadata extra/metadata/usage_metadata "
        "outputs/generations/0/0/message/kwargs/usage_metadata outputs/generations/0/message/kwargs/usage_metadata "
        "outputs/usage outputs/llm_output/token_usage",
        complete=_complete_run,
    ),
    Source({"run_type": "(?i)chain|tool|retriever|embedding|prompt|parser"}, NOT_A_CALL),
    # Langfuse. Other observations and traces repeat their generations' usage.
    _GENERATION,
    replace(
        _GENERATION, signs={"type": "", "model": ".+", "input usageDetails": None, "modelParameters usageDetails": None}
    ),
    Source({"traceId": None, "parentObservationId usageDetails": None}, NOT_A_CALL),
    Source(
        {"bookmarked": None, "observations": r"(\d+|\[\])?"},
        "Langfuse traces, which add calls up. Export the observations",
    ),
    # OpenRouter's activity export.
    Source(
        {"generation_id": None, "tokens_prompt": None},
        fields={
            "id": "generation_id",
            "model": "model_permaslug model",
            "time": "created_at",
            "cost_usd": "cost_total",
            "own_key_usd": "byok_usage_inference",
            "ttft_ms": "time_to_first_token_ms",
        },
        fixed={"host": "openrouter.ai"},
        counters="(?i)tokens.*",
        input_is=Input.WITH_CACHE,
    ),
    # The sessions of the pi coding agent.
    Source(
        {"type": "message", "message/usage/cacheRead": r"\d+"},
        fields={"id": "id", "model": "message/model", "time": "timestamp", "error": "message/errorMessage"},
        usage="message/usage",
        input_is=Input.WITHOUT_CACHE,
    ),
    # Formats that do not show single calls, or not what was cached.
    Source(
        {"type": "assistant|user|result|system|stream_event", "session_id": None, "parent_tool_use_id subtype": None},
        "Claude Code's printed output, which lacks each call's output tokens. Name its transcripts, "
        "in ~/.claude/projects",
    ),
    Source(
        {"type": r"turn\.completed", "usage": None},
        "the output of `codex exec --json`, whose usage is a running total. Name its sessions, in ~/.codex/sessions",
    ),
    Source(
        {"sessionId": None, "projectHash": None, "messages": None},
        "a saved chat of Gemini CLI, which is not read. Run it under `capkit record`",
    ),
    Source({"usage_date_utc num_model_requests": None}, _BUCKETS),
    Source({"starting_at start_time": None, "ending_at end_time": None, "results": None}, _BUCKETS),
    Source(
        {"tokens_in": None, "cached": None, "provider": None, "path model_type": None},
        "Cloudflare AI Gateway's list of logs, which has no counts of cached tokens. Export each call's request and "
        f"response, {_RECORD}",
    ),
    Source(
        {"datetime_utc": None, "prompt_json response_json token_details": None},
        "the output of `llm logs`, whose counts mean something else for each plugin. Run llm under `capkit record`",
    ),
)


@lru_cache(maxsize=1024)
def _steps(paths: str) -> list[tuple[str, list[str]]]:
    return [(plain_name(key), rest) for key, *rest in (path.split("/") for path in paths.split())]


@lru_cache(maxsize=1024)
def _layout(keys: tuple[str, ...]) -> tuple[dict[str, str], list[Source]]:
    """An entry's keys by their plain names, and the formats that an entry with these keys may be in."""
    names = {plain_name(key): key for key in keys}

    def may_match(paths: str, pattern: str | None) -> bool:
        return any(key in names for key, _ in _steps(paths)) or bool(pattern is not None and re.fullmatch(pattern, ""))

    return names, [source for source in SOURCES if all(may_match(*sign) for sign in source.signs.items())]


def _find(value: Body, names: dict[str, str], paths: str) -> Any:
    for key, rest in _steps(paths):
        if key in names and (held := inside(value[names[key]], rest)) not in (None, "", {}):
            return held
    return None


def _as_sign(value: Any) -> str:
    return "" if value is None else "[]" if isinstance(value, list | dict) else str(value).strip()


def read_source(value: Body) -> Entry | str | None:
    """The call in an entry, or the reason why it holds none. None if it is in none of these formats."""
    names, possible = _layout(tuple(value))
    if not possible:
        return None
    find = partial(_find, value, names)
    for source in possible:
        signs = source.signs.items()
        if all(pattern is None or re.fullmatch(pattern, _as_sign(find(paths))) for paths, pattern in signs):
            return source.refusal or _entry(source, value, find)
    return None


def _entry(source: Source, value: Body, find: Find) -> Entry:
    fields = source.fixed | {name: held for name, paths in source.fields.items() if (held := find(paths)) is not None}
    end, duration_ms = fields.pop("end", None), parsed(fields.pop("duration_ms", 0))
    if "time" not in fields:
        fields["time"] = end
        with suppress(ValueError, TypeError):  # a time that is none is refused later, with its line
            fields["time"] = parse_time(end) - duration_ms / 1000
    if isinstance(fields["time"], list):  # JavaScript's seconds and nanoseconds
        with suppress(ValueError, TypeError):
            seconds, nanoseconds = fields["time"]
            fields["time"] = seconds + nanoseconds / 1e9
    if (thread := fields.pop("thread", None)) and "conversation" in fields:
        fields["conversation"] = f"{fields['conversation']} {thread}"
    if own_key_usd := fields.pop("own_key_usd", None):
        with suppress(TypeError):
            fields["cost_usd"] = parsed(fields.get("cost_usd", 0)) + parsed(own_key_usd)
    span = Span(str(fields.pop("trace", "")), str(fields.pop("span", "")), str(fields.pop("parent", "")))
    counters = as_dict(parsed(find(source.usage))) or {
        name: parsed(value[name]) for name in counter_names(tuple(value)) if re.fullmatch(source.counters, name)
    }
    usage, doubt = read_counts(counters, source.input_is)
    if not source.usage:
        usage, doubt = with_strays((usage, doubt), counters, value, source.input_is)
    kinds = {name: counter_kind(name) for name in counters}
    if source.input_is is Input.USUALLY_WITH_CACHE and usage.input_tokens and "total" not in kinds.values():
        span.cache_names = tuple(name for name, kind in kinds.items() if kind in ("read", "write") and counters[name])
        span.with_cache_added = read_counts(counters, Input.WITHOUT_CACHE)[0] if span.cache_names else None
    entry = Entry(**fields, usage=usage, doubt=doubt, span=span if "span" in source.fields else None, unique_id=True)
    if source.complete:
        source.complete(entry, find)
    return entry
