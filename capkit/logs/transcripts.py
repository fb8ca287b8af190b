"""Claude Code's transcripts. A call has a line for each block of its answer, and a fork copies earlier lines."""

from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import islice
from math import nan
from typing import Annotated, Any, Literal

import msgspec
import orjson
from msgspec import Meta, Raw, Struct, field

from capkit.apis.usage import MAX_TOKENS
from capkit.apis.values import Body, as_dict, dicts
from capkit.logs.counts import read_counters
from capkit.logs.entry import NOT_REBUILT, Alike, Entry, Located, pack_alike

_CHAT_LINES = ("user", "assistant", "attachment", "system", "progress")
_REQUEST_LINES = ("api-request", "api-request-shape", "api-request-blob")
_NO_MODEL = "<synthetic>"  # on a notice that Claude Code wrote itself
_NO_CONTENT = Raw(b"[]")

_Count = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class _Lifetimes(Struct, gc=False, forbid_unknown_fields=True):
    ephemeral_5m_input_tokens: _Count = 0
    ephemeral_1h_input_tokens: _Count = 0


class _Searches(Struct, frozen=True, gc=False):
    web_search_requests: _Count = 0
    web_fetch_requests: _Count = 0


class _Pass(Struct, gc=False):
    type: Literal["message"]  # any other is billed on top of the counts


class _Details(Struct, gc=False):
    """Parts of a count, which change no price."""


class _Usage(Struct, gc=False, forbid_unknown_fields=True):
    """The usual usage. A line with any other is read as plain JSON."""

    input_tokens: _Count
    output_tokens: _Count
    cache_read_input_tokens: _Count
    cache_creation_input_tokens: _Count
    cache_creation: _Lifetimes | None = None
    server_tool_use: _Searches | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    iterations: tuple[_Pass, ...] | None = None
    output_tokens_details: _Details | None = None
    fallback_credit: None = None


class _Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    usage: _Usage | None = None
    content: Raw = _NO_CONTENT


class _Line(Struct, gc=False, rename="camel"):
    type: str
    session_id: str | None = None
    timestamp: Annotated[datetime, Meta(tz=True)] | None = None
    message: _Message | None = None
    is_sidechain: bool | None = None
    agent_id: str | None = None
    request_id: str | None = None
    request_ref: str | None = None
    request_session_id: str | None = None  # on a fork's copy
    number: int = field(default=0, name="capkit line")
    plain: Any = field(default=None, name="capkit plain")  # the line itself, where it was read as plain JSON


_decode = msgspec.json.Decoder(_Line).decode


class Taken(Struct):
    """Lines that a transcript read for itself, and the number and text of those that it left."""

    left: list[tuple[int, bytes | bytearray]]


class Transcript:
    """The calls in one file. Each is held for a while, since more of its lines may follow."""

    def __init__(self, name: str) -> None:
        self.answers: dict[str, _Line] = {}  # by message id
        self._name = name
        self._sessions: set[str | None] = set()
        self._requests = _Requests()

    def take(self, first: int, lines: list[bytes | bytearray]) -> Taken | None:
        """Read a batch of lines by their types, which is several times quicker. None if any is unusual."""
        if first > 1 and not self._sessions:
            return None
        taken = Taken([])
        try:
            decoded = list(map(_decode, lines))
        except (ValueError, RecursionError):
            return None
        for number, line in enumerate(decoded, first):
            if line.type not in _CHAT_LINES or not line.session_id:
                taken.left.append((number, lines[number - first]))
                continue
            self._sessions.add(line.session_id)
            if line.type == "assistant" and (message := line.message) and message.usage:
                line.number = number
                self._add(line, message)
        return taken if self._sessions else None

    def read(self, number: int, value: Body) -> bool:
        """Read a line, and say whether it is a transcript's."""
        kind, session, message = value["type"], _text(value.get("sessionId")), as_dict(value.get("message"))
        is_printed = "session_id" in value and not session  # `claude -p` prints such lines, with part of the usage
        is_answer = kind == "assistant" and isinstance(message.get("usage"), dict) and not is_printed
        is_own = kind in _REQUEST_LINES or (kind in _CHAT_LINES and ("parentUuid" in value or "role" in message))
        if not (is_answer or (session and (is_own or session in self._sessions))):
            return False
        self._sessions.add(session)
        if kind in _REQUEST_LINES:
            self._requests.add(value)
        elif is_answer:
            line = _Line(kind, session, None, None, bool(value.get("isSidechain")), number=number, plain=value)
            line.agent_id, line.request_id, line.request_ref, line.request_session_id = (
                _text(value.get(name)) for name in ("agentId", "requestId", "requestRef", "requestSessionId")
            )
            content = message.pop("content", None)
            line.message = _Message(_text(message.get("id")), _text(message.get("model")))
            if line.request_ref:
                line.message.content = Raw(msgspec.json.encode(content))
            self._add(line, line.message)
        return True

    def _add(self, line: _Line, message: _Message) -> None:
        if message.model == _NO_MODEL:
            return
        if line.request_ref:
            self._requests.answers.setdefault(line.request_ref, {})[bytes(message.content)] = None
        message.content = _NO_CONTENT  # it would keep the whole line in memory
        first = self.answers.setdefault(message.id or line.request_id or f"{self._name} {line.number}", line)
        # A line that was written while the answer streamed has only the output so far.
        if first is not line and _output_tokens(line) > _output_tokens(first):
            first.message = message
            if line.plain or first.plain:
                first.plain = (first.plain or {}) | {"message": _logged_message(line)}

    def entries(self, is_new: Callable[[Any, str], bool], copies: list[Located], held: int = 0) -> Iterator[Located]:
        """Hand over the calls that are new, except for the last `held`.

        A fork's copies lack their requests, so they wait in `copies` for the originals.
        """
        answers, count = iter(self.answers.items()), len(self.answers) - held
        alike: dict[tuple[Any, ...], Alike] = {}
        firsts, recorded = [], self._requests.lines
        for name, line in islice(answers, count):
            has_request = line.request_ref in recorded
            if line.request_session_id or (line.request_ref and recorded and not has_request):
                copies.append(self._located(name, line))
                continue
            message = line.message
            usage = message and message.usage
            if has_request or line.plain or not (message and usage and line.timestamp):
                yield self._located(name, line)
                continue
            read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
            split, input_tokens = usage.cache_creation, usage.input_tokens + read + written
            long = split.ephemeral_1h_input_tokens if split else nan
            is_alone = line.is_sidechain and not line.agent_id
            if is_alone or (split and split.ephemeral_5m_input_tokens + long != written):
                yield self._located(name, line)
            elif is_new((line.request_id or name, input_tokens), self._name):
                tier = (usage.service_tier, usage.speed, usage.inference_geo, usage.server_tool_use)
                kind = (line.session_id, line.agent_id, line.is_sidechain, message.model, tier)
                if others := alike.get(kind):
                    others.ids.append(name)
                    time_s = line.timestamp.timestamp()
                    others.numbers += pack_alike(time_s, input_tokens, read, written, long, usage.output_tokens)
                else:
                    firsts.append(located := self._located(name, line))
                    located[2].key = None
                    located[2].alike = alike[kind] = Alike([], bytearray())
        self.answers = dict(answers)
        yield from firsts

    def _located(self, name: str, line: _Line) -> tuple[str, Body, Entry]:
        usage, doubt = read_counters(message := _logged_message(line))
        # Subagents run side by side, so without an id there is no telling whose turn a call is.
        thread = line.agent_id or (None if line.is_sidechain else "main")
        entry = Entry(
            id=message.get("id"),
            api="messages",
            model=message.get("model"),
            time=line.timestamp.timestamp() if line.timestamp else as_dict(line.plain).get("timestamp"),
            workload="claude-code-subagents" if line.is_sidechain else "claude-code",
            conversation=thread and f"{line.session_id or self._name} {thread}",
            usage=usage,
            doubt=doubt,
            key=(line.request_id or name, usage.input_tokens),
        )
        if sent := self._requests.lines.get(line.request_ref):
            entry.time, entry.request = sent.get("timestamp") or entry.time, self._requests.body(sent)
            entry.problem = None if entry.request else NOT_REBUILT
        return f"{self._name}, line {line.number}", line.plain or {}, entry


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _logged_message(line: _Line) -> Body:
    if line.plain:
        return as_dict(line.plain["message"])
    message = line.message or _Message()
    return {"type": "message", "id": message.id, "model": message.model, "usage": msgspec.to_builtins(message.usage)}


def _output_tokens(line: _Line) -> int:
    if line.message and line.message.usage:
        return line.message.usage.output_tokens
    count = line.plain["message"]["usage"].get("output_tokens")
    return count if isinstance(count, int) else 0


class _Requests:
    """The requests that newer versions record: each is the start of an earlier one, and the hashes of more messages."""

    def __init__(self) -> None:
        self.lines: dict[Any, Body] = {}  # by id
        self.answers: dict[str, dict[bytes, None]] = {}  # by request: each line's content, once
        self._shapes: dict[str, Any] = {}
        self._messages: dict[str, Any] = {}  # by hash
        self._hashes: dict[Any, tuple[str, ...] | None] = {}  # of each request's messages
        self._answered: dict[tuple[str, ...], str] = {}  # the latest request with those messages

    def add(self, line: Body) -> None:
        """Note a request, a system prompt with its tools, or a message."""
        if line["type"] == "api-request-shape":
            self._shapes[str(line.get("shapeHash"))] = line.get("shape")
        elif line["type"] == "api-request-blob":
            self._messages[str(line.get("hash"))] = line.get("message")
        else:
            name, keep, tail = str(line.get("id")), line.get("keep"), line.get("tail")
            base = self._hashes.get(str(line.get("base"))) or ()
            is_known = isinstance(keep, int) and 0 <= keep <= len(base) and isinstance(tail, list)
            self._hashes[name] = (*base[:keep], *map(str, tail or ())) if is_known else None
            self.lines[name] = line

    def body(self, line: Body) -> Body | None:
        """A request as it was sent, or None if any part is missing. Ask in the order of the calls."""
        hashes, shape = self._hashes[str(line.get("id"))], self._shapes.get(str(line.get("shapeHash")))
        if not hashes:
            return None
        self._answered[hashes] = str(line.get("id"))
        # With a thread the provider holds part of the prompt, and with an echo the tools' inputs are not as logged.
        is_whole = as_dict(line.get("thread")).get("type", "none") == "none" and not line.get("echoWireToolInputs")
        if not (self._find_answers(hashes) and is_whole and isinstance(shape, dict) and line.get("params")):
            return None
        body = as_dict(line["params"]) | shape | {"messages": [self._messages[one] for one in hashes], "stream": True}
        try:
            for marker in dicts(line.get("cacheControl")):
                body = _marked(body, marker["path"], marker["value"])
        except (LookupError, TypeError):
            return None
        return body

    def _find_answers(self, hashes: tuple[str, ...]) -> bool:
        """An answer is not stored again as a message. It follows the request that it answers, or else is a copy."""
        missing = [at for at, one in enumerate(hashes) if one not in self._messages]
        asked_by = {at: self._answered.get(hashes[:at]) for at in missing}
        if copied_at := [at for at in missing if asked_by[at] is None]:
            copied = [name for name in self.answers if name not in self.lines]
            if len(copied) != len(copied_at):
                return False
            asked_by |= dict(zip(copied_at, copied, strict=True))
        for at, name in asked_by.items():
            blocks = [block for content in self.answers.get(str(name), ()) for block in dicts(_loaded(content))]
            after = as_dict(self._messages.get(hashes[at + 1])) if at + 1 < len(hashes) else {}
            called = {str(block.get("id")) for block in blocks if block.get("type") == "tool_use"}
            returned = {str(block["tool_use_id"]) for block in dicts(after.get("content")) if "tool_use_id" in block}
            if not (blocks and after) or called != returned:
                return False
            self._messages[hashes[at]] = {"role": "assistant", "content": blocks}
        return True


def _loaded(content: bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return None


def _marked(holder: Any, path: list[Any], marker: Any) -> Any:
    """A copy with a marker at the end of a path. Whatever is not on the path is shared."""
    if not path:
        return holder | {"cache_control": marker}
    copy = list(holder) if isinstance(holder, list) else {**holder}
    copy[path[0]] = _marked(holder[path[0]], path[1:], marker)
    return copy
