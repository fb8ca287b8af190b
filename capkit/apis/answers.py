"""Read what a response says, in any API. Nothing here raises on an odd body."""

import re
from functools import lru_cache
from typing import Any

import msgspec

from capkit.apis import APIS, response_api
from capkit.apis.api import SEALED_TYPES, SIGNED_ID, ToolCall
from capkit.apis.values import as_dict, as_text, dicts, parsed, words

ENDINGS = {
    spelling: ending
    for ending, spellings in {
        "finished": "end_turn stop completed eos eos_token complete",
        "tool_call": "tool_use tool_calls function_call tool_call",
        "length": "max_tokens length max_output_tokens",
        "stop_sequence": "stop_sequence",
        "refusal": "refusal content_filter content_filtered guardrail_intervened safety recitation blocklist "
        "prohibited_content spii image_safety sensitive",
        "paused": "pause_turn compaction",
        "context_window": "model_context_window_exceeded model_length",
        "error": "error failed malformed_function_call malformed_tool_use malformed_model_output",
    }.items()
    for spelling in spellings.split()
}
SIGNATURE_KEY = re.compile(r"[sS]ignatures?$|^redactedContent$|^reasoning_opaque$")
JSON_STARTS = ('{"', "[{", '["', "{\n", "[\n", '{ "')
_CITATION_KEYS = words("citation citations annotations groundingChunks citationSources")
_REASONING_KEYS = words(
    "thinking reasoning reasoning_content reasoning_text reasoning_details reasoningContent thought"
)
_REASONING_TYPES = ("thinking", "reasoning", *SEALED_TYPES)
_SKIPPED = words("input args arguments function logprobs tools json response")
_PROSE = ("text", "content", "summary", "output")
# Members of the body that are read on their own, or that only repeat the request.
_NOT_EXTRA = words(
    "id type role object created model content choices output candidates usage usageMetadata reasoning text"
)
_MAX_DEPTH = 12


class Answer(msgspec.Struct, frozen=True):
    """The first choice of a response.

    `ending` is one of the values of ENDINGS, "other" for an unknown stop reason, or None without one.
    `signatures` holds signatures and encrypted reasoning, wherever a gateway put them.
    """

    api: str | None = None
    id: str | None = None
    model: str | None = None
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop_reason: str | None = None
    ending: str | None = None
    signatures: tuple[str, ...] = ()
    has_reasoning: bool = False
    shows_reasoning: bool = False  # as text, and not only as a signature
    has_citations: bool = False


def is_error(body: Any) -> bool:
    """Say whether a body reports a failure, as some do under HTTP 200."""
    if not isinstance(body, dict):
        return False
    if body.get("error") or body.get("type") == "error" or body.get("status") == "failed":
        return True
    if body.get("object") == "error" or as_dict(body.get("x_groq")).get("error"):
        return True
    # Portkey puts the error's type, such as overloaded_error, where the finish reason belongs.
    return any(
        choice.get("error") or str(choice.get("finish_reason")).endswith("error")
        for choice in dicts(body.get("choices"))
    )


def is_answered(body: Any) -> bool:
    """Say whether a body is an answer in a known API, rather than the receipt for one that is still to come."""
    return bool(response_api(body)) and body.get("status") not in ("queued", "in_progress", "cancelled")


def answer_id(body: Any) -> str | None:
    """Return the id that a response gives itself."""
    return as_text(body.get("id") or body.get("responseId")) if isinstance(body, dict) else None


def read_answer(body: Any) -> Answer:
    """Read a response body; one in no known shape gives an empty Answer."""
    api = response_api(body)
    if api is None:
        return Answer()
    region, texts, calls, reason = APIS[api].read_answer(body)
    pieces: dict[str, Any] = {"signatures": {}}
    _search([region, {key: body[key] for key in body if key not in _NOT_EXTRA}], pieces, 0)
    for call in calls:
        if call.id and (signature := call.id.partition(SIGNED_ID)[2]):
            pieces["signatures"][signature] = None
    reason = as_text(reason)
    ending = ENDINGS.get(reason.lower(), "other") if reason else None
    return Answer(
        api=api,
        id=answer_id(body),
        model=as_text(body.get("model") or body.get("modelVersion")),
        text="".join([text for text in texts if isinstance(text, str)]),
        tool_calls=tuple(calls),
        stop_reason=reason,
        ending="tool_call" if ending == "finished" and calls else ending,  # Gemini and Responses have no such reason
        signatures=tuple(pieces["signatures"]),
        has_reasoning="reasoning" in pieces or bool(pieces["signatures"]),
        shows_reasoning="reasoning text" in pieces,
        has_citations="citations" in pieces,
    )


@lru_cache(maxsize=1024)
def _meaning(key: str) -> str | None:
    """Say what a key holds: a signature, reasoning, citations, or the user's data, which is skipped."""
    if key in _SKIPPED:
        return "skipped"
    if SIGNATURE_KEY.search(str(key)):
        return "signatures"
    return "reasoning" if key in _REASONING_KEYS else "citations" if key in _CITATION_KEYS else None


def _search(node: Any, pieces: dict[str, Any], depth: int) -> None:
    """Note signatures, reasoning and citations at any depth, since each gateway has its own place for them."""
    if depth > _MAX_DEPTH:
        return
    if type(node) is list:
        for item in node:
            _search(item, pieces, depth + 1)
    elif type(node) is dict:
        kind = node.get("type")
        if kind in _REASONING_TYPES:
            pieces["reasoning"] = True
        for key, value in node.items():
            if not value or (meaning := _meaning(key)) == "skipped":
                continue
            if type(value) is str and value.startswith(JSON_STARTS) and key not in _PROSE and meaning != "reasoning":
                value = parsed(value)  # LiteLLM keeps Claude's blocks in encrypted_content, as JSON
            if meaning == "signatures" or (key in ("data", "encrypted_content") and kind in _REASONING_TYPES):
                pieces["signatures"].update(dict.fromkeys(filter(as_text, value if type(value) is list else [value])))
            elif meaning:
                pieces[meaning] = True
            if type(value) is str and (meaning == "reasoning" or (key in _PROSE and _is_thought(node))):
                pieces["reasoning text"] = True
            if type(value) is not str:
                _search(value, pieces, depth + 1)


def _is_thought(block: dict[str, Any]) -> bool:
    """Say whether a block's text is reasoning."""
    return bool(block.get("thought")) or str(block.get("type")).startswith(("reasoning", "summary"))
