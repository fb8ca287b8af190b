"""Edited copies of a request. Untouched parts are shared with the original."""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from capkit.apis import APIS, LIVE_APIS
from capkit.apis.prompt import is_attribution
from capkit.apis.requests import is_streamed, model_of
from capkit.apis.values import Body, as_dict, merged

_TAG = re.compile(r"\[capkit \d{12}\] ")
_DESCRIBED = (None, "custom", "function", "namespace")  # types of tool
_TOOL_WRAPPERS = (
    "tools",
    "toolConfig",
    "function",
    "custom",
    "toolSpec",
    "functionDeclarations",
    "function_declarations",
)


def with_model(body: Body, model: str | None) -> Body:
    """A copy that names this model."""
    return body | {"modelId" if "modelId" in body else "model": model}


def in_foreground(body: Body) -> Body:
    """The body, or a copy that waits for its answer where the provider would only queue it and bill later."""
    if not body.get("background") or is_streamed(body):
        return body
    return {key: value for key, value in body.items() if key not in ("background", "background_options")}


def with_output_limit(api: str, body: Body, tokens: int) -> Body:
    """A copy with an output limit, in the API's own spelling."""
    *table, key = LIVE_APIS[api].limit_key(model_of(body) or "").split(".")
    # Google refuses a field that is given in both of its spellings.
    table = [next((name for name in body if name.replace("_", "").lower() == one.lower()), one) for one in table]
    return merged(body, {table[0]: {key: tokens}} if table else {key: tokens})


def with_streaming(api: str, body: Body, stream: bool) -> Body:
    """A copy that is streamed, with usage, or not streamed."""
    if not stream:
        return {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    if not (option := LIVE_APIS[api].usage_option):
        return body | {"stream": True}
    return body | {"stream": True, "stream_options": as_dict(body.get("stream_options")) | {option: True}}


def handed_back(api: str, sent: Body, answer: Body, results: dict[str, str], *, reasoning: bool = True) -> Body:
    """The next request: the whole answer handed back, then `results` by tool-call id, or else a short user turn."""
    said = "Go on." if LIVE_APIS[api].text_type else [{"text": "Go on."}]
    going_on = [] if results else [{"role": "user", APIS[api].content_key: said}]
    key = APIS[api].turns_key
    return sent | {key: [*sent[key], *LIVE_APIS[api].hand_back(answer, results, reasoning), *going_on]}


def route_tag(nonce: str, route: str) -> str:
    """A tag of fixed length. Digits take the same number of tokens on every route, where letters would not."""
    number = int.from_bytes(sha256(f"{nonce}/{route}".encode()).digest()) % 10**12
    return f"[capkit {number:012d}] "


def with_tag(api: str, body: Body, tag: str) -> Body:
    """A copy with the tag ahead of everything else in the prompt, which gives each route a cache of its own."""
    return _edit_start(api, body, lambda text: tag + text)


def without_tag(api: str, body: Body) -> Body:
    """A copy as it was before `with_tag`."""
    if api not in APIS:
        return body
    return _edit_start(api, body, lambda text: text[match.end() :] if (match := _TAG.match(text)) else text)


def _edit_start(api: str, body: Body, edit: Callable[[str], str]) -> Body:
    if edited := _edit_tools({key: body[key] for key in ("tools", "toolConfig") if key in body}, edit):
        return body | edited
    text_type, key, content = LIVE_APIS[api].text_type, APIS[api].turns_key, APIS[api].content_key
    for system in APIS[api].system_keys:
        if body.get(system):
            return body | {system: _edit_content(body[system], text_type and "text", edit)}
    turns = body.get(key)
    if not isinstance(turns, list):
        return body | {key: _edit_content(turns, text_type, edit)} if turns else body
    if turns and isinstance(turns[0], dict) and turns[0].get(content):
        return body | {key: [turns[0] | {content: _edit_content(turns[0][content], text_type, edit)}, *turns[1:]]}
    return body


def _edit_tools(value: Any, edit: Callable[[str], str]) -> Any:
    """A copy with the first tool's description edited, however deep its API wraps it. None if there is no such tool."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            if edited := _edit_tools(item, edit):
                return [*value[:index], edited, *value[index + 1 :]]
    # Provider-defined tools take no description, and deferred ones are not part of the prefix.
    if not isinstance(value, dict) or value.get("defer_loading") or value.get("type") not in _DESCRIBED:
        return None
    if "name" not in value or any(isinstance(value.get(key), dict) for key in ("function", "custom")):
        return next(
            (value | {k: new} for k in _TOOL_WRAPPERS if k in value and (new := _edit_tools(value[k], edit))), None
        )
    before = str(value.get("description") or "")
    after = edit(before)
    if after == before:
        return value
    return value | {"description": after} if after else {k: v for k, v in value.items() if k != "description"}


def _edit_content(content: Any, text_type: str | None, edit: Callable[[str], str]) -> Any:
    if isinstance(content, str):
        return edit(content)
    if isinstance(content, dict):  # Gemini's turn or system instruction, or a lone part
        if "parts" not in content:
            return _edit_content([content], text_type, edit)
        return content | {"parts": _edit_content(content["parts"], text_type, edit)}
    if not isinstance(content, list) or not isinstance(first := content[0] if content else {}, dict):
        return content
    rest = content[1:]
    if is_attribution(first.get("text")):  # a tag in it, or ahead of it, would stop the provider from ignoring it
        return [first, *_edit_content(rest, text_type, edit)]
    if isinstance(first.get("text"), str):
        text = edit(first["text"])
        return [first | {"text": text}, *rest] if text or not first["text"] else rest
    # An image or a document comes first, so the tag needs a block of its own. Tool results must stay in front.
    text = "" if first.get("type") == "tool_result" or "toolResult" in first else edit("")
    return [{"type": text_type, "text": text} if text_type else {"text": text}, *content] if text else content
