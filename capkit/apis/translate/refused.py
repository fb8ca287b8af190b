"""Respell what a model would refuse, as gateways do, so that capkit's translation is never the cause of a 400."""

from typing import Any

from capkit.apis.models import Model
from capkit.apis.translate.fields import SAMPLING, Json, Untranslatable, as_parts, pick

# LiteLLM's budgets for a model that takes no effort. The least is also the least that Claude accepts.
BUDGET_TOKENS = {"minimal": 1024, "low": 1024, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16_384}
_LEAST_RESPONSES_LIMIT = 16
_BOUNDS = (
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "maxItems",
)
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "anyOf", "allOf", "oneOf")


def accepted(api: str, body: Json, model: Model, lost: set[str]) -> Json:
    """A translated body without what this model refuses in that API."""
    return _FITS[api](dict(body), model, lost) if api in _FITS else body


def _fit_messages(body: Json, model: Model, lost: set[str]) -> Json:
    if "forced tool" in model.refuses and body.get("tool_choice", {}).get("type") in ("any", "tool"):
        raise Untranslatable("the model refuses a forced tool call")
    if "sampling" in model.refuses:
        lost.update(name for name in SAMPLING if body.pop(name, 1) != 1)
    if "later system message" in model.refuses and any(turn["role"] == "system" for turn in body["messages"]):
        lost.add("messages[].role")
        body["messages"] = _with_system_as_user(body["messages"])
    output = dict(body.pop("output_config", {}))
    _fit_thinking(body, output, model, lost)
    if "open schema" in model.refuses and "format" in output:
        output["format"] = output["format"] | {"schema": _closed(output["format"]["schema"], lost)}
    return body | {"output_config": output} if output else body


def _fit_thinking(body: Json, output: Json, model: Model, lost: set[str]) -> None:
    thinking = body.get("thinking", {})
    kind = thinking.get("type")
    if kind == "disabled" and "thinking disabled" in model.refuses:
        del body["thinking"]
        lost.add("thinking")
    elif kind == "adaptive" and "adaptive thinking" in model.refuses:
        budget = min(BUDGET_TOKENS[output.get("effort", "medium")], body["max_tokens"] - 1)
        if budget < BUDGET_TOKENS["low"]:
            raise Untranslatable("the output limit is too low for the least thinking budget that the model takes")
        body["thinking"] = {"type": "enabled", "budget_tokens": budget}
    elif kind == "enabled" and "thinking budget" in model.refuses:
        body["thinking"] = {"type": "adaptive"} | pick(thinking, ("display",))
        output.setdefault("effort", _effort_for(thinking["budget_tokens"]))
        lost.add("thinking.budget_tokens")
    if "effort" in model.refuses and output.pop("effort", None) and kind != "adaptive":
        lost.add("reasoning_effort")


def _effort_for(budget_tokens: int) -> str:
    return next((level for level in ("high", "medium") if budget_tokens >= BUDGET_TOKENS[level]), "low")


def _with_system_as_user(turns: list[Json]) -> list[Json]:
    """Later system messages as the user's text, in their place, which keeps the cache before them."""
    kept: list[Json] = []
    for turn in turns:
        role = "user" if turn["role"] == "system" else turn["role"]
        if kept and role == kept[-1]["role"] == "user":
            kept[-1] = {"role": role, "content": as_parts(kept[-1]["content"]) + as_parts(turn["content"])}
        else:
            kept.append(turn | {"role": role})
    return kept


def _closed(schema: Any, lost: set[str]) -> Any:
    """An output schema that allows no other properties and sets no bounds."""
    if not isinstance(schema, dict):
        return [_closed(item, lost) for item in schema] if isinstance(schema, list) else schema
    closed = {
        key: _closed(item, lost) if key in _SCHEMAS else item for key, item in schema.items() if key not in _BOUNDS
    }
    for key in schema.keys() & _SCHEMAS_BY_NAME:
        closed[key] = {name: _closed(item, lost) for name, item in schema[key].items()}
    if "properties" in schema or "object" in str(schema.get("type")):
        closed["additionalProperties"] = False
    if len(closed) != len(schema) or closed.get("additionalProperties") != schema.get("additionalProperties"):
        lost.add("response_format.json_schema.schema")
    return closed


def _fit_chat(body: Json, model: Model, lost: set[str]) -> Json:
    thinks = (
        body.get("thinking", {}).get("type") in ("enabled", "adaptive")
        or body.get("reasoning_effort", "none") != "none"
    )
    if "tools with reasoning on Chat" in model.refuses and body.get("tools") and thinks:
        raise Untranslatable("the model takes tools with reasoning only on Responses")
    if "max_tokens on Chat" in model.refuses and "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
    return _with_least(body, "max_completion_tokens", model.min_output_tokens, lost)


def _fit_responses(body: Json, model: Model, lost: set[str]) -> Json:
    return _with_least(body, "max_output_tokens", _LEAST_RESPONSES_LIMIT, lost)


def _with_least(body: Json, key: str, tokens: int, lost: set[str]) -> Json:
    if body.get(key, tokens) < tokens:
        body[key] = tokens
        lost.add("max_tokens")
    return body


def _fit_gemini(body: Json, model: Model, lost: set[str]) -> Json:
    thinking = body.get("generationConfig", {}).get("thinkingConfig", {})
    if "effort" in model.refuses and "thinkingLevel" in thinking:
        thinking["thinkingBudget"] = BUDGET_TOKENS[thinking.pop("thinkingLevel")]
    return body


_FITS = {"messages": _fit_messages, "chat": _fit_chat, "responses": _fit_responses, "gemini": _fit_gemini}
