"""Edited copies of a request. Untouched parts are shared with the original."""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from capkit.apis import APIS, LIVE_APIS
from capkit.apis.prompt import is_attribution
from capkit.apis.requests import is_streamed, model_of
from capkit.apis.values import Body, as_dict

_TAG = re.compile(r"\[capkit \d{12}\] ")


def with_model(body: Body, model: str | None) -> Body:
    """A copy that names this model."""
    return body | {"model": model}


def in_foreground(body: Body) -> Body:
    """The body, or a copy that waits for its answer where the provider would only queue it and bill later."""
    if not body.get("background") or is_streamed(body):
        return body
    return {key: value for key, value in body.items() if key not in ("background", "background_options")}


def with_output_limit(api: str, body: Body, tokens: int) -> Body:
    """A copy with an output limit, in the API's own spelling."""
    return body | {LIVE_APIS[api].limit_key(model_of(body) or ""): tokens}


def with_streaming(api: str, body: Body, stream: bool) -> Body:
    """A copy that is streamed, with usage, or not streamed."""
    if not stream:
        return {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    if not (option := LIVE_APIS[api].usage_option):
        return body | {"stream": True}
    return body | {"stream": True, "stream_options": as_dict(body.get("stream_options")) | {option: True}}


def handed_back(api: str, sent: Body, answer: Body, results: dict[str, str], *, reasoning: bool = True) -> Body:
    """The next turn of a client that returns the whole answer, with `results` by tool-call id, or else a word."""
    going_on = [] if results else [{"role": "user", "content": "Go on."}]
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
    if api not in LIVE_APIS:  # capkit tags only what it can send
        return body
    return _edit_start(api, body, lambda text: text[match.end() :] if (match := _TAG.match(text)) else text)


def _edit_start(api: str, body: Body, edit: Callable[[str], str]) -> Body:
    tools = body.get("tools")
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        # Provider-defined tools take no description, and deferred ones are not part of the prefix.
        if not isinstance(tool, dict) or tool.get("defer_loading"):
            continue
        if tool.get("type") in (None, "custom", "function", "namespace"):
            return body | {"tools": [*body["tools"][:index], _edit_tool(tool, edit), *body["tools"][index + 1 :]]}
    system, key = LIVE_APIS[api].system_key, APIS[api].turns_key
    if body.get(system):
        return body | {system: _edit_content(body[system], "text", edit)}
    messages = body.get(key)
    if isinstance(messages, str):
        return body | {key: edit(messages)}
    if isinstance(messages, list) and messages and isinstance(messages[0], dict) and messages[0].get("content"):
        content = _edit_content(messages[0]["content"], LIVE_APIS[api].text_type, edit)
        return body | {key: [messages[0] | {"content": content}, *messages[1:]]}
    return body


def _edit_tool(tool: Body, edit: Callable[[str], str]) -> Body:
    for wrapper in ("function", "custom"):
        if isinstance(tool.get(wrapper), dict):
            return tool | {wrapper: _edit_tool(tool[wrapper], edit)}
    before = str(tool.get("description") or "")
    after = edit(before)
    if after == before:
        return tool
    return tool | {"description": after} if after else {k: v for k, v in tool.items() if k != "description"}


def _edit_content(content: Any, text_type: str, edit: Callable[[str], str]) -> Any:
    if isinstance(content, str):
        return edit(content)
    if not isinstance(content, list) or not isinstance(first := content[0] if content else {}, dict):
        return content
    rest = content[1:]
    if is_attribution(first.get("text")):  # a tag in it, or ahead of it, would stop the provider from ignoring it
        return [first, *_edit_content(rest, text_type, edit)]
    if isinstance(first.get("text"), str):
        text = edit(first["text"])
        return [first | {"text": text}, *rest] if text or not first["text"] else rest
    # An image or a document comes first, so the tag needs a block of its own. Tool results must stay in front.
    text = "" if first.get("type") == "tool_result" else edit("")
    return [{"type": text_type, "text": text}, *content] if text else content
