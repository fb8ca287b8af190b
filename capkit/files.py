"""Read JSON as people save it, and write files so that a crash leaves the old one whole."""

import codecs
import csv
import io
import json
import math
import os
import re
import secrets
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache, partial
from hashlib import file_digest
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import orjson

from capkit.errors import CapkitError

StrPath = str | os.PathLike[str]
Stored = TypeVar("Stored")
OnLine = Callable[[int], None]
Take = Callable[[int, list[bytes | bytearray]], Any]  # given the number of a batch's first line, and its lines

FORMAT = 1
STANDARD_INPUT = "-"
MAX_LINE_BYTES = 64 * 2**20  # twice the largest request that Anthropic accepts
MAX_DOCUMENT_BYTES = 512 * 2**20  # a JSON array or a HAR file is parsed whole
MAX_BLANK_LINES = 2_000_000  # in a row; more than a spreadsheet has
MAX_NESTING = 128
MAX_HEADER_LINE = 50
SEPARATORS = ",;\t|"
OWNER_ONLY = 0o600  # the mode of a file that holds prompts or answers
_STEP_BYTES = 2**16  # a document is read in steps, so that an oversized one is held only once
_ORJSON_NESTING = 254

_EXPORT = 'Export its rows as JSON Lines, or as "CSV UTF-8" if they are tasks, results or times.'
_UNPACK = "Unpack it, and name what it holds."
_AS_TEXT = "Name a file of JSON, CSV or TOML text."
_ZIP = "a zip archive"
# How each format starts, what it is and the remedy. The first match counts.
_OTHER_FORMATS = (
    (rb"(?=PK).{0,4000}PK\x03\x04.{26}(word|ppt)/", "an Office document", _AS_TEXT),
    (rb"PK\x03\x04.{26}(\[Content_Types]|_rels/|docProps/|xl/|mimetype.*spreadsheet)", "a workbook", _EXPORT),
    (rb"\xd0\xcf\x11\xe0", "a workbook or another Office document", _EXPORT),
    (rb"PK(\x03\x04|\x05\x06)", _ZIP, _UNPACK),
    (rb".{257}ustar[ \0]", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7-Zip or RAR archive", _UNPACK),
    (rb"PAR1[\0-\x1f]", "a Parquet file", _EXPORT),
    (rb"ARROW1\0|Obj\x01", "an Arrow or Avro file", _EXPORT),
    (rb"SQLite format 3\0", "an SQLite database", _EXPORT),
    (rb".{8}DUCK[^ -~]", "a DuckDB database", _EXPORT),
    (rb"%PDF-", "a PDF", _AS_TEXT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a", "an image", _AS_TEXT),
    (rb"\d+:\d+:[a-z_]+;", "a mitmproxy flow file", "Convert it: mitmdump -nr FILE --set hardump=calls.har"),
    (rb"(---\s+)?(http_)?interactions:\s", "a VCR cassette", "Run the calls under `capkit record` to make a log."),
    (rb"(\0...)?\n.{1,8}\n.{0,999}\n\x0cservice\.name\x12", "OTLP in protobuf", "Set the exporter's format to json."),
)
_BINARY_FIRST_LINE = re.compile(r"(?!PK|[{\[]).*[\0-\x08]")

_JSON_START = re.compile(rb'\s*([{"]|\[\s*([\[{"\]]|$|(-?[\d.]+|null|NaN)\s*(,|$)))')
_POSSIBLE_END = re.compile(rb"\n(?<![,:\[{]\n)(?<![,:\[{]\r\n)[ \t]*+[^,:\]}]")
# CloudWatch puts a time before each entry, and `aws logs tail` the stream's name too.
_STAMP = re.compile(rb'(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)?)[ \t]+(?:[^\s{]+[ \t]+)?(?=\{")')
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1e]*")
_PYTHON_JSON = json.JSONDecoder(parse_constant=lambda name: None)
_pipe_copies: dict[object, IO[bytes]] = {}


class UnreadableError(CapkitError):
    """A file that is not JSON or text. Among several logs it is skipped, and named with the `reason`."""

    def __init__(self, path: StrPath, problem: str, line: int | None = None) -> None:
        super().__init__(f"{path}, line {line}: {problem}" if line else f"{path}: {problem}")
        self.reason = f"{problem.partition('. ')[0]} at line {line}" if line else problem.rstrip(".")


_Part = tuple[int, Any] | UnreadableError  # a value and its line, or why some lines were skipped


@contextmanager
def open_bytes(path: StrPath, *, once: bool = False, allow_zip: bool = True) -> Iterator[io.BufferedReader]:
    """Open a file or `-` as UTF-8, however it is compressed and encoded. Bytes that are not UTF-8 pass as they are.

    Other formats are refused by name, but a reader that opens archives itself may `allow_zip`.
    A pipe is copied to a temporary file so that it can be opened again, unless it is needed only `once`.
    """
    with _open_raw(path, once) as file:
        # Plain JSON and TOML need no converting, and `capkit check` need not wait for the decompressors to load.
        if re.match(rb"[{\[#][^\0]", file.peek(2)):
            yield file
        else:
            with _as_file(_utf8_chunks(file, path, allow_zip)) as converted:
                yield converted


def _open_raw(path: StrPath, once: bool = False) -> io.BufferedReader:
    is_stdin = str(path) == STANDARD_INPUT
    pipe = sys.stdin if is_stdin else str(path) if not os.path.isfile(path) and Path(path).is_fifo() else None
    if pipe not in _pipe_copies:
        file = _as_file(_chunks(sys.stdin.buffer)) if is_stdin else _open_path(path)
        if once or not pipe:
            return file
        from tempfile import TemporaryFile

        with file:
            _pipe_copies[pipe] = TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
            _pipe_copies[pipe].writelines(_chunks(file))
    _pipe_copies[pipe].seek(0)
    return _as_file(_chunks(_pipe_copies[pipe]))


def _open_path(path: StrPath) -> io.BufferedReader:
    try:
        return io.BufferedReader(io.FileIO(path), _STEP_BYTES)
    except FileNotFoundError:
        raise CapkitError(f"{path}: no such file. Paths are relative to the folder that you run from.") from None
    except OSError as error:
        raise UnreadableError(path, f"cannot be read ({error.strerror}). Name a file that you may read.") from None


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, _STEP_BYTES), b"")


class _Chunked(io.RawIOBase):
    """A stream of bytes that come from an iterator."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


def _as_file(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Chunked(chunks), _STEP_BYTES)


def _utf8_chunks(file: IO[bytes], path: StrPath, allow_zip: bool) -> Iterator[bytes]:
    chunks = _unpacked_chunks(file, path)
    head = next(chunks, b"")
    for start, kind, remedy in _OTHER_FORMATS:
        if re.match(start, head, re.DOTALL) and not (allow_zip and kind == _ZIP):
            raise UnreadableError(path, f"{kind}, which capkit does not read. {remedy}")
    encoding = json.detect_encoding(head)
    if _BINARY_FIRST_LINE.match(head[:1000].decode(encoding, "replace")):
        raise UnreadableError(path, f"binary data, which capkit does not read. {_AS_TEXT}")
    try:
        for text in codecs.iterdecode(chain([head], chunks), encoding, "surrogateescape"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError:
        raise UnreadableError(path, f"not whole {encoding.upper()} text. Copy or export the file again.") from None


def _unpacked_chunks(file: IO[bytes], path: StrPath) -> Iterator[bytes]:
    from xopen import xopen

    try:
        # Given no name, xopen goes by the content: a browser unpacks a download and still calls it .gz.
        with xopen(_as_file(_chunks(file)), "rb", threads=0) as unpacked:
            yield from _chunks(unpacked)
    except Exception:  # each decompressor has errors of its own
        raise CapkitError(f"{path}: the data is cut short or damaged. Copy or export the file again.") from None


def json_rows(
    path: StrPath, on_broken: OnLine | None = None, on_text: OnLine | None = None
) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each JSON value in a file, or (position, item) if it holds one array.

    Values that share a line count as a line each, so no number comes twice.

    What is not JSON is an error, unless `on_broken` is there to be told its line. `on_text` takes the lines that are
    plain text. A file with no JSON in it at all is always an error.
    """
    with open_bytes(path, allow_zip=False) as file:
        yield from json_rows_in(file, path, on_broken, on_text)


def json_rows_in(
    file: IO[bytes], path: StrPath, on_broken: OnLine | None, on_text: OnLine | None, take: Take | None = None
) -> Iterator[tuple[int, Any]]:
    """The same for a file that is open. What `take` makes of a batch of lines, unless it is None, stands for them."""
    values = _numbered(_parts(file, path, on_broken, on_text or on_broken, take))
    first = list(islice(values, 1))
    if first and isinstance(first[0][1], list):
        first += islice(values, 1)
        if len(first) == 1:
            return enumerate(first[0][1], 1)
    return chain(first, values)


def _numbered(parts: Iterator[_Part]) -> Iterator[tuple[int, Any]]:
    """The values, under rising numbers. If there is none, the first thing skipped is the error."""
    number, refusal = 0, None
    for part in parts:
        if isinstance(part, tuple):
            number = part[0] if part[0] > number else number + 1
            yield number, part[1]
        else:
            refusal = refusal or part
    if refusal and not number:
        raise refusal


def _parts(
    file: IO[bytes], path: StrPath, on_broken: OnLine | None, on_text: OnLine | None, take: Take | None
) -> Iterator[_Part]:
    """Read line by line. A value that is not one line of strict JSON is gathered into a block, and read as it ends."""
    block, start, filled, ending = bytearray(), 0, 0, b""
    limit_bytes = MAX_DOCUMENT_BYTES  # only the first value may be a whole document on one line
    for first, lines in _batches(file, path):
        _check_size(block, path, start, MAX_DOCUMENT_BYTES)
        if take and not block and len(lines[0]) <= MAX_LINE_BYTES and (taken := take(first, lines)) is not None:
            limit_bytes, filled = MAX_LINE_BYTES, first + len(lines) - 1
            yield first, taken
            continue
        # Most batches of a long document lie wholly inside it, which one search shows.
        if block and _continues(ending, lines[0]) and not _POSSIBLE_END.search(data := b"".join(lines)):
            block += data
            ending = data.rstrip()[-1:] or ending
            continue
        for number, line in enumerate(lines, first):
            if block:
                if _continues(ending, line):
                    block += line
                    ending = bytes(line.rstrip()[-1:]) or ending
                    continue
                yield from _read_block(block, path, start, on_broken, on_text)
                block.clear()
            if len(line) > limit_bytes:
                _check_size(line, path, number, limit_bytes)
            try:
                value = orjson.loads(line)
            except orjson.JSONDecodeError:
                line = line.removeprefix(BOM_UTF8)  # files joined with `cat` carry a mark at the start of each part
                if _JSON_START.match(line):
                    block += line
                    start, ending, limit_bytes = number, bytes(line.rstrip()[-1:]), MAX_LINE_BYTES
                elif line.strip():
                    yield from _read_block(line, path, number, on_broken, on_text)
                elif number - filled > MAX_BLANK_LINES:
                    problem = f"over {MAX_BLANK_LINES:,} blank lines in a row"
                    raise CapkitError(f"{path}, line {number}: {problem}. Remove them.") from None
                else:
                    continue
            else:
                limit_bytes = MAX_LINE_BYTES
                yield number, value
            filled = number
    if block:
        yield from _read_block(block, path, start, on_broken, on_text)


def _continues(ending: bytes, line: bytes | bytearray) -> bool:
    """Inside a JSON value, a line can break only after one of ,:[{ or before one of ,:]}. A blank ends nothing."""
    return ending in b",:[{" or line.lstrip()[:1] in b",:]}"


def _batches(file: IO[bytes], path: StrPath) -> Iterator[tuple[int, list[bytes | bytearray]]]:
    """Whole lines, and the number of the first. They are split as bytes, so U+2028 inside a string ends nothing."""
    number, begun = 1, bytearray()
    for chunk in _chunks(file):
        lines: list[bytes | bytearray] = [*io.BytesIO(chunk)]
        begun += lines[0]
        _check_size(begun, path, number, MAX_DOCUMENT_BYTES)
        if begun.endswith(b"\n"):
            lines[0] = begun
            begun = bytearray(b"" if chunk.endswith(b"\n") else lines.pop())
            yield number, lines
            number += len(lines)
    if begun:
        yield number, [begun]


def _read_block(
    block: bytes | bytearray, path: StrPath, line: int, on_broken: OnLine | None, on_text: OnLine | None
) -> Iterator[_Part]:
    """The values in some lines, and the error of each part that a listener agreed to skip."""
    _check_size(block, path, line, MAX_DOCUMENT_BYTES)
    # A line with an object after other text may be a call, so it is broken rather than plain text.
    if not _JSON_START.match(block) and b'{"' not in block:
        if on_text is None:
            raise _not_json(path, line, "it is plain text")
        on_text(line)
        yield UnreadableError(path, "plain text, with no JSON or table of calls in it. Export the calls as JSON.")
        return
    try:
        if on_text and (stamp := _STAMP.match(block)):
            values = [
                (offset, {"@timestamp": stamp[1].decode(), "@message": value})
                for offset, value in loose_values(block[stamp.end() :])
            ]
        else:
            values = loose_values(block)
    except json.JSONDecodeError as problem:
        cause = problem.msg if _JSON_START.match(block) else "other text stands before it"
        error = _not_json(path, line + min(problem.lineno - 1, block.rstrip().count(b"\n")), cause)
        # A broken array is a whole export, and not one entry to skip.
        if on_broken is None or re.match(rb"\s*\[\s*\{.*\n.", block):
            raise error from None
    else:
        yield from ((line + offset, value) for offset, value in values)
        return
    # An entry that was cut after a comma runs on into the whole ones that follow it.
    parts = re.split(rb"(?<=\n)(?=\{)", block)
    if len(parts) == 1:
        on_broken(line)
        yield error
        return
    for part in parts:
        yield from _read_block(part, path, line, on_broken, on_text)
        line += part.count(b"\n")


def loose_values(data: bytes | bytearray) -> list[tuple[int, Any]]:
    """JSON values one after another, each with the lines before it. NaN and Infinity are null.

    Raises json.JSONDecodeError.
    """
    try:
        return [(0, orjson.loads(data))]
    except orjson.JSONDecodeError:
        pass
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        before = data[: error.start].decode()
        raise json.JSONDecodeError("it is not UTF-8", before, len(before)) from None
    values, lines, start, end = [], 0, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        lines, start = lines + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = _PYTHON_JSON.raw_decode(text, start)
            # Python accepts more than can be written again, such as half a surrogate pair.
            values.append((lines, orjson.loads(json.dumps(value))))
        except RecursionError:
            raise json.JSONDecodeError("it is nested too deeply", text, start) from None
        except ValueError as error:
            if type(error) is json.JSONDecodeError:
                raise
            raise json.JSONDecodeError("it holds a number or a character out of range", text, start) from None
    return values


def _not_json(path: StrPath, line: int, problem: str) -> UnreadableError:
    return UnreadableError(path, f"not valid JSON ({problem}). Fix or remove that line, or name a file of JSON.", line)


def _check_size(data: bytes | bytearray, path: StrPath, line: int, limit_bytes: int) -> None:
    if len(data) > limit_bytes:
        raise CapkitError(
            f"{path}, line {line}: over the limit of {limit_bytes // 2**20} MB for one JSON value. "
            "Save the file as JSON Lines, one request a line, without the oversized ones."
        )


def read_json(path: StrPath) -> Any:
    """Read a file that holds one JSON value. NaN is refused, since as null it would switch a setting off."""
    with open_bytes(path, allow_zip=False) as file:
        data = file.read(MAX_DOCUMENT_BYTES + 1)
    _check_size(data, path, 1, MAX_DOCUMENT_BYTES)
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise _not_json(path, min(error.lineno, data.rstrip().count(b"\n") + 1), error.msg) from None


def possible_headers(lines: Iterable[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each way to read one of a table's first lines as its header: the line's number, the separator and the cells."""
    for number, line in enumerate(islice(lines, MAX_HEADER_LINE), 1):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            yield number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A heading or a key reduced to its letters and digits, so that `Task ID` matches `task_id`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def file_sha256(path: StrPath) -> str:
    """The hash by which a report names its input."""
    with _open_raw(path) as file:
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
    version = stored.get("format", FORMAT)
    if isinstance(version, int) and version > FORMAT:
        raise CapkitError(f"{path}: not in format {FORMAT}, the newest that this capkit reads. Upgrade capkit.")
    if version != FORMAT:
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
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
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
