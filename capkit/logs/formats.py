"""Find the entries in one log, and recognise the format of each."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from capkit.apis.values import as_dict
from capkit.files import json_rows
from capkit.logs import exports
from capkit.logs.entry import TRACE, Entry, parsed
from capkit.logs.litellm import is_litellm, read_litellm
from capkit.logs.plain import read_plain

BROKEN = "not valid JSON"
TEXT = "a line of plain text"

OnSkip = Callable[[str, str], None]
Located = tuple[str, Any, Entry | None]  # where an entry is, its JSON, and its fields if it is a call

_PAGES = ("data", "events", "logEvents", "requests")  # an API's answer that holds the entries


def entries(file: Path, on_skip: OnSkip, *, strict: bool = False) -> Iterator[Located]:
    """Every entry in a file. Lines of text are skipped, and so are broken entries unless `strict`."""
    name = str(file)
    on_broken = None if strict else lambda line: on_skip(BROKEN, f"{name}, line {line}")
    for line, value in json_rows(file, on_broken, lambda line: on_skip(TEXT, f"{name}, line {line}"), once=True):
        entry = _read(value, file)
        if entry is None and (page := _page(value)):
            for number, item in enumerate(page, 1):
                yield f"{name}, line {line}, entry {number}", item, _read(item, file)
        else:
            yield f"{name}, line {line}", value, entry


def _page(value: Any) -> list[Any] | None:
    """The entries inside a HAR file or a page of an API's results."""
    fields = as_dict(value)
    lists = [value, as_dict(fields.get("log")).get("entries"), *map(fields.get, _PAGES)]
    return next((found for found in lists if isinstance(found, list)), None)


def _read(value: Any, file: Path) -> Entry | None:
    """Recognise the format of each entry by itself, so that logs can be mixed."""
    if not isinstance(value, dict):
        return None
    if "request" in value:
        if "startedDateTime" in value or "postData" in as_dict(value["request"]):
            return exports.read_har(value)
    elif is_litellm(value):
        return read_litellm(value)
    elif "request_created_at" in value or "signed_body_url" in value:
        return exports.read_helicone(value)
    elif "modelId" in value and ("operation" in value or isinstance(value.get("input"), dict)):
        return exports.read_bedrock(value, file)
    elif "custom_id" in value and exports.is_batch_result(value):
        return exports.read_batch_result(value)
    elif "input" in value and ("modelParameters" in value or "model_parameters" in value):  # Langfuse
        return Entry(model=value["model"], problem=TRACE) if value.get("model") else None
    if (entry := read_plain(value)) is None and isinstance(value.get("message"), str):
        # CloudWatch and other collectors wrap the entry as the text of their own.
        return _read(parsed(value["message"]), file)
    return entry
