"""Read JSON as people save it, and write files so that a crash leaves the old one whole."""

import gzip
import math
import os
import secrets
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from hashlib import file_digest
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import msgspec
import orjson

from capkit.errors import CapkitError

StrPath = str | os.PathLike[str]
Stored = TypeVar("Stored")

FORMAT = 1
MAX_LINE_BYTES = 64 * 2**20  # twice the largest request that Anthropic accepts
MAX_DOCUMENT_BYTES = 512 * 2**20  # a JSON array or a HAR file is parsed whole
MAX_BLANK_LINES = 2_000_000  # in a row; more than a spreadsheet has
MAX_NESTING = 128
OWNER_ONLY = 0o600  # the mode of a file that holds prompts or answers
_STEP_BYTES = 2**20  # a document is read in steps, so that an oversized one is held only once
_ORJSON_NESTING = 254


@contextmanager
def open_bytes(path: StrPath) -> Iterator[IO[bytes]]:
    """Open a file, gzipped or not, turning what can go wrong while reading it into a clear error."""
    try:
        with open(path, "rb", buffering=2**20) as file:
            zipped = cast(BufferedReader, file).peek(2)[:2] == b"\x1f\x8b"
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
    except FileNotFoundError:
        raise CapkitError(f"{path}: no such file. Paths are relative to the folder that you run from.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise CapkitError(f"{path}: the gzip data is cut short or damaged. Copy or export the file again.") from None
    except (IsADirectoryError, PermissionError) as error:
        raise CapkitError(f"{path}: cannot be read ({error.strerror}). Name a file that you may read.") from None


def json_rows(path: StrPath, on_broken: Callable[[int], None] | None = None) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) from JSON Lines, or (position, value) from one JSON array or document.

    A line that cannot be read is an error, unless `on_broken` is there to be told its number.
    """
    with open_bytes(path) as file:
        lines = _filled_lines(file, path)
        number, first = next(lines, (0, b""))
        if not number:
            return
        head = bytearray(first)
        # Only the first line may be longer than the others, as a whole document can be on it.
        while not head.endswith(b"\n") and len(head) <= MAX_DOCUMENT_BYTES and (more := file.readline(_STEP_BYTES)):
            head += more
        if _opens_a_document(head):
            while len(head) <= MAX_DOCUMENT_BYTES and (more := file.read(_STEP_BYTES)):
                head += more
            value = _parse(head, path, number, MAX_DOCUMENT_BYTES)
            del head
            yield from enumerate(value, 1) if isinstance(value, list) else [(number, value)]
            return
        for at, line in chain([(number, head)], lines):
            try:
                value = _parse(line, path, at, MAX_DOCUMENT_BYTES if at == number else MAX_LINE_BYTES)
            except CapkitError:
                if on_broken is None or len(line) > MAX_LINE_BYTES:
                    raise
                on_broken(at)
            else:
                yield at, value


def _filled_lines(file: IO[bytes], path: StrPath) -> Iterator[tuple[int, bytes | bytearray]]:
    """Number the lines that are not blank. They are split as bytes, so U+2028 inside a string ends nothing."""
    blanks = 0
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), 1):
        # Files joined with `cat` carry a mark at the start of each part.
        if len(line) > MAX_LINE_BYTES or ((bare := line.removeprefix(BOM_UTF8)) and not bare.isspace()):
            blanks = 0
            yield number, line.removeprefix(BOM_UTF8)
        elif (blanks := blanks + 1) > MAX_BLANK_LINES:
            raise CapkitError(f"{path}, line {number}: over {MAX_BLANK_LINES:,} blank lines in a row. Remove them.")


def _opens_a_document(first_line: bytearray) -> bool:
    start, end = first_line[:_STEP_BYTES].lstrip(), first_line[-_STEP_BYTES:].rstrip()
    return start.startswith(b"[") or end.endswith((b"{", b"[", b","))


def _parse(data: bytes | bytearray, path: StrPath, first_line: int, limit_bytes: int) -> Any:
    if len(data) > limit_bytes:
        raise CapkitError(
            f"{path}, line {first_line}: over the limit of {limit_bytes // 2**20} MB for one JSON value. "
            "Save the file as JSON Lines, one request a line, without the oversized ones."
        )
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        line = first_line + min(error.lineno - 1, data.rstrip().count(b"\n"))
        raise CapkitError(
            f"{path}, line {line}: not valid JSON ({error.msg}). "
            "Fix or remove that line. The file must be UTF-8, with one JSON object a line or one JSON array."
        ) from None


def read_json(path: StrPath) -> Any:
    """Read a file that holds one JSON value."""
    with open_bytes(path) as file:
        return _parse(file.read(MAX_DOCUMENT_BYTES + 1).removeprefix(BOM_UTF8), path, 1, MAX_DOCUMENT_BYTES)


def file_sha256(path: StrPath) -> str:
    """The hash by which a report names its input."""
    with open(path, "rb") as file:
        return file_digest(file, "sha256").hexdigest()


def too_deep(value: Any) -> bool:
    """Whether parsed JSON nests more than MAX_NESTING levels."""
    # Padding the value up to orjson's own limit lets C do the walk.
    for _ in range(_ORJSON_NESTING - MAX_NESTING):
        value = [value]
    try:
        orjson.dumps(value)
    except orjson.JSONEncodeError:
        return True
    return False


@contextmanager
def replacing(path: StrPath, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is completely written."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise CapkitError(f"{path}: cannot be written ({error.strerror}). Free space or name another place.") from None
    finally:
        if draft.exists():
            draft.unlink()


def write_text(path: StrPath, text: str, mode: int = 0o666) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path, mode) as file:
        file.write(text.encode())


def write_json(path: StrPath, value: Any, mode: int = 0o666) -> None:
    """Write indented JSON atomically. NaN becomes null."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
    write_text(path, orjson.dumps(value, option=options).decode(), mode)


def check_format(stored: Any, path: StrPath) -> None:
    """Refuse a stored file that a newer capkit wrote. A file with no `format` is format 1."""
    if not isinstance(stored, dict):
        raise CapkitError(f"{path}: expected a JSON object. Name a file that capkit wrote.")
    found = stored.get("format", FORMAT)
    if isinstance(found, int) and found > FORMAT:
        raise CapkitError(f"{path}: not in format {FORMAT}, the newest that this capkit reads. Upgrade capkit.")
    if found != FORMAT:
        raise CapkitError(f'{path}: `format` must be a whole number without quotes. Write "format": {FORMAT}.')


def read_record(path: StrPath, kind: type[Stored], remedy: str = "Restore it, or start a new run.") -> Stored:
    """Read a JSON file that capkit wrote from a record."""
    stored = read_json(path)
    check_format(stored, path)
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise CapkitError(f"{path} is damaged ({error}). {remedy}") from None


def parse_time(value: Any) -> float:
    """Epoch seconds from ISO 8601 text (UTC if it names no zone) or an epoch number. Raises ValueError."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("not a time")
    try:
        number = float(value)
    except ValueError:
        moment = datetime.fromisoformat(str(value).strip().upper().removesuffix(" UTC").replace("/", "-"))
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if not math.isfinite(number):
        raise ValueError("not a time")
    # 1e11 seconds is the year 5138, so a larger number counts milli-, micro- or nanoseconds.
    while abs(number) >= 1e11:
        number /= 1000
    return number


def now_text() -> str:
    """The present moment as ISO 8601 text in UTC."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
