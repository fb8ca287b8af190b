"""Find the entries in logs, and recognise the format of each."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from capkit.apis.values import Body, as_dict, dicts
from capkit.errors import CapkitError
from capkit.files import OnLine, json_rows_in, open_bytes
from capkit.logs import exports
from capkit.logs.codex import Sessions, is_codex
from capkit.logs.entry import NOT_A_CALL, Entry, Located, inside, parsed
from capkit.logs.litellm import is_litellm, read_litellm
from capkit.logs.plain import read_plain
from capkit.logs.rows import csv_rows, find_header
from capkit.logs.sources import read_source
from capkit.logs.spans import exported_records, flat_record
from capkit.logs.transcripts import Taken, Transcript

BROKEN = "not valid JSON"
BROKEN_ROW = "a row with more or fewer cells than the header"
TEXT = "a line of plain text"
REPEATED = "the same call logged again"
HARMLESS = (NOT_A_CALL, REPEATED, TEXT)  # reasons for skipping an entry that leave no call uncounted

OnSkip = Callable[[str, str], None]

# Where an API's answer or an export holds its entries.
_PAGE_PATHS = (
    "data events logEvents requests result results runs child_runs spans observations "
    "trace/observations log/entries hits/hits"
)
_PAGES = [path.split("/") for path in _PAGE_PATHS.split()]
_PAGE_KEYS = frozenset(path[0] for path in _PAGES)
# Where a collector puts the entry that it was given. The first are ordinary names of fields too.
_USUAL_WRAPPERS, _WRAPPERS = ("message", "log", "textPayload", "body"), ("@message", "jsonPayload", "_source")
_MAX_WRAPPINGS = 16
_HELD_ANSWERS = 5_000  # of a transcript; this bounds the memory that a long one takes
_EARLIEST_S = 1e8  # 1973; a spreadsheet counts days, and is in the tens of thousands


class Reader:
    """Reads one log after another. Formats are recognised entry by entry, so that they can be mixed.

    Lines of text are skipped, and so are broken entries unless `strict`. With `in_bulk`, an entry may stand for others
    that are `alike`.
    """

    def __init__(self, on_skip: OnSkip, *, strict: bool = False, in_bulk: bool = False) -> None:
        self.copies: list[Located] = []  # calls to read last, since another file may hold more of each
        self._on_skip, self._strict, self._in_bulk = on_skip, strict, in_bulk
        self._seen: set[int] = set()
        self._codex = Sessions()

    def is_new(self, key: Any, where: str) -> bool:
        """Whether a call has not been read before. Exports overlap, and counting twice would inflate the traffic."""
        if (digest := hash(key)) in self._seen:
            self._on_skip(REPEATED, where)
            return False
        self._seen.add(digest)
        return True

    def entries(self, file: Path, *, only_first: bool = False) -> Iterator[Located]:
        """The calls in a file. `only_first` says that the caller wants no more than one."""
        name = str(file)
        transcript = Transcript(name)
        self._codex.begin(None)

        def listener(reason: str) -> OnLine:
            return lambda line: self._on_skip(reason, f"{name}, line {line}")

        with open_bytes(file, once=True, allow_zip=False) as data:
            if header := find_header(data.peek()):
                rows = csv_rows(data, file, header, None if self._strict else listener(BROKEN_ROW))
            else:
                on_broken, take = None if self._strict else listener(BROKEN), transcript.take if self._in_bulk else None
                rows = _with_lines_left(json_rows_in(data, file, on_broken, listener(TEXT), take))
            for line, value in rows:
                if len(transcript.answers) > 2 * _HELD_ANSWERS:
                    yield from transcript.entries(self.is_new, self.copies, _HELD_ANSWERS)
                if type(value) is Taken:
                    continue
                if isinstance(value, dict) and "type" in value:
                    if transcript.read(line, value):
                        if only_first and transcript.answers:
                            break
                        continue
                    if is_codex(value):
                        if entry := self._codex.read(value):
                            yield f"{name}, line {line}", value, entry
                        continue
                located = self._within(value, f"{name}, line {line}", file, _MAX_WRAPPINGS)
                yield from self._of_a_table(located) if header else located
        yield from transcript.entries(self.is_new, self.copies)

    def _within(self, value: Any, where: str, file: Path, levels: int) -> Iterator[Located]:
        """The call that a value is, or those inside it."""
        if isinstance(value, list) and value and "field" in as_dict(value[0]):  # a row from Logs Insights
            value = {str(cell.get("field")): cell.get("value") for cell in dicts(value)}
        value, entry = _read(value, file) if isinstance(value, dict) else (value, None)
        if isinstance(entry, Entry):
            yield where, value, entry
        elif levels and (page := _page(value)):
            for number, item in enumerate(page, 1):
                yield from self._within(item, f"{where}, entry {number}", file, levels - 1)
        elif levels and not entry and (wrapped := _wrapped(as_dict(value))):
            for located in self._within(wrapped, where, file, levels - 1):
                if located[2].time is None:
                    located[2].time = value.get("timestamp") or value.get("@timestamp")
                yield located
        else:
            self._on_skip(entry or NOT_A_CALL, where)

    def _of_a_table(self, entries: Iterator[Located]) -> Iterator[Located]:
        for where, value, entry in entries:
            if not (entry.model or entry.request or entry.response):  # a row of sums
                self._on_skip(NOT_A_CALL, where)
            elif isinstance(entry.time, int | float) and entry.time < _EARLIEST_S:
                raise CapkitError(
                    f"{where}: the time {entry.time} is no epoch number, and may be a spreadsheet's count of days. "
                    "Save that column as ISO 8601 text (2027-01-31T09:30:00Z)."
                )
            else:
                yield where, value, entry


def _with_lines_left(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    for row in rows:
        if type(row[1]) is Taken:
            yield from ((number, parsed(line.decode(errors="replace"))) for number, line in row[1].left)
        yield row


def _page(value: Any) -> list[Any] | None:
    """The entries inside an export or a page of an API's results."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if _PAGE_KEYS.isdisjoint(value):
        return exported_records(value)
    pages = (inside(value, path) for path in _PAGES)
    return next((page for page in pages if page and isinstance(page, list) and _are_entries(page, value)), None)


def _are_entries(page: list[Any], holder: Body) -> bool:
    """A span's `events` and a summary's `results` are parts of it, and a trace may list only its observations' ids."""
    is_part = "start_time" in holder or "starting_at" in holder or "spanId" in holder
    return isinstance(page[0], dict | list) and (not is_part or page is holder.get("child_runs"))


def _wrapped(value: Body) -> Body | None:
    held = [value[name] for name in _WRAPPERS if name in value]
    # Beside a `type`, an object is more likely one of several lines that a transcript has for a call.
    kinds = str if "type" in value else (str, dict)
    held += [value[name] for name in _USUAL_WRAPPERS if isinstance(value.get(name), kinds)]
    return next(filter(None, (as_dict(parsed(one)) for one in held)), None)


def _is_bedrocks(value: Body) -> bool:
    """Langfuse has `modelId` and `input` too, and a query of Bedrock's log gives its counters as plain columns."""
    if "operation" in value:
        return "input.inputTokenCount" not in value
    return any(name.startswith("input") and name != "input" for name in as_dict(value.get("input")))


def _read(value: Body, file: Path) -> tuple[Body, Entry | str | None]:
    """An entry's fields, and its call or the reason why it holds none, if it is in a known format."""
    if "request" in value:
        is_har = "startedDateTime" in value or "postData" in as_dict(value["request"])
        return value, exports.read_har(value) if is_har else read_plain(value)
    if is_litellm(value):
        return value, read_litellm(value)
    if "request_created_at" in value or "signed_body_url" in value:
        return value, exports.read_helicone(value)
    if "modelId" in value and _is_bedrocks(value):
        return value, exports.read_bedrock(value, file)
    if "custom_id" in value and exports.is_batch_result(value):
        return value, exports.read_batch_result(value)
    if "logging_time" in value and ("full_request" in value or "full_response" in value or "api_method" in value):
        return value, exports.read_vertex(value)
    if "request_file" in value:
        return value, exports.read_claude_bodies(value, file)
    if record := flat_record(value):
        return record, read_source(record) or NOT_A_CALL
    return value, read_source(value) or read_plain(value)
