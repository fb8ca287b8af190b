"""Read a CSV as people and spreadsheets save it, at the speed of pandas' C parser."""

import io
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from capkit.errors import CapkitError
from capkit.files import MAX_HEADER_LINE, MAX_LINE_BYTES, open_bytes, plain_name, possible_headers

MAX_HEADER_CHARACTERS = 100_000
MAX_LINES = 5_000_000

Columns = Sequence[str] | Mapping[str, Sequence[str]]
"""Column names, or each name with the other headings that it may have."""


def read_table(
    path: str | Path,
    required: Columns,
    optional: Columns = (),
    numbers: Collection[str] = (),
    labels: Collection[str] = (),
    max_lines: int = MAX_LINES,
) -> pd.DataFrame:
    """The wanted columns under their own names, indexed by line number, without empty rows.

    Cells are trimmed text, and NaN where empty. A column named in `numbers` is numeric if all its cells are.
    One named in `labels` is categorical, which is much quicker where a few names fill millions of rows.
    """
    path = Path(path)
    try:
        with open_bytes(path, allow_zip=False) as data, io.TextIOWrapper(data, "utf-8") as file:
            line, separator, headings = _find_header(file, path, required)
            places = match_columns(headings, required, path) | match_columns(headings, optional, path)
            kinds = {place: None for name, place in places.items() if name in numbers}
            categories = {place: "category" for name, place in places.items() if name in labels}
            cells = _read_cells(
                _Bounded(file, path, max_lines), path, line, separator, len(headings), kinds | categories
            )
    except UnicodeDecodeError:
        raise CapkitError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    table = pd.DataFrame({name: _trimmed(cells[place]) for name, place in places.items()}, copy=False)
    # Exports joined end to end repeat their header.
    repeats = [table[name].array == headings[place].strip() for name, place in places.items()]
    unwanted = np.all(repeats, axis=0) | table.isna().to_numpy().all(axis=1)
    return table[~unwanted] if unwanted.any() else table


def match_columns(headings: Iterable[str], wanted: Columns, path: Path) -> dict[str, int]:
    """Where each wanted column is among the headings, whatever their case, spaces and punctuation."""
    plain_headings = [plain_name(heading) for heading in headings]
    places = {}
    for name in wanted:
        spellings = [name, *(wanted[name] if isinstance(wanted, Mapping) else ())]
        heading = next((plain for plain in map(plain_name, spellings) if plain in plain_headings), None)
        if heading is None:
            continue
        if plain_headings.count(heading) > 1:
            raise CapkitError(f"{path} has more than one column for `{name}`. Remove or rename all but one.")
        places[name] = plain_headings.index(heading)
    return places


def _find_header(file: IO[str], path: Path, required: Columns) -> tuple[int, str, list[str]]:
    """Read up to the first line that names every required column: its number, separator and headings."""
    missing = list(required)
    lines = iter(lambda: file.readline(MAX_HEADER_CHARACTERS), "")
    for number, separator, headings in possible_headers(lines):
        places = match_columns(headings, required, path)
        if len(places) == len(required):
            return number, separator, headings
        missing = min(missing, [name for name in required if name not in places], key=len)
    raise CapkitError(
        f"{path} has no column {', '.join(f'`{name}`' for name in missing)}. "
        f"One of its first {MAX_HEADER_LINE} lines must be a header that names {', '.join(required)}."
    )


class _Bounded(io.TextIOBase):
    """Text that is refused at too many lines or too long a one, before pandas has filled the memory with it."""

    def __init__(self, file: IO[str], path: Path, max_lines: int) -> None:
        self._file, self._path, self._max_lines = file, path, max_lines
        self._lines = self._unbroken = 0

    def read(self, size: int | None = -1) -> str:
        text = self._file.read(size or -1)
        breaks = text.count("\n")
        self._lines, self._unbroken = self._lines + breaks, 0 if breaks else self._unbroken + len(text)
        if self._lines > self._max_lines:
            raise CapkitError(f"{self._path}: over the limit of {self._max_lines:,} lines. Use a part of it.")
        if self._unbroken > MAX_LINE_BYTES:
            raise CapkitError(f"{self._path}: a line is over the limit of {MAX_LINE_BYTES // 2**20} MB. Remove it.")
        return text.replace("\0", " ")  # pandas would end the cell there


def _read_cells(
    file: _Bounded, path: Path, header_line: int, separator: str, width: int, kinds: Mapping[int, str | None]
) -> pd.DataFrame:
    """The rows below the header, indexed by line number; a row wider than the header is refused."""
    too_wide = f"more cells than the header. Put quotes around any cell that holds {separator!r}."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # it warns where it would drop cells
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            cells = pd.read_csv(
                file,
                sep=separator,
                names=range(width + 1),  # the spare column allows a trailing separator
                index_col=False,
                dtype={place: kind for place in range(width + 1) if (kind := kinds.get(place, "object"))},
                keep_default_na=False,  # "NA" and "null" may be names
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except pd.errors.ParserWarning:
        raise CapkitError(f"{path}, line {header_line + 1}: {too_wide}") from None
    except pd.errors.ParserError as error:
        if place := re.search(r"fields in line (\d+)", str(error)):
            raise CapkitError(f"{path}, line {header_line + int(place[1])}: {too_wide}") from None
        raise CapkitError(f"{path} is not valid CSV. Look for a quote that is never closed.") from None
    cells.index = pd.RangeIndex(header_line + 1, header_line + 1 + len(cells), name="line")
    if (line := _trimmed(cells[width].dropna()).first_valid_index()) is not None:
        raise CapkitError(f"{path}, line {line!s}: {too_wide}")
    return cells


def _trimmed(column: pd.Series) -> pd.Series:
    """Text without surrounding space and NaN for blanks; a numeric column as it is."""
    if column.dtype.kind in "iuf":
        return column
    labelled = column.dtype == "category"
    codes, distinct = (column.cat.codes, column.cat.categories) if labelled else pd.factorize(column.to_numpy(object))
    texts = np.array([*(str(text).strip() or np.nan for text in distinct), np.nan], dtype=object)
    if labelled:
        return pd.Series(pd.Categorical(texts)[np.asarray(codes)], index=column.index)
    return pd.Series(texts[codes], index=column.index, dtype=object)  # an empty cell has code -1
