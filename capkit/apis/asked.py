"""What a request asks for, read the same way from any API, so that two spellings of it can be compared."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from capkit.apis import LIVE_APIS
from capkit.apis.answers import read_answer
from capkit.apis.api import DOCUMENT_TYPES, IMAGE_TYPES
from capkit.apis.http import MASK, is_credential, replayable_headers
from capkit.apis.models import model_facts
from capkit.apis.prompt import Block, Request
from capkit.apis.requests import model_of, output_limit
from capkit.apis.values import Body, as_dict, as_text, dicts, parsed

_RESULTS = ("tool_result", "function_call_output")
_MEDIA = dict.fromkeys(IMAGE_TYPES, "image") | dict.fromkeys(DOCUMENT_TYPES, "document")
_ANY_TOOL = "*"
_ROUTINE_HEADER = re.compile(r"host|accept.*|content-.*|connection|transfer-encoding|user-agent|sec-fetch-.*")
_DEFAULTS: Body = {
    **dict.fromkeys(("stream", "logprobs", "strict", "defer_loading", "background"), False),
    **dict.fromkeys(("is_error", "disable_parallel_tool_use"), False),
    **dict.fromkeys(("temperature", "top_p", "n"), 1),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), 0),
    **dict.fromkeys(("tool_choice", "service_tier", "detail"), "auto"),
    "parallel_tool_calls": True,
    "type": "custom",  # of a tool
    "ttl": "5m",
    "citations": {"enabled": False},
}
# The API's own wrapping, as against schemas and arguments, in which any name may be the user's.
_ENVELOPES = frozenset(
    {"system", "messages", "input", "content", "tools", "function", "tool_choice", "cache_control", "image_url"}
)


class Tool(NamedTuple):
    """A tool that the client runs."""

    name: str
    schema: Any
    strict: bool


class Marker(NamedTuple):
    """A cache breakpoint."""

    place: str  # tools, system, messages or tool_result
    text: str  # of the block that it ends: a tool's name, and nothing for a block without text of its own
    ttl_s: int


class Asked(Struct, frozen=True):
    """A request in terms that every API shares. A setting that was not made is None or empty."""

    api: str
    body: Body
    headers: Mapping[str, str]
    blocks: list[Block]
    model: str | None
    markers: list[Marker]
    marked_at_top: bool
    cache_key: Any
    tools: list[Tool]
    forced_tool: str | None
    one_call: bool
    output_schema: Any
    output_limit: int | None
    stop_sequences: list[Any]
    budget_tokens: int | None
    effort: str | None
    thinks: bool
    temperature: Any
    user_id: Any
    betas: frozenset[str]
    media: list[str]  # image or document, for each one
    cites: bool
    failed_results: int
    signatures: tuple[str, ...]


def read_request(api: str, body: Body, headers: Mapping[str, str] | None = None) -> Asked:
    """Read a request and its headers, named in lower case. Nothing here raises on an odd body."""
    blocks = Request(api, body).blocks
    parts = [part for block in blocks if block.segment != "tools" for part in _with_inner(block.value)]
    thinking, reasoning = as_dict(body.get("thinking")), as_dict(body.get("reasoning"))
    output, choice = as_dict(body.get("output_config")), body.get("tool_choice")
    stop = body.get("stop_sequences") or body.get("stop") or []
    budget = thinking.get("budget_tokens") or reasoning.get("max_tokens")
    flags = [*(headers or {}).get("anthropic-beta", "").split(","), *_listed(body.get("anthropic_beta"))]
    return Asked(
        api=api,
        body=body,
        headers=headers or {},
        blocks=blocks,
        model=model_of(body),
        markers=[_marker(block, block.ttl_s) for block in blocks if block.ttl_s],
        marked_at_top=bool(body.get("cache_control")),
        cache_key=body.get("prompt_cache_key"),
        tools=[tool for entry in dicts(body.get("tools")) if (tool := _tool(entry))],
        forced_tool=_forced_tool(choice),
        one_call=body.get("parallel_tool_calls") is False or as_dict(choice).get("disable_parallel_tool_use") is True,
        output_schema=_output_schema(body),
        output_limit=output_limit(body),
        stop_sequences=_listed(stop),
        budget_tokens=budget if isinstance(budget, int) else None,
        effort=as_text(output.get("effort") or body.get("reasoning_effort") or reasoning.get("effort")),
        thinks=thinking.get("type") in ("enabled", "adaptive") or reasoning.get("enabled") is True,
        temperature=None if body.get("temperature") == _DEFAULTS["temperature"] else body.get("temperature"),
        user_id=as_dict(body.get("metadata")).get("user_id") or body.get("user") or body.get("safety_identifier"),
        betas=frozenset(str(flag).strip() for flag in flags) - {""},
        media=[kind for part in parts if (kind := _MEDIA.get(str(part.get("type"))))],
        cites=any(as_dict(part.get("citations")).get("enabled") for part in parts),
        failed_results=sum(part.get("is_error") is True for part in parts),
        signatures=read_answer({"content": _assistant_turns(body)}).signatures,
    )


def essentials(body: Body, api: str) -> Body:
    """A copy without what a gateway may leave out on the way to `api`: defaults, and another API's switches."""
    foreign = LIVE_APIS[api].foreign_keys
    kept = {name: value for name, value in _set_fields(body).items() if name not in (*foreign, "anthropic_beta")}
    if kept.get("tool_choice") == {"type": "auto"}:
        del kept["tool_choice"]
    if kept.get("thinking") == {"type": "disabled"} and model_facts(model_of(body)).thinks_only_if_asked:
        del kept["thinking"]
    return kept


def _set_fields(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_set_fields, value)) if isinstance(value, list) else value
    return {
        name: _set_fields(item) if name in _ENVELOPES and (name != "input" or isinstance(item, list)) else item
        for name, item in value.items()
        if name not in _DEFAULTS or item != _DEFAULTS[name]
    }


def without_item_wrapping(body: Body) -> Body:
    """A Responses request less what no other API has a place for: item ids, summaries, the spacing of arguments."""

    def bare(item: Body) -> Body:
        own = ("id", "status", *(("summary", "content") if item.get("type") == "reasoning" else ()))
        return {
            name: parsed(value) if name == "arguments" else value for name, value in item.items() if name not in own
        }

    return body | {"input": list(map(bare, dicts(body["input"])))} if isinstance(body.get("input"), list) else body


def with_schemas(body: Body, schemas: Mapping[str, Any]) -> Body:
    """A copy in which the named tools have these schemas."""

    def edited(entry: Body) -> Body:
        if isinstance(entry.get("function"), dict):
            return entry | {"function": edited(entry["function"])}
        name = str(entry.get("name"))
        return entry | {
            key: schemas[name] for key in ("input_schema", "parameters") if key in entry and name in schemas
        }

    return body | {"tools": [edited(entry) for entry in dicts(body.get("tools"))]} if schemas else body


def comparable_headers(sent: Asked, arrived: Asked) -> tuple[dict[str, str], dict[str, str]]:
    """Versions and beta flags on both sides, and the names of the headers that a gateway added."""
    before, after = (
        {name: value for name, value in replayable_headers(side.headers).items() if sent.api == arrived.api}
        | ({"anthropic-beta": ",".join(sorted(side.betas))} if side.betas else {})  # from a header or from the body
        for side in (sent, arrived)
    )
    added = arrived.headers.keys() - sent.headers.keys() - replayable_headers(arrived.headers).keys()
    return before, after | {n: MASK for n in sorted(added) if not (_ROUTINE_HEADER.fullmatch(n) or is_credential(n))}


def block_order(body: Body) -> list[str]:
    """The kinds of block in a Messages answer, or in the assistant's turns of a Messages request."""
    turns = _assistant_turns(body) or [body]
    return [str(block.get("type")) for turn in turns for block in dicts(turn.get("content"))]


def _assistant_turns(body: Body) -> list[Body]:
    turns = dicts(body.get("messages") or body.get("input"))
    return [turn for turn in turns if turn.get("role") == "assistant" or turn.get("type") == "reasoning"]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _with_inner(value: Any) -> list[Body]:
    """A block, and those inside it if it is a tool result."""
    return [value, *dicts(value.get("content") or value.get("output"))] if isinstance(value, dict) else []


def _marker(block: Block, ttl_s: int) -> Marker:
    value = as_dict(block.value)
    if block.segment == "tools":
        return Marker("tools", str(as_dict(value.get("function") or value).get("name")), ttl_s)
    if block.role == "tool" or value.get("type") in _RESULTS:
        return Marker("tool_result", "", ttl_s)
    return Marker(block.segment, block.text or as_text(value.get("text")) or "", ttl_s)


def _tool(entry: Body) -> Tool | None:
    fields = as_dict(entry.get("function")) or entry
    schema = fields.get("input_schema") or fields.get("parameters")
    return Tool(str(fields.get("name")), schema, fields.get("strict") is True) if schema else None


def _forced_tool(choice: Any) -> str | None:
    """The tool that must be called, `*` for any, `none` for none, or None where the model decides."""
    fields = as_dict(choice)
    kind = fields.get("type", choice)
    name = as_dict(fields.get("function") or fields).get("name")
    return as_text(name) or (_ANY_TOOL if kind in ("any", "required") else "none" if kind == "none" else None)


def _output_schema(body: Body) -> Any:
    for shape in (
        as_dict(body.get("output_config")).get("format"),
        body.get("output_format"),
        as_dict(body.get("response_format")).get("json_schema"),
        as_dict(body.get("text")).get("format"),
    ):
        if schema := as_dict(shape).get("schema"):
            return schema
    return None
