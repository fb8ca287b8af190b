"""Turn a server-sent event stream into the body that the same API returns unstreamed."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import orjson

from capkit.apis import APIS
from capkit.apis.answers import is_error
from capkit.apis.api import Event
from capkit.apis.converse import unframed
from capkit.apis.values import as_dict, dicts, joined
from capkit.errors import CapkitError

# For each kind of Messages delta: the field that the SDK reads, and the end of the type of block that it fills.
_DELTAS = {
    "text_delta": ("text", "text"),
    "citations_delta": ("citation", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "thinking"),
    "input_json_delta": ("partial_json", "tool_use"),
}
_GROWN = {"response.output_text.delta": "message", "response.function_call_arguments.delta": "function_call"}


class Stream(msgspec.Struct, frozen=True):
    """An assembled stream. `content_ends` are the offsets at which events with text, thinking or tool input end."""

    body: dict[str, Any]
    error: bool
    finished: bool
    content_ends: list[int]
    breaches: tuple[str, ...] = ()  # what had to be repaired to read it, which the official SDK would not do


def assemble_stream(text: str) -> dict[str, Any]:
    """Rebuild a stream's text into its API's unstreamed body. Fields that capkit does not know stay in."""
    if not isinstance(text, str) or not (body := read_stream(text).body):
        raise CapkitError(
            "This is not a Messages, Chat Completions, Responses, Gemini or Converse stream. "
            "Pass the response's text as it arrived, with its 'data:' lines."
        )
    return body


def read_stream(text: str) -> Stream:
    """Assemble a stream and say how it ended. Junk gives an empty, unfinished body."""
    start = text.lstrip("\ufeff \t\r\n")
    whole = _parse(start) if start.startswith(("{", "[")) else None
    try:
        if isinstance(whole, dict):  # the route ignored the request to stream
            return Stream(_storable(whole), is_error(whole), True, [len(text)])
        if isinstance(whole, list):  # Gemini without alt=sse, or Bedrock's events
            events, done, breaches = [(unframed(chunk), len(text)) for chunk in dicts(whole)], False, list[str]()
        else:
            events, done, breaches = _events(text)
        api = next((api for event, _ in events for api in APIS.values() if api.is_event(event)), None)
        if api and api.name in _BREACHES:  # first, since assembling edits the events
            breaches += _BREACHES[api.name]([event for event, _ in events])
        body, finished, content_ends = api.assemble(events) if api else ({}, False, [])
        body = joined(body)
        for event, _ in events:
            if event.get("error") or event.get("type") == "error":
                body["error"] = body.get("error") or event.get("error") or event
        body = _storable(body)
    except RecursionError:
        return Stream({}, False, False, [])
    finished = finished or bool(done and api and api.ends_with_done)
    return Stream(body, is_error(body), finished, content_ends, tuple(dict.fromkeys(breaches)))


def _messages_breaches(events: list[dict[str, Any]]) -> Iterator[str]:
    blocks: list[str] = []
    started, unclosed = False, 0
    for event in events:
        kind, index = event.get("type"), event.get("index")
        if kind == "content_block_delta":
            delta = as_dict(event.get("delta"))
            field, block = _DELTAS.get(str(delta.get("type")), (None, ""))
            if type(index) is not int or not 0 <= index < len(blocks):
                yield "a `content_block_delta` comes for a block that was never started"
            elif not delta.get("type") or not blocks[index].endswith(block):
                yield f"a `{delta['type'] if field else 'delta'}` does not match the type of its block, and is ignored"
            elif field and (len(delta) != 2 or field not in delta):
                strays = (other for other, _ in _DELTAS.values() if other != field and delta.get(other))
                yield from (f"a `{other}` comes inside a `{delta['type']}`, where it is ignored" for other in strays)
                yield from [f"a `{delta['type']}` lacks its `{field}`"] * (field not in delta)
        elif kind == "message_start":
            yield from ["a second `message_start` comes"] * started
            started, blocks = (
                True,
                [str(one.get("type")) for one in dicts(as_dict(event.get("message")).get("content"))],
            )
        elif not started and kind not in ("ping", "error"):
            yield "the stream does not open with `message_start`"
        elif kind == "content_block_start":
            yield from ["the blocks' indexes do not count up from 0"] * (index != len(blocks))
            blocks.append(str(as_dict(event.get("content_block")).get("type")))
            unclosed += 1
        elif kind == "content_block_stop":
            if type(index) is not int or not 0 <= index < len(blocks):
                yield "a `content_block_stop` comes for a block that was never started"
            unclosed -= 1
        elif kind == "message_delta":
            yield from ["`message_delta` lacks its `usage`"] * (type(event.get("usage")) is not dict)
        elif kind == "message_stop" and unclosed > 0:
            yield "a block has no `content_block_stop`"


def _chat_breaches(events: list[dict[str, Any]]) -> Iterator[str]:
    calls: dict[Any, int] = {}  # how many each choice has begun
    ended: set[int] = set()
    for chunk in events:
        if type(chunk.get("choices")) is not list and not chunk.get("error"):
            yield "a chunk lacks its list of `choices`"
        for choice in dicts(chunk.get("choices")):
            if type(choice.get("index")) is not int or type(delta := choice.get("delta")) is not dict:
                yield "a chunk's choice lacks its `index` or its `delta`"
                continue
            if choice["index"] in ended and (delta.get("content") or delta.get("tool_calls")):
                yield "content comes after its choice's `finish_reason`"
            if choice.get("finish_reason"):
                ended.add(choice["index"])
            for call in dicts(delta.get("tool_calls")):
                index, begun = call.get("index"), calls.get(choice["index"], 0)
                if type(index) is not int or not 0 <= index <= begun:
                    yield "the tool calls' indexes do not count up from 0"
                else:
                    calls[choice["index"]] = max(begun, index + 1)


def _responses_breaches(events: list[dict[str, Any]]) -> Iterator[str]:
    if events[0].get("type") not in ("response.created", "error"):
        yield "the stream does not open with `response.created`"
    parts: dict[str, int] = {}  # by output index, how many its item has
    pieces: dict[str, list[str]] = {kind: [] for kind in _GROWN.values()}
    first_id = as_dict(events[0].get("response")).get("id")
    for event in events:
        kind, at = str(event.get("type")), str(event.get("output_index"))
        if kind == "response.output_item.added":
            yield from ["two items share an `output_index`"] * (at in parts)
            parts[at] = len(dicts(as_dict(event.get("item")).get("content")))
        elif kind in _GROWN or kind == "response.content_part.added":
            if at not in parts:
                yield f"a `{kind}` comes before its `response.output_item.added`"
            elif kind not in _GROWN:
                parts[at] += 1
            elif _GROWN[kind] == "message" and event.get("content_index") not in range(parts[at]):
                yield f"a `{kind}` comes before its `response.content_part.added`"
            if kind in _GROWN:
                pieces[_GROWN[kind]].append(str(event.get("delta")))
        elif kind in ("response.completed", "response.incomplete"):
            response = as_dict(event.get("response"))
            yield from ["the response's `id` changes on the way"] * (first_id not in (None, response.get("id")))
            items = dicts(response.get("output"))
            whole = {
                "message": [
                    part.get("text") for i in items if i.get("type") == "message" for part in dicts(i.get("content"))
                ],
                "function_call": [item.get("arguments") for item in items if item.get("type") == "function_call"],
            }
            for item_type, texts in whole.items():
                # Parallel calls may take turns, so the characters are compared and not their order.
                grown, final = "".join(pieces[item_type]), "".join(str(text or "") for text in texts)
                if (
                    grown
                    and items
                    and grown != final
                    and sorted("".join(grown.split())) != sorted("".join(final.split()))
                ):
                    yield f"the deltas of a `{item_type}` do not add up to what the last event holds"


_BREACHES: dict[str, Callable[[list[dict[str, Any]]], Iterator[str]]] = {
    "messages": _messages_breaches,
    "chat": _chat_breaches,
    "responses": _responses_breaches,
}


def _events(text: str) -> tuple[list[Event], bool, list[str]]:
    """Return the JSON events with their end offsets, whether the [DONE] sentinel came, and the framing's breaches."""
    # Both replacements keep the offsets. str.splitlines would also split on U+2028 inside JSON strings.
    lines = text.replace("\r\n", " \n").replace("\r", "\n").split("\n")
    lines[0] = lines[0].replace("\ufeff", "", 1)
    offset = len(text) - sum(map(len, lines)) - len(lines) + 1
    events: list[Event] = []
    pending: list[str] = []
    breaches: list[str] = []
    name, done, end = "", False, 0
    for line in [*lines, ""]:
        offset += len(line) + 1
        value = None
        if line.startswith("data:"):
            end = offset - 1 - line.endswith(" ")
            if line[5:].strip() == "[DONE]":
                done = True
            elif pending or (value := _parse(line[5:])) is None:
                pending.append(line[5:])  # one event's JSON may span several data lines
        elif line.startswith("event:"):
            name = line[6:].strip()
        elif pending and not line.strip():
            data, pending = "\n".join(pending), []
            value = _parse(data)
            if name == "error" and value is None:
                value = {"type": "error"}
            elif value is None and data.strip() and name != "ping":
                breaches.append("a `data:` line is not JSON")
        if isinstance(value, dict):
            if name == "error" or name.startswith(("message_", "content_block_", "response.")):
                value.setdefault("type", name)
            elif not name and str(value.get("type")).startswith(("message_", "content_block_")):
                breaches.append("events have no `event:` line, and are ignored")
            events.append((value, end))
            name = ""
    return events, done, breaches


def _parse(text: str) -> Any:
    """Parse JSON, or give None."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:  # JavaScript gateways can split an emoji's two \u escapes between events, which orjson refuses
            return json.loads(text, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            return None


def _storable(body: dict[str, Any]) -> dict[str, Any]:
    """Join split surrogate pairs, so that the body can be stored as UTF-8; one that cannot be is empty."""
    try:
        orjson.dumps(body)
    except orjson.JSONEncodeError:
        text = json.dumps(body, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        try:
            body = orjson.loads(text)
            orjson.dumps(body)
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):
            return {}
    return body
