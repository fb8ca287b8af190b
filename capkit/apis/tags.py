"""Give each route a cache of its own, by a tag ahead of everything else in the prompt."""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from capkit.apis.prompt import is_attribution
from capkit.apis.values import Body

_TAG = re.compile(r"\[capkit \d{12}\] ")


def route_tag(nonce: str, route: str) -> str:
    """A tag of fixed length. Digits take the same number of tokens on every route, where letters would not."""
    number = int.from_bytes(sha256(f"{nonce}/{route}".encode()).digest()) % 10**12
    return f"[capkit {number:012d}] "


def with_tag(api: str, body: Body, tag: str) -> Body:
    """A copy whose prefix starts with the tag. Untouched parts are shared with the original."""
    return _edit_start(api, body, lambda text: tag + text)


def without_tag(api: str, body: Body) -> Body:
    """A copy as it was before `with_tag`."""
    return _edit_start(api, body, lambda text: text[match.end() :] if (match := _TAG.match(text)) else text)


def _edit_start(api: str, body: Body, edit: Callable[[str], str]) -> Body:
    tools = body.get("tools")
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        # Provider-defined tools take no description, and deferred ones are not part of the prefix.
        if not isinstance(tool, dict) or tool.get("defer_loading"):
            continue
        if tool.get("type") in (None, "custom", "function", "namespace"):
            return body | {"tools": [*body["tools"][:index], _edit_tool(tool, edit), *body["tools"][index + 1 :]]}
    system = "instructions" if api == "responses" else "system"
    if body.get(system):
        return body | {system: _edit_content(body[system], "text", edit)}
    key = "input" if api == "responses" else "messages"
    messages = body.get(key)
    if isinstance(messages, str):
        return body | {key: edit(messages)}
    if isinstance(messages, list) and messages and isinstance(messages[0], dict) and messages[0].get("content"):
        content = _edit_content(messages[0]["content"], "input_text" if api == "responses" else "text", edit)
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
