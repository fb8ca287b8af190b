"""Rewrite a request for a route that speaks another API, and list the fields that were dropped.

A setting with no spelling in the target is dropped and listed. A request that would lose part of its prompt, or a
tool, is refused instead: the route would answer another question, and the difference would be blamed on it.
The result shares its strings, schemas and markers with the input, so neither may be mutated.
"""

from collections.abc import Callable
from itertools import pairwise

from capkit.apis.models import Model, model_facts
from capkit.apis.prompt import Request
from capkit.apis.requests import model_of
from capkit.apis.translate.chat_to_messages import chat_to_messages
from capkit.apis.translate.chat_to_responses import chat_to_responses
from capkit.apis.translate.converse import converse_to_messages, messages_to_converse
from capkit.apis.translate.fields import Json, Untranslatable, no_spelling, pick, public_path
from capkit.apis.translate.gemini import chat_to_gemini, gemini_to_chat
from capkit.apis.translate.messages_to_chat import messages_to_chat, thinking_as_reasoning
from capkit.apis.translate.refused import accepted

__all__ = ["Untranslatable", "translate"]

# Any other pair of APIs is bridged by way of Messages, which Converse resembles, and of Chat.
_LEGS: dict[tuple[str, str], Callable[[Json, set[str]], Json]] = {
    ("converse", "messages"): converse_to_messages,
    ("messages", "converse"): messages_to_converse,
    ("messages", "chat"): messages_to_chat,
    ("chat", "messages"): chat_to_messages,
    ("chat", "responses"): chat_to_responses,
    ("chat", "gemini"): chat_to_gemini,
    ("gemini", "chat"): gemini_to_chat,
}
_TO_CHAT = {"converse": ["converse", "messages", "chat"], "chat": ["chat"]}
# What a later leg can drop, by the name that a Messages request gives it.
_MESSAGES_NAME = {"stop": "stop_sequences", "reasoning.max_tokens": "thinking", "reasoning.enabled": "thinking"}


def translate(
    request: Json,
    source_api: str,
    target_api: str,
    output_limit: int,
    thinking_field: str = "thinking",
    model: Model | None = None,
) -> tuple[Json, list[str]]:
    """Return the body for `target_api` and the paths not carried; `output_limit` fills a limit that it requires.

    The result is one that `model` accepts. That is the request's own unless another is given.
    """
    body, lost, model = request, set[str](), model or model_facts(model_of(request))
    try:
        for leg in pairwise(_way(source_api, target_api)):
            if leg not in _LEGS:
                raise Untranslatable(f"capkit does not translate {source_api} to {target_api}")
            body = _LEGS[leg](body, lost)
            if leg[1] == "messages" and target_api in ("messages", "converse"):
                body = accepted("messages", _with_limit(body, output_limit), model, lost)
            elif leg[1] == target_api:
                body = accepted(target_api, body, model, lost)
            if leg[1] == "chat":
                if source_api == "converse" and any(block.kind == "document" for block in Request("chat", body).blocks):
                    raise no_spelling("a document", "text")  # only Anthropic's own adapters take its block on Chat
                _respell_thinking(body, leg[0], model, "thinking" if target_api == "gemini" else thinking_field, lost)
    except (AttributeError, LookupError, TypeError, ValueError):
        # The converters trust the shape of the request; this is the one place that reports a wrong one.
        raise Untranslatable(f"the request is not a well-formed {source_api} request") from None
    names = _MESSAGES_NAME if source_api == "messages" else {}
    return body, sorted({public_path(names.get(path, path)) for path in lost})


def _way(source_api: str, target_api: str) -> list[str]:
    """The APIs that a request passes through."""
    up, down = (_TO_CHAT.get(api, [api, "chat"]) for api in (source_api, target_api))
    meeting = next(api for api in up if api in down)
    return up[: up.index(meeting)] + down[down.index(meeting) :: -1]


def _with_limit(body: Json, output_limit: int) -> Json:
    if "max_tokens" in body:
        return body
    if body.get("thinking", {}).get("budget_tokens", 0) >= output_limit:
        raise Untranslatable("the request sets no output limit, and its thinking budget exceeds the configured one")
    return pick(body, ("model",)) | {"max_tokens": output_limit} | body


def _respell_thinking(body: Json, source_api: str, model: Model, thinking_field: str, lost: set[str]) -> None:
    # Gateways turn thinking on when an effort is set, which Messages does not.
    is_thinking = body.get("thinking", {}).get("type") in ("enabled", "adaptive")
    may_not_think = model.thinks_only_if_asked or "thinking" in body
    if source_api == "messages" and may_not_think and not is_thinking and body.pop("reasoning_effort", None):
        lost.add("output_config.effort")
    if thinking_field == "reasoning":
        thinking_as_reasoning(body, lost)
