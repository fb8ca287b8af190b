"""Google's Gemini API: generateContent, streamed or not."""

import re
from typing import Any

from capkit.apis.api import Api, Assembled, Choice, Event, Sending, tool_call_of
from capkit.apis.values import Body, append_text, as_dict, dicts, first_dict, index_of, overwrite


def camel(value: Any) -> Body:
    """An object with its own keys in camel case, since Google takes snake case too."""
    return {
        re.sub(r"_(\w)", lambda at: at[1].upper(), key) if "_" in key else key: item
        for key, item in as_dict(value).items()
    }


def listed(value: Any) -> list[Any]:
    """A list, for which Google also takes its only item."""
    return value if isinstance(value, list) else [value] if value else []


def _read(body: Body) -> Choice:
    """Read a Gemini response."""
    candidate = first_dict(body.get("candidates"))
    parts = dicts(as_dict(candidate.get("content")).get("parts"))
    used = dicts([part.get("functionCall") for part in parts])
    calls = [tool_call_of(call.get("id"), call.get("name"), call.get("args")) for call in used]
    reason = candidate.get("finishReason") or as_dict(body.get("promptFeedback")).get("blockReason")
    return Choice(candidate, [part.get("text") for part in parts if not part.get("thought")], calls, reason)


def _assemble(events: list[Event]) -> Assembled:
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


def _is_answer(body: Body) -> bool:
    return "candidates" in body or "usageMetadata" in body or "promptFeedback" in body


def _hand_back(answer: Body, results: dict[str, str], reasoning: bool) -> list[Body]:
    parts = dicts(as_dict(first_dict(answer.get("candidates")).get("content")).get("parts"))
    if not reasoning:
        parts = [
            {k: v for k, v in part.items() if k != "thoughtSignature"} for part in parts if not part.get("thought")
        ]
    calls = dicts([part.get("functionCall") for part in parts])
    replies = [
        {
            "functionResponse": {key: call[key] for key in ("id", "name") if key in call}
            | {"response": {"output": result}}
        }
        for call, result in zip(calls, results.values(), strict=False)
    ]
    return [{"role": "model", "parts": parts}, *([{"role": "user", "parts": replies}] if replies else [])]


API = Api(
    name="gemini",
    url_pattern=r":(stream)?generatecontent$",
    turns_key="contents",
    system_keys=("systemInstruction", "system_instruction"),
    content_key="parts",
    is_answer=_is_answer,
    names_tool_calls=False,
    is_event=_is_answer,
    sending=Sending(
        endpoint="/{version}/models/{model}:generateContent",
        stream_endpoint="/{version}/models/{model}:streamGenerateContent?alt=sse",
        version="v1",
        in_url=("model", "stream"),
        plain_in_url="@",
        key_headers=("x-goog-api-key",),
        usual_model="gemini-2.5-flash",
        text_type=None,
        limit_key=lambda model: "generationConfig.maxOutputTokens",
        hand_back=_hand_back,
    ),
    read_answer=_read,
    assemble=_assemble,
)
