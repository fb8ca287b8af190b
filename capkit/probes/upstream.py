"""What the recording upstream saw: stored without credentials, and matched with the client's calls."""

import io
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import orjson
import zstandard

from capkit.apis.answers import read_answer
from capkit.apis.asked import read_request
from capkit.apis.http import MASK, is_credential, replayable_headers
from capkit.apis.streams import read_stream
from capkit.apis.values import as_dict, parsed
from capkit.errors import CapkitError
from capkit.files import OWNER_ONLY
from capkit.probes.records import Upstream
from capkit.runs import Call

UPSTREAM = "upstream.jsonl.zst"
_STAMP = re.compile(rb"rcpt[0-9a-f]{16}")
_SCRIPT = b"SANDBOX:"
_RECENT = 2048  # answers; twice the most that can be in flight
_WINDOW_LOG = 24  # 16 MB, within which a repeated prefix is stored once


class Record(msgspec.Struct, frozen=True):
    """One exchange. `request` stays unparsed until it is needed."""

    stamp: str
    api: str
    headers: dict[str, str]
    status: int
    response: str
    request: msgspec.Raw
    of_sample: bool

    def read(self) -> Upstream:
        """Parse both sides."""
        arrived = read_request(self.api, as_dict(orjson.loads(bytes(self.request))), self.headers)
        return Upstream(arrived, self.status, _body(self.response))


def _body(response: str) -> Any:
    return as_dict(parsed(response)) or read_stream(response).body


def stamp_of(call: Call) -> str | None:
    """The stamp that the recording upstream put into this answer."""
    found = _STAMP.search(orjson.dumps(call.body))
    return found[0].decode() if found else None


class Recorder:
    """Stores exchanges as they happen, and remembers enough to tell its own answers from others."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._stamps: set[str] = set()
        self._recent: deque[str] = deque(maxlen=_RECENT)
        self.in_sample = False  # set once the probes are done
        self.error: OSError | None = None

    def add(self, exchange: Any) -> None:
        """Take an exchange from the sandbox provider, on its thread."""
        if exchange.api is None:
            return
        headers: dict[str, str] = {}
        for name, value in exchange.headers:
            headers[name.lower()] = f"{headers[name.lower()]},{value}" if name.lower() in headers else value
        # A key can travel under any name, so only the values that are known to be harmless are kept.
        headers = dict.fromkeys(headers, MASK) | replayable_headers(headers)
        request = msgspec.Raw(orjson.dumps(_masked(as_dict(parsed(exchange.raw.decode(errors="replace"))))))
        self._stamps.add(exchange.stamp)
        self._recent.append(exchange.response)
        record = Record(
            exchange.stamp, exchange.api, headers, exchange.status, exchange.response, request, self.in_sample
        )
        try:
            self._file.write(msgspec.json.encode(record) + b"\n")
        except OSError as error:
            self.error = error

    def issued(self, call: Call) -> bool:
        """Whether this very upstream stamped the answer."""
        return stamp_of(call) in self._stamps

    def could_have_made(self, call: Call) -> bool:
        """Whether the answer bears a stamp, however old, or is what is left of one without the part that bore it."""
        if stamp_of(call):
            return True
        answer, request = read_answer(call.body), call.row.request
        # The stamp goes only with the end of a stream that a script cut, or with a tool call that the gateway dropped.
        losable = _SCRIPT in orjson.dumps(request) or read_request(call.row.api, request).tools
        if not losable or answer.tool_calls or call.error:
            return False
        texts = (read_answer(_body(response)).text.strip() for response in reversed(self._recent.copy()))
        return any(text.startswith(answer.text.strip()) for text in texts)


def _masked(fields: dict[str, Any]) -> dict[str, Any]:
    """Blank credentials among a body's settings. Prompts and tools are in lists, and are left alone."""
    masked = dict(fields)
    for name, value in fields.items():
        if isinstance(value, dict) and name != "properties":
            masked[name] = _masked(value)
        elif isinstance(value, str) and is_credential(name.replace("_", "-")):
            masked[name] = MASK
    return masked


@contextmanager
def recording(folder: Path) -> Iterator[Recorder]:
    """Record into the folder, readable by its owner only."""
    settings = zstandard.ZstdCompressionParameters.from_level(1, window_log=_WINDOW_LOG, enable_ldm=True)
    try:
        with (
            open(folder / UPSTREAM, "wb", opener=partial(os.open, mode=OWNER_ONLY)) as file,
            zstandard.ZstdCompressor(compression_params=settings).stream_writer(file) as writer,
        ):
            recorder = Recorder(writer)
            yield recorder
            if recorder.error:
                raise recorder.error
    except OSError as error:
        raise CapkitError(f"{folder}: cannot be written ({error.strerror}). Free some space and run again.") from None


def records(folder: Path) -> Iterator[Record]:
    """Read the exchanges back, one at a time."""
    decode = msgspec.json.Decoder(Record).decode
    try:
        with open(folder / UPSTREAM, "rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as reader:
            yield from map(decode, io.BufferedReader(reader, 2**20))
    except (OSError, zstandard.ZstdError, msgspec.DecodeError):
        raise CapkitError(
            f"{folder / UPSTREAM} is missing or damaged. Copy the whole folder, or start a new run."
        ) from None


def by_stamp(calls: list[Call]) -> dict[str, Call]:
    """The call that each stamp was issued for. A later one with the same stamp got a stored answer."""
    found: dict[str, Call] = {}
    for call in sorted(calls, key=lambda call: call.started_s or 0):
        if stamp := stamp_of(call):
            found.setdefault(stamp, call)
    return found
