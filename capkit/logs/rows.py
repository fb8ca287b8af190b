"""Read a log that was saved as CSV, so that each row is what its JSON would have been."""

import ast
import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import orjson

from capkit.apis.values import Body, words
from capkit.files import MAX_LINE_BYTES, OnLine, UnreadableError, plain_name, possible_headers
from capkit.logs.counts import counter_names
from capkit.logs.entry import parsed
from capkit.logs.litellm import COLUMNS
from capkit.logs.plain import BODY_NAMES, FIELD_NAMES

_EXACT = {plain_name(name): name for name in COLUMNS}
# With none of these and no counter, a table holds times at most.
_OF_A_CALL = BODY_NAMES | words(
    "messages proxyserverrequest message attributes usage usagedetails outputs fullresponse operation"
)
_KNOWN = FIELD_NAMES | _OF_A_CALL | {*_EXACT, "traceid", "spanid", "runtype", "loggingtime", "fullrequest"}
_WORDS = {"true": True, "false": False} | dict.fromkeys(("", "null", "none", "nan", "n/a", "#n/a", "\\n", "-"))
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+(?=([.,]0{1,2})?$)")
_NUMBER = re.compile(r"\$?(-?\d{1,20}([.,]\d+)?([eE][-+]?\d{1,2})?)")


class Header(NamedTuple):
    """The line that names a table's columns."""

    line: int
    separator: str
    headings: list[str]


def find_header(start: bytes) -> Header | None:
    """The header, if a file starts as a table of calls: before any JSON, a line names two of a log's fields."""
    before_json = start[: 2**16].partition(b"{")[0].decode(errors="replace")
    opens_a_line = b"{" in start and before_json[-1:] in "\r\n"  # in a table it would be inside a cell
    if opens_a_line or re.match(r'\s*\[\s*["\[\d\]]', before_json):
        return None
    for line, separator, headings in possible_headers(io.StringIO(before_json, newline=None)):
        names = [_EXACT.get(plain_name(heading), heading.strip()) for heading in headings]
        counters = [name for name in counter_names(tuple(names)) if len(name.split()) <= 4]
        known = {plain_name(name) for name in names} & _KNOWN
        if len(counters) + len(known) > 1 and (counters or known & _OF_A_CALL):
            return Header(line, separator, names)
    return None


def csv_rows(data: IO[bytes], path: Path, header: Header, on_broken: OnLine | None) -> Iterator[tuple[int, Body]]:
    """Yield (line number, fields) for each row under the header."""
    headings = header.headings
    named = list(filter(None, map(plain_name, headings)))
    if len(set(named)) < len(named):
        raise UnreadableError(path, "two columns have one name. Remove or rename one of them.", header.line)
    counters = set(counter_names(tuple(headings)))
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = islice(_lines(data, path), header.line, None)
    rows, line = csv.reader(lines, delimiter=header.separator, skipinitialspace=True), header.line + 1
    try:
        for cells in rows:
            filled = [cell for cell in cells if cell.strip()]
            # Exports joined end to end repeat their header, and a note under the table has one cell.
            if len(filled) > 1 and plain_name(filled[0][:100]) != named[0]:
                if len(cells) >= len(named) and not any(map(str.strip, cells[len(headings) :])):
                    yield line, {name: _cell(cell, name in counters) for name, cell in zip(headings, cells)}  # noqa: B905
                elif on_broken:
                    on_broken(line)
                else:
                    raise UnreadableError(path, "not as many cells as the header. Fix or remove that row.", line)
            line = header.line + rows.line_num + 1
    except csv.Error:
        raise UnreadableError(path, "not valid CSV. Look for a quote that is never closed.", line) from None


def _lines(data: IO[bytes], path: Path) -> Iterator[str]:
    text = io.TextIOWrapper(data, "utf-8", "surrogateescape", newline="")
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES), ""), 1):
        if len(line) == MAX_LINE_BYTES:
            raise UnreadableError(path, f"over the limit of {MAX_LINE_BYTES // 2**20} MB. Remove that row.", number)
        if not line.isascii() and re.search("[\udc80-\udcff]", line):
            raise UnreadableError(path, 'not UTF-8 text. Save the file as "CSV UTF-8".', number)
        yield line


def _cell(cell: str, is_count: bool) -> Any:
    text = cell.strip()
    if text.startswith(("{", "[")):
        return held if (held := parsed(text)) is not text else _python_value(text)
    if len(text) > 40:
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    # A count is whole, so a mark before three digits can only group them.
    if is_count and (grouped := _GROUPED.match(text)):
        return int(re.sub(r"\D", "", grouped[0]))
    return parsed(number[1].replace(",", ".")) if (number := _NUMBER.fullmatch(text)) else text


def _python_value(text: str) -> Any:
    """pandas writes an object in Python's notation."""
    try:
        return orjson.loads(orjson.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
