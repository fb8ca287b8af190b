"""Turn a server-sent event stream into the body that the same API returns unstreamed."""

import json
from typing import Any

import msgspec
import orjson

from capkit.apis import APIS
from capkit.apis.answers import is_error
from capkit.apis.api import Event
from capkit.apis.converse import unframed
from capkit.apis.values import dicts, joined
from capkit.errors import CapkitError


class Stream(msgspec.Struct, frozen=True):
    """An assembled stream. `content_ends` are the offsets at which events with text, thinking or tool input end."""

    body: dict[str, Any]
    error: bool
    finished: bool
    content_ends: list[int]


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
            events, done = [(unframed(chunk), len(text)) for chunk in dicts(whole)], False
        else:
            events, done = _events(text)
        api = next((api for event, _ in events for api in APIS.values() if api.is_event(event)), None)
        body, finished, content_ends = api.assemble(events) if api else ({}, False, [])
        body = joined(body)
        for event, _ in events:
            if event.get("error") or event.get("type") == "error":
                body["error"] = body.get("error") or event.get("error") or event
        body = _storable(body)
    except RecursionError:
        return Stream({}, False, False, [])
    return Stream(body, is_error(body), finished or bool(done and api and api.ends_with_done), content_ends)


def _events(text: str) -> tuple[list[Event], bool]:
    """Return the JSON events with their end offsets, and whether the [DONE] sentinel came."""
    # Both replacements keep the offsets. str.splitlines would also split on U+2028 inside JSON strings.
    lines = text.replace("\r\n", " \n").replace("\r", "\n").split("\n")
    lines[0] = lines[0].replace("\ufeff", "", 1)
    offset = len(text) - sum(map(len, lines)) - len(lines) + 1
    events: list[Event] = []
    pending: list[str] = []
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
            value, pending = _parse("\n".join(pending)), []
            if name == "error" and value is None:
                value = {"type": "error"}
        if isinstance(value, dict):
            if name == "error" or name.startswith(("message_", "content_block_", "response.")):
                value.setdefault("type", name)
            events.append((value, end))
            name = ""
    return events, done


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
