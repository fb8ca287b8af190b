"""Read scores that were made elsewhere, from one file or several, into one table of trials."""

import glob
import os
import re
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct

from capkit.config.sections import Eval
from capkit.errors import CapkitError
from capkit.evals.results import inspect, lm_eval, plain, promptfoo
from capkit.evals.results.combine import combine
from capkit.files import StrPath, file_sha256, json_rows, open_bytes, parse_time

Files = StrPath | Sequence[StrPath] | Mapping[str, StrPath | Sequence[StrPath]]

_IN_A_FOLDER = ("*.eval", "*.json", "*.jsonl", "*.csv")
_NOT_RESULTS = re.compile(r"(results_\d{4}-.*|logs|listing|eval-set)\.json")  # what the tools keep beside their logs


class Source(Struct, frozen=True):
    """A file of results. `made_s` is the time that it states, or else (`dated` False) when it was last saved."""

    name: str
    tool: str
    sha256: str
    made_s: float
    dated: bool


def read_results(files: Files, settings: Eval | None = None) -> tuple[pd.DataFrame, list[Source]]:
    """The trials in `files`: paths, patterns or folders, separated by commas, each with an optional `route=`."""
    tables, sources = [], []
    for route, path in _named_paths(files):
        table, tool, stated = _read_file(path, settings or Eval())
        if table.empty:
            raise CapkitError(f"{path} holds no results. Put one row in it for each task, route and run.")
        if route and table["route"].str.casefold().nunique() > 1:
            raise CapkitError(f"{path} holds several routes of its own. Leave out `{route}=` before it.")
        if route or table["route"].isna().all():
            table["route"] = route or path.stem
        tables.append(table.assign(file=str(path)))
        sources.append(_source(path, tool, stated))
    return combine(tables), sources


def _named_paths(files: Files) -> list[tuple[str | None, Path]]:
    """Each file with the route that the user gave it, if any."""
    items: list[tuple[str | None, str]] = []
    if isinstance(files, Mapping):
        items = [(str(route), str(path)) for route, paths in files.items() for path in _listed(paths)]
    else:
        route = None
        for item in map(str, _listed(files)):
            if "=" in item and not os.path.exists(item):
                route, _, item = (part.strip() for part in item.partition("="))
            items.append((route, item))  # a name holds until the next one
    named = [(route, path) for route, item in items for path in _matches(os.path.expanduser(item))]
    if not named:
        raise CapkitError("`results` names no file. Write it as results.csv, or as direct=a.eval,gateway=b.eval.")
    seen = set()
    for _, path in named:
        if path.resolve() in seen:
            raise CapkitError(f"{path} is named twice in `results`. Give each file to one route, once.")
        seen.add(path.resolve())
    return named


def _listed(paths: Any) -> Sequence[Any]:
    if isinstance(paths, list | tuple):
        return paths
    text = str(paths)
    return [text] if os.path.exists(text) else [part.strip() for part in text.split(",") if part.strip()]


def _matches(item: str) -> list[Path]:
    """The files that a path, a folder or a pattern stands for."""
    if os.path.isfile(item):
        return [Path(item)]
    patterns = [os.path.join(glob.escape(item), "**", name) for name in _IN_A_FOLDER] if os.path.isdir(item) else [item]
    found = sorted(Path(name) for pattern in patterns for name in glob.glob(pattern, recursive=True))
    found = [path for path in found if path.is_file() and not _NOT_RESULTS.fullmatch(path.name)]
    if not item or not found:
        raise CapkitError(f"{item}: no such file of results. Paths are relative to the folder that you run from.")
    return found


def _read_file(path: Path, settings: Eval) -> tuple[pd.DataFrame, str, Any]:
    """A file's trials, the tool that wrote it (told by its content), and the time that it states."""
    with open_bytes(path) as file:
        head = file.read(4096).removeprefix(BOM_UTF8).lstrip()
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    archive = head.startswith(b"PK\x03\x04")
    if archive or inspect.is_json_log(head):
        table, created = inspect.read_log(path, settings, archive)
        return table, "Inspect", created
    if not re.match(rb"\{|\[\s*[{\]]", head) and not {".json", ".jsonl"} & suffixes:
        return plain.read_csv(path), "CSV", None
    one_document = head.startswith(b"{") and (".jsonl" not in suffixes or head.startswith((b"{\n", b"{\r")))
    if one_document and (export := promptfoo.read_export(path)):
        return export[0], "promptfoo", export[1]
    rest = json_rows(path)
    first = next(rest, None)
    if first is None:
        return pd.DataFrame(), "JSON Lines", None
    rows = chain([first], rest)
    if lm_eval.is_row(first[1]):
        table, written_s = lm_eval.read_rows(rows, path, settings)
        return table, "lm-evaluation-harness", written_s
    if promptfoo.is_row(first[1]):
        return promptfoo.read_rows(rows, path), "promptfoo", None
    return plain.read_rows(rows, path), "JSON Lines", None


def _source(path: Path, tool: str, stated: Any) -> Source:
    made_s, dated = path.stat().st_mtime, False
    with suppress(ValueError):
        made_s, dated = parse_time(stated), True
    return Source(path.name, tool, file_sha256(path), made_s, dated)
