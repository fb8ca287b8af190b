"""Rewrite a request for a route that speaks another API, and own up to whatever was left behind.

A setting with no spelling in the target is dropped and listed. A request that would lose part of its prompt, or a
tool, is refused instead: the route would answer another question, and the difference would be blamed on it.
The result shares its strings, schemas and markers with the input, so neither may be mutated.
"""

from capkit.apis.translate.chat_to_messages import chat_to_messages
from capkit.apis.translate.chat_to_responses import chat_to_responses
from capkit.apis.translate.fields import Json, Untranslatable, public_path
from capkit.apis.translate.messages_to_chat import messages_to_chat, thinking_as_reasoning

__all__ = ["Untranslatable", "translate"]

# What the second leg of Messages -> Chat -> Responses can drop, by the name that the user's own request gives it.
_MESSAGES_NAME = {"stop": "stop_sequences", "reasoning.max_tokens": "thinking", "reasoning.enabled": "thinking"}


def translate(
    request: Json, source_api: str, target_api: str, output_limit: int, thinking_field: str = "thinking"
) -> tuple[Json, list[str]]:
    """Return the body for `target_api` and the paths not carried; `output_limit` fills a limit that it requires."""
    lost: set[str] = set()
    try:
        match source_api, target_api:
            case _ if source_api == target_api:
                body = request
            case "messages", "chat" | "responses":
                body = messages_to_chat(request, lost)
                if thinking_field == "reasoning":
                    thinking_as_reasoning(body, lost)
                if target_api == "responses":
                    second_leg: set[str] = set()
                    body = chat_to_responses(body, second_leg)
                    lost.update(_MESSAGES_NAME.get(path, path) for path in second_leg)
            case "chat", "messages":
                body = chat_to_messages(request, output_limit, lost)
            case "chat", "responses":
                body = chat_to_responses(request, lost)
            case _:
                raise Untranslatable(f"capkit does not translate {source_api} to {target_api}")
    except (AttributeError, LookupError, TypeError):
        # The converters trust the shape of the request; this is the one place that answers for a wrong one.
        raise Untranslatable(f"the request is not a well-formed {source_api} request") from None
    return body, sorted(map(public_path, lost))
