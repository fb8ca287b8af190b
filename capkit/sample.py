"""Read and check a sample of requests."""

from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson
from msgspec import Raw, Struct, json
from msgspec.structs import replace
from xxhash import xxh3_128_intdigest

from capkit.apis import APIS
from capkit.apis.http import is_sendable, replayable_headers
from capkit.apis.requests import certain_api, is_request, request_api
from capkit.calls import DEFAULT_WORKLOAD, Row
from capkit.errors import CapkitError, suggest
from capkit.files import MAX_NESTING, StrPath, file_sha256, json_rows, parse_time, too_deep
from capkit.notebook import hides_errors

_SHARED_FROM_BYTES = 512
_RUN_ITEMS = 16
_ROW_KEYS = (
    "request",
    "id",
    "api",
    "workload",
    "conversation",
    "timestamp",
    "headers",
    "requests",
    "responses",
    "weight",
)


class Sample(Struct, frozen=True):
    """The rows of a sample file."""

    rows: list[Row]
    sha256: str
    name: str
    path: Path


@hides_errors
def read_sample(path: StrPath, default_api: str | None = None, values: Iterable[tuple[int, Any]] = ()) -> Sample:
    """Read a sample, or take its `values` by line from a caller that has read it.

    A body that is valid as Messages and as Chat takes the other rows' API, or `default_api`.
    """
    rows: list[Row] = []
    lines: dict[str, int] = {}
    undecided: list[int] = []
    pool: dict[int, Any] = {}
    for line, value in values or json_rows(path):
        where = f"{path}, line {line}"
        # Numbered by position, so that blank lines and a JSON array give the same ids.
        row = parse_row(value, where, f"row-{len(rows) + 1}")
        if lines.setdefault(row.id, line) != line:
            raise CapkitError(f"{where}: the id repeats that of line {lines[row.id]}. Give each row its own id.")
        if not ("request" in value and value.get("api")) and not certain_api(row.request):
            undecided.append(len(rows))
        rows.append(with_shared_parts(row, pool))
    if not rows:
        raise CapkitError(
            f"{path}: the sample is empty. Put one request on each line, or make one with `capkit sample`."
        )
    decided = Counter(row.api for row in rows) - Counter(rows[index].api for index in undecided)
    api = next((a for a in [*dict(decided.most_common()), default_api] if a in ("messages", "chat")), None)
    for index in undecided if api else ():
        rows[index] = replace(rows[index], api=api)
    return Sample(rows, file_sha256(path), Path(path).name, Path(path))


def parse_row(value: Any, where: str, default_id: str) -> Row:
    """Check one line of a sample: a bare request body, or an object with `request`."""

    def refuse(problem: str) -> CapkitError:
        return CapkitError(f"{where}: {problem}")

    if not isinstance(value, dict):
        raise refuse("expected a JSON object. Put one request body on each line.")
    if too_deep(value):
        raise refuse(f"nested more than {MAX_NESTING} levels deep. Remove the row, or flatten its schema.")
    if "request" not in value:
        value = {"id": value.get("id"), "request": {key: item for key, item in value.items() if key != "id"}}
    fields = {key.lower(): item for key, item in value.items() if item is not None and item != ""}
    for key in fields.keys() - {*_ROW_KEYS, "response"}:
        # Other keys are the user's own notes, but a near miss would silently lose a setting.
        if meant := _near_miss(key):
            raise refuse(f"unknown key `{key}`. Did you mean `{meant[0]}`?")
    for key in ("headers", "requests", "responses"):
        if not isinstance(fields.get(key, {}), dict):
            raise refuse(f"`{key}` must be a JSON object, keyed by {'name' if key == 'headers' else 'route'}.")
    if not all(map(is_request, [fields.get("request"), *fields.get("requests", {}).values()])):
        raise refuse(
            "not a request: it has no `messages`, `input` or `contents`. If this file is a log or a batch file, "
            "turn it into a sample with `capkit sample`."
        )
    if not all(
        isinstance(body, dict | str | list) for body in fields.get("responses", {}).values() if body is not None
    ):
        raise refuse("each of `responses` must be a response body or the text of a stream.")
    for key in ("id", "workload", "conversation"):
        if isinstance(fields.get(key), dict | list):
            raise refuse(f"`{key}` must be text or a number.")
    api = str(fields.get("api") or request_api(fields["request"])).strip().lower()
    if api not in APIS:
        raise refuse(f"unknown `api`. {suggest(api, APIS)}")
    weight = fields.get("weight", 1.0)
    if not isinstance(weight, int | float) or weight <= 0:
        raise refuse("`weight` must be a number above zero, without quotes.")
    try:
        timestamp_s = parse_time(fields["timestamp"]) if "timestamp" in fields else None
    except ValueError:
        raise refuse("`timestamp` must be ISO 8601 text (2027-01-31T09:30:00Z) or an epoch number.") from None
    headers = replayable_headers(fields.get("headers", {}))
    if not all(map(is_sendable, headers.values())):
        raise refuse("a header's value holds a line break or a character outside ASCII. Remove it.")
    return Row(
        id=str(fields.get("id", default_id)),
        api=api,
        request=fields["request"],
        workload=str(fields.get("workload", DEFAULT_WORKLOAD)),
        conversation=str(fields["conversation"]) if "conversation" in fields else None,
        timestamp_s=timestamp_s,
        headers=headers,
        requests=fields.get("requests", {}),
        responses={route: body for route, body in fields.get("responses", {}).items() if body is not None},
        weight=float(weight),
    )


@lru_cache(maxsize=256)
def _near_miss(key: str) -> list[str]:
    return get_close_matches(key, _ROW_KEYS, n=1, cutoff=0.86)


def with_shared_parts(row: Row, pool: dict[int, Any]) -> Row:
    """Swap each large part of a row's requests for an equal one seen before, so that a prefix is held once."""
    for body in (row.request, *row.requests.values()):
        _share_children(body, pool)
    for route, response in row.responses.items():
        if isinstance(response, str) and not response.isascii():  # one emoji makes Python hold five bytes a letter
            row.responses[route] = Raw(bytes(memoryview(json.encode(response))))
    return row


def _share_children(parent: Any, pool: dict[int, Any], levels: int = 4) -> None:
    if isinstance(parent, list) and len(parent) >= _RUN_ITEMS:
        return _share_runs(parent, pool, levels)
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        parent[key] = _shared(value, pool, levels, _SHARED_FROM_BYTES)


def _share_runs(items: list[Any], pool: dict[int, Any], levels: int) -> None:
    """A long conversation repeats all its earlier turns in every row, however short each one is."""
    for start in range(0, len(items), _RUN_ITEMS):
        run = items[start : start + _RUN_ITEMS]
        if (digest := xxh3_128_intdigest(orjson.dumps(run))) not in pool:
            pool[digest] = [_shared(item, pool, levels, 0) for item in run]
        items[start : start + _RUN_ITEMS] = pool[digest]


def _shared(value: Any, pool: dict[int, Any], levels: int, from_bytes: int) -> Any:
    if not (isinstance(value, dict | list) or (isinstance(value, str) and len(value) >= _SHARED_FROM_BYTES)):
        return value
    if len(data := orjson.dumps(value)) < from_bytes:
        return value
    known = pool.setdefault(xxh3_128_intdigest(data), value)
    if known is value and levels > 1 and not isinstance(value, str):
        _share_children(value, pool, levels - 1)
    return known
