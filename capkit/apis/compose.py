"""Write requests without naming a provider's fields. They are made in the Messages form and spelt for an API last."""

from collections.abc import Sequence
from typing import Any

from capkit.apis import LIVE_APIS
from capkit.apis.edits import with_model, with_output_limit, with_streaming
from capkit.apis.models import Setting, listed_family, model_facts
from capkit.apis.requests import output_limit
from capkit.apis.translate import translate
from capkit.apis.values import Body, as_dict, words

MARKED: Body = {"cache_control": {"type": "ephemeral"}}
MARKED_1H: Body = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
STRICT: Body = {"strict": True}
ONE_CALL: Body = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
USER_ID: Body = {"metadata": {"user_id": "capkit-probe"}}
TEMPERATURE: Body = {"temperature": 0.25}
CACHE_KEY: Body = {"prompt_cache_key": "capkit-probe"}
UNKNOWN_FIELD: Body = {"capkit_future_field": {"enabled": True}}
BETA_FEATURE: Body = {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}
FEATURE_HEADERS = {"anthropic-beta": "context-management-2025-06-27"}
# With a flag that no gateway can know yet. A real provider would refuse it.
BETA_HEADERS = {name: f"{flag},capkit-future-2099-01-01" for name, flag in FEATURE_HEADERS.items()}
LONG_LIMIT = 8192  # output tokens that every current model allows
CORPUS_LIMIT = 4000  # output tokens, above every thinking budget in the corpus

_CALL_ID = "toolu_01CapkitProbe"

_SETTINGS = words(
    "model system max_tokens max_completion_tokens temperature top_p seed stop stop_sequences stream "
    "tools tool_choice thinking reasoning_effort response_format output_config"
)
_OUTPUT_LIMIT = 1024


def request(*turns: Body, system: Sequence[Body] = (), tools: Sequence[Body] = (), limit: int | None = 64) -> Body:
    """A request, to which the settings in this module are added with `|`."""
    fields = {"max_tokens": limit, "system": list(system), "tools": list(tools), "messages": list(turns)}
    return {name: value for name, value in fields.items() if value}


def turn(role: str, *parts: str | Body) -> Body:
    """One message."""
    return {"role": role, "content": [text(part) if isinstance(part, str) else part for part in parts]}


def text(words: str) -> Body:
    """A block of text."""
    return {"type": "text", "text": words}


def document(words: str, *, cited: bool = False) -> Body:
    """A plain-text document."""
    block: Body = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": words}}
    return block | {"citations": {"enabled": True}} if cited else block


def attachment(media_type: str, base64: str) -> Body:
    """An image or a PDF."""
    kind = "image" if media_type.startswith("image/") else "document"
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": base64}}


def tool(name: str, description: str, schema: Body) -> Body:
    """A tool for the client to run."""
    return {"name": name, "description": description, "input_schema": schema}


def tool_call(name: str, arguments: Body) -> Body:
    """An earlier call, for `tool_result` to answer."""
    return {"type": "tool_use", "id": _CALL_ID, "name": name, "input": arguments}


def tool_result(words: str, *, failed: bool = False) -> Body:
    """What `tool_call` returned."""
    block: Body = {"type": "tool_result", "tool_use_id": _CALL_ID, "content": words}
    return block | {"is_error": True} if failed else block


def force_tool(name: str) -> Body:
    """The setting that makes the model call this tool."""
    return {"tool_choice": {"type": "tool", "name": name}}


def think(budget_tokens: int) -> Body:
    """The setting for reasoning up to a budget."""
    return {"thinking": {"type": "enabled", "budget_tokens": budget_tokens}}


def effort(level: str) -> Body:
    """The setting for reasoning at a level of effort."""
    return {"thinking": {"type": "adaptive"}, "output_config": {"effort": level}}


def answer_as(schema: Body) -> Body:
    """The setting for structured output."""
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def stop_at(sequence: str) -> Body:
    """The setting for a stop sequence."""
    return {"stop_sequences": [sequence]}


def spelt_for(api: str, model: str, body: Body, stream: bool, thinking_field: str) -> Body:
    """A composed request as a client of that API and model would write it. What it cannot say is left out."""
    limit = output_limit(body) or (LONG_LIMIT if LIVE_APIS[api].needs_limit else None)
    body = with_model(body, model)
    if api != "messages" and model_facts(model).automatic:
        # Such a model's own API refuses markers and `thinking`. Gemini takes a budget, and has no cache key.
        is_gemini = listed_family(model) == "Gemini"
        takes_budget = is_gemini and "budget_tokens" in as_dict(body.get("thinking"))
        body = _without(body, (*MARKED, *["thinking"] * (not takes_budget), *[*CACHE_KEY] * is_gemini))
    else:
        body = _without(body, (*CACHE_KEY,))
    if api != "messages":
        extras = {name: body[name] for name in (*CACHE_KEY, *UNKNOWN_FIELD) if name in body}
        body = translate(_without(body, ("max_tokens",)), "messages", api, limit or LONG_LIMIT, thinking_field)[0]
        # A translation to Converse passes through Messages, which demands a limit.
        body = {name: value for name, value in _without(body, ("maxTokens",)).items() if value != {}} | extras
    return with_streaming(api, with_output_limit(api, body, limit) if limit else body, stream)


def as_accepted(model: str, api: str, body: Body) -> Body | None:
    """A composed request as the model's provider takes it; None if it asks what the model refuses."""
    facts = model_facts(model)
    mode = as_dict(body.get("thinking")).get("type")
    if "adaptive thinking" in facts.refuses and mode == "adaptive":
        body = _without(body, ("thinking",))  # effort has a meaning of its own
    asks: dict[Setting, Any] = {
        "thinking budget": mode == "enabled",
        "effort": as_dict(body.get("output_config")).get("effort"),
        "forced tool": as_dict(body.get("tool_choice")).get("type") in ("tool", "any"),
        "later system message": any(turn["role"] == "system" for turn in body["messages"]),
        "sampling": "temperature" in body,
        # Such a model reasons unless it is told not to.
        "tools with reasoning on Chat": api == "chat" and mode and "tools" in body,
    }
    if any(asks.get(setting) for setting in facts.refuses):
        return None
    if api == "chat" and "tools" in body and "tools with reasoning on Chat" in facts.refuses:
        body = body | {"output_config": {"effort": "none"}}
    return body | {"max_tokens": max(body["max_tokens"], facts.min_output_tokens)} if "max_tokens" in body else body


def _without(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {name: _without(item, names) for name, item in value.items() if name not in names}
    return [_without(item, names) for item in value] if isinstance(value, list) else value


def is_responses_body(fields: Body) -> bool:
    """Whether fields with a text `input` are a Responses request, rather than a question and its settings."""
    return fields.keys() >= {"model", "input"} and not fields.keys() & {"system", "max_tokens"}


def prompt_request(prompt: str, fields: Body) -> Body:
    """A request that asks one question, with those of `fields` that are settings."""
    settings = {key: value for key, value in fields.items() if key in _SETTINGS}
    required = {"max_tokens": _OUTPUT_LIMIT} if "system" in settings else {}  # only Messages has `system`
    return required | settings | {"messages": [{"role": "user", "content": prompt}]}
