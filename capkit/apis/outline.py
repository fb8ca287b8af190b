"""A request at a glance: its stable start and its place in a conversation, without reading the whole prompt."""

import re
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest

from capkit.apis.caching import SHORTEST_CACHED_BYTES
from capkit.apis.names import MARKERS, MODEL_ROLES, SYSTEM_ROLES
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


def prefix_key(model: str | None, body: Body) -> str:
    """Equal for requests that can share a cache entry for their tools and system prompt, or a marked document."""
    tools, system = stable_start(body)
    # Whatever follows the last marker, such as today's date, is not part of the entry.
    for end in range(len(system), 0, -1):
        if isinstance(block := system[end - 1], dict) and not MARKERS.isdisjoint(block):
            return xxh3_64_hexdigest(orjson.dumps((model, tools, system[:end])))
    if tools and isinstance(tools[-1], dict) and not MARKERS.isdisjoint(tools[-1]):
        return xxh3_64_hexdigest(orjson.dumps((model, tools)))
    if document := _marked_opening(turns_of(body)):
        return xxh3_64_hexdigest(orjson.dumps((model, tools, system, document)))
    data = orjson.dumps((model, tools, system))
    # Automatic caches match any long enough start. Claude's needs all that precedes the marker.
    return xxh3_64_hexdigest(data if "claude" in (model or "") else data[:SHORTEST_CACHED_BYTES])


def _marked_opening(turns: list[Any]) -> list[Any]:
    """The first message up to a marker that is not at the request's end: a document that several questions share."""
    for turn in turns:
        if isinstance(turn, dict) and turn.get("role") not in SYSTEM_ROLES:
            blocks = turn.get("content")
            if isinstance(blocks, list):
                for end, block in enumerate(blocks[:-1] if turn is turns[-1] else blocks, 1):
                    if isinstance(block, dict) and not MARKERS.isdisjoint(block):
                        return blocks[:end]
            break
    return []


def turn_keys(body: Body) -> tuple[int, int | None]:
    """A key for this request, and the key of the request that it continues, if it has a history."""
    turns = turns_of(body)
    if not turns:
        return hash(str(body.get("input"))[-200:]), None
    # The earlier request ended just before the model's latest answer.
    end, answered = len(turns), False
    for turn in reversed(turns):
        if _by_model(turn):
            answered = True
        elif answered:
            break
        end -= 1
    return _history_key(turns, len(turns)), _history_key(turns, end) if end else None


def _history_key(turns: list[Any], length: int) -> int:
    # The turn in the middle tells apart conversations that both end in "yes".
    return hash((length, _gist(turns[length - 1]), _gist(turns[length // 2]) if length > 2 else None))


def _by_model(turn: Any) -> bool:
    if not isinstance(turn, dict):
        return False
    return turn["role"] in MODEL_ROLES if "role" in turn else not str(turn.get("type")).endswith("_output")


def _gist(turn: Any) -> str:
    """Enough of a turn to know it again, also once a cache marker has moved on from it."""
    if not isinstance(turn, dict):
        return ""
    content = turn.get("tool_call_id") or turn.get("call_id") or turn.get("content") or turn.get("parts")
    if isinstance(content, list):
        for block in reversed(content):
            if isinstance(block, dict) and "cachePoint" not in block:
                content = block.get("text") or block.get("tool_use_id") or block
                break
    text = content if isinstance(content, str) else str(content)
    return text if len(text) < 400 else text[:200] + text[-200:]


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
