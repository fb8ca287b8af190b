"""A request at a glance: its stable start, without reading the whole prompt."""

import re
from typing import Any

from capkit.apis.names import SYSTEM_ROLES
from capkit.apis.requests import Body, turns_of
from capkit.apis.values import as_dict, dicts

_MODEL_IN_URL = re.compile(r"/(?:models?|deployments)/(.+?)(?::[a-z]+$|/(?:invoke|converse|chat/))", re.IGNORECASE)
_STREAMING_URL = re.compile(r"[-:]stream[a-z]*$", re.IGNORECASE)


def stable_start(body: Body) -> tuple[list[Any], list[Any]]:
    """The tools, and the blocks of the system prompt."""
    tools = body.get("tools") or body.get("functions") or as_dict(body.get("toolConfig")).get("tools")
    system = body.get("system") or body.get("instructions")
    if "contents" in body:
        system = as_dict(body.get("systemInstruction") or body.get("system_instruction")).get("parts")
    blocks = system if isinstance(system, list) else [system] if system else []
    for turn in turns_of(body):
        if not isinstance(turn, dict) or turn.get("role") not in SYSTEM_ROLES:
            break
        content = turn.get("content")
        blocks = [*blocks, *content] if isinstance(content, list) else [*blocks, turn]
    return tools if isinstance(tools, list) else [], blocks


def opening_text(system: list[Any], length: int) -> str:
    """The first characters of a system prompt."""
    text = ""
    for block in system:
        piece = (block.get("text") or block.get("content")) if isinstance(block, dict) else block
        if isinstance(piece, str) and len(text := f"{text} {piece[:length]}") > length:
            break
    return text[:length]


def tool_names(tools: list[Any]) -> list[str]:
    """What each tool is called."""
    return [
        str(tool.get("name") or as_dict(tool.get("function") or tool.get("toolSpec")).get("name") or tool.get("type"))
        for tool in dicts(tools)
    ]


def standalone(api: str, body: Body, url: str) -> tuple[Body, dict[str, str]]:
    """Move into the body what Bedrock, Vertex and Azure put in the URL. Returns it with the headers that it implies."""
    path = url.partition("?")[0]
    if "model" not in body and (named := _MODEL_IN_URL.search(path)):
        body = {"modelId" if api == "converse" else "model": named[1], **body}
    if api != "messages":
        return body, {}
    if _STREAMING_URL.search(path):
        body = body | {"stream": True}
    betas = body.get("anthropic_beta")
    body = {key: value for key, value in body.items() if key not in ("anthropic_version", "anthropic_beta")}
    return body, {"anthropic-beta": ",".join(map(str, betas))} if isinstance(betas, list) else {}
