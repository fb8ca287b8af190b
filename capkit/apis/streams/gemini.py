"""Assemble a Gemini streamGenerateContent stream."""

from typing import Any

from capkit.apis.streams.pieces import Assembled, Event, append_text, index_of, overwrite
from capkit.apis.values import as_dict, dicts


def assemble(events: list[Event]) -> Assembled:
    """Fold the chunks into one response. There is no sentinel: a finish or block reason is the ending."""
    body: dict[str, Any] = {}
    candidates: dict[int, dict[str, Any]] = {}
    parts: dict[int, list[dict[str, Any]]] = {}
    content_ends = []
    for chunk, end in events:
        overwrite(body, chunk, skip=("candidates",))
        carried = False
        for update in dicts(chunk.get("candidates")):
            index = index_of(update, "index", 0)
            overwrite(candidates.setdefault(index, {}), update)
            for part in dicts(as_dict(update.get("content")).get("parts")):
                carried = carried or bool(part.get("text", True))
                _add_part(parts.setdefault(index, []), dict(part))
        if carried:
            content_ends.append(end)
    for index, collected in parts.items():
        candidates[index]["content"] = {**as_dict(candidates[index]["content"]), "parts": collected}
    if candidates:
        body["candidates"] = [candidates[index] for index in sorted(candidates)]
    ended = bool(candidates) and all(candidate.get("finishReason") for candidate in candidates.values())
    return (body, ended or bool(as_dict(body.get("promptFeedback")).get("blockReason")), content_ends)


def _add_part(parts: list[dict[str, Any]], part: dict[str, Any]) -> None:
    """Continue the last text part, unless that would mix thought with answer or overwrite a signature."""
    last = parts[-1] if parts else {}
    if part == {"text": ""} and parts:
        return
    if (
        isinstance(part.get("text"), str)
        and "text" in last
        and bool(last.get("thought")) == bool(part.get("thought"))
        and not ("thoughtSignature" in last and "thoughtSignature" in part)
    ):
        append_text(last, "text", part["text"])
        overwrite(last, part, skip=("text",))
    else:
        parts.append(part)
