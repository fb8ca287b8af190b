"""Named parts of a prompt, and digests of them that change exactly when a cache would miss."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import Any

import orjson
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from capkit.apis.edits import without_tag
from capkit.apis.prompt import Block, Request
from capkit.apis.values import Body, as_dict, as_text

BUILT_IN = ("tool_schema", "system_policy", "knowledge_pack", "user_question", "conversation_tail", "cache_settings")

_STEP = re.compile(r"\.?([A-Za-z_]\w*)|\[(-?\d{1,9})\]|\[(-?\d{0,9}):(-?\d{0,9})\]")


def own_request(api: str, body: Body) -> Request:
    """The application's own prompt: without capkit's route tag, and with a tool the same in any API's wrapping."""
    body = without_tag(api, body)
    request = Request(api, body | {"tools": None})
    request.blocks[:0] = _tool_blocks(orjson.dumps(body.get("tools")))
    return request


@lru_cache(maxsize=16)
def _tool_blocks(tools_json: bytes) -> tuple[Block, ...]:
    """Most calls repeat the same tools. The key is their text, because equal dicts may differ in order."""
    blocks = Request("messages", {"tools": orjson.loads(tools_json)}).blocks
    return tuple(replace(block, digest=_tool_digest(block)) for block in blocks)


def built_in_segments(blocks: list[Block], *, with_pack: bool) -> dict[str, list[Block]]:
    """Share out the blocks by position alone. Markers play no part, because they move along a conversation."""
    system = [block for block in blocks if block.segment == "system"]
    messages = [block for block in blocks if block.segment == "messages"]
    question = next(([block] for block in reversed(messages) if _is_asked(block)), [])
    pack: list[Block] = []
    if with_pack and len(system) > 1:
        system, pack = system[:1], system[1:]
    elif with_pack:
        opening = list(takewhile(lambda block: block.role == "user", messages))
        pack = [block for block in opening[:-1] or opening if [block] != question]
    taken = {block.path for block in pack + question}
    return {
        "tool_schema": [block for block in blocks if block.segment == "tools"],
        "system_policy": system,
        "knowledge_pack": pack,
        "user_question": question,
        "conversation_tail": [block for block in messages if block.path not in taken],
    }


@lru_cache(maxsize=4096)
def parse_path(path: str) -> tuple[str | int | slice, ...]:
    """The steps of a path such as `messages[1].content[:-1]`. Raises ValueError."""
    if not path or _STEP.sub("", path):
        raise ValueError("write a built-in segment's name, or a path such as system[1] or messages[1].content[0:2]")
    return tuple(
        key or (int(index) if index else slice(int(start) if start else None, int(stop) if stop else None))
        for key, index, start, stop in _STEP.findall(path)
    )


def plain_path(block: Block) -> str:
    """A block's place, spelt as a contract spells it."""
    return re.sub(r"\['(\w+)'\]", r".\1", block.path).removeprefix("root.")


def select(request: Body, blocks: list[Block], path: str) -> list[Block]:
    """The blocks at or under a path. A value outside the prompt, such as a pack's id, is made into a block."""
    found = []
    for place, value in _walk(request, "root", parse_path(path)):
        inside = [block for block in blocks if block.path.startswith(place) or place == f"{block.path}['text']"]
        text = as_text(value) or as_text(as_dict(value).get("text"))
        found += inside or [Block("other", place, "", xxh3_64_intdigest(orjson.dumps(value)), 0, None, value, text)]
    return found


def text_between(blocks: list[Block], after: str, before: str) -> list[Block]:
    """The text between two delimiters, for a prompt that is built as one string; nothing if either is absent."""
    text = "\n".join(block.text or "" for block in blocks)
    start = text.find(after)
    end = text.find(before, start + len(after)) if before else len(text)
    if start < 0 or end < 0 or not blocks:
        return []
    span = text[start + len(after) : end].encode()
    return [replace(blocks[0], digest=xxh3_64_intdigest(span), size_bytes=len(span), value=None, text=None)]


def _walk(value: Any, place: str, steps: tuple[str | int | slice, ...]) -> Iterator[tuple[str, Any]]:
    if not steps:
        if value not in (None, "", []):
            yield place, value
        return
    step, rest = steps[0], steps[1:]
    if isinstance(step, str):
        if isinstance(value, dict):
            yield from _walk(value.get(step), f"{place}['{step}']", rest)
        elif step == "text" and isinstance(value, str):
            yield from _walk(value, place, rest)
        return
    # Plain text is the same prompt as a list of one text block.
    items = value if isinstance(value, list) else [value] if isinstance(value, str) else []
    for index in range(len(items))[slice(step, step + 1 or None) if isinstance(step, int) else step]:
        yield from _walk(items[index], f"{place}[{index}]" if items is value else place, rest)


def _is_asked(block: Block) -> bool:
    return block.role == "user" and not block.is_tool_result


def _tool_digest(block: Block) -> int:
    tool = block.value
    if not isinstance(tool, dict):
        return block.digest
    fields = tool | tool["function"] if isinstance(tool.get("function"), dict) else tool
    schema = fields.get("input_schema") or fields.get("parameters")
    if schema is None:
        return block.digest
    wrapping = ("type", "function", "input_schema", "parameters", "cache_control")
    rest = sorted((key, value) for key, value in fields.items() if value and key not in wrapping)
    return xxh3_64_intdigest(orjson.dumps([rest, schema]))
