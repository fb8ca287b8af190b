"""Respell what a model would refuse, as gateways do, so that capkit's translation is never the cause of a 400."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from capkit.apis.models import Model
from capkit.apis.translate.fields import SAMPLING, Json, Untranslatable, as_parts, pick

# LiteLLM's budgets for a model that takes no effort. The least is also the least that Claude accepts.
BUDGET_TOKENS = {"minimal": 1024, "low": 1024, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16_384}
_LEAST_RESPONSES_LIMIT = 16
_NO_SIGNATURE = b64encode(b"skip_thought_signature_validator").decode()  # Google's word for a history from elsewhere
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
    body = dict(body)
    if "sampling" in model.refuses:
        _drop_sampling(body, lost)
    return _FITS[api](body, model, lost)


def _drop_sampling(body: Json, lost: set[str], names: Sequence[str] = SAMPLING) -> None:
    lost.update(name for name in names if body.pop(name, 1) != 1)


def _fit_messages(body: Json, model: Model, lost: set[str]) -> Json:
    if "later system message" in model.refuses and any(turn["role"] == "system" for turn in body["messages"]):
        lost.add("messages[].role")
        body["messages"] = _with_system_as_user(body["messages"])
    output = dict(body.pop("output_config", {}))
    _fit_thinking(body, output, model, lost)
    # The models that can do without thinking take neither of these with it.
    thinking = body.get("thinking", {}).get("type") if model.thinks_only_if_asked else None
    if thinking in ("enabled", "adaptive"):
        _drop_sampling(body, lost, [name for name in ("temperature", "top_k") if body.get(name) != 1])
    is_forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    if is_forced and ("forced tool" in model.refuses or thinking == "enabled"):
        raise Untranslatable("the model refuses a forced tool call" + " while it thinks" * (thinking == "enabled"))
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
    if isinstance(schema.get("additionalProperties"), dict) and schema["additionalProperties"]:
        raise Untranslatable("the model takes no output schema with properties that are not named")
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
    elif thinking.get("thinkingLevel") in ("xhigh", "max"):
        thinking["thinkingLevel"] = "high"
    elif "thinking disabled" in model.refuses and thinking.get("thinkingBudget") == 0:
        body["generationConfig"]["thinkingConfig"] = {"thinkingLevel": "low"}
        lost.add("reasoning_effort")
    for turn in body["contents"] if "unsigned tool call" in model.refuses else ():
        for first_call in [part for part in turn["parts"] if "functionCall" in part][:1]:
            first_call.setdefault("thoughtSignature", _NO_SIGNATURE)
    return body


def _fit_converse(body: Json, model: Model, lost: set[str]) -> Json:
    if "thinking" in body.get("additionalModelRequestFields", {}) and model.caches != "at markers":
        raise Untranslatable("on Converse, capkit knows only how Claude is asked to think")
    return body


_FITS = {
    "messages": _fit_messages,
    "chat": _fit_chat,
    "responses": _fit_responses,
    "gemini": _fit_gemini,
    "converse": _fit_converse,
}
