"""Which parts of a request are somebody's words or data, and which a provider would reject if they changed."""

from collections.abc import Callable
from typing import Any

from capkit.apis.api import BLOCK_MARKERS
from capkit.apis.values import Body

# Called with a text or number and the name of its field; returns what takes its place.
Edit = Callable[[Any, str], Any]

# The names given to `Edit` for fields that the API itself gives a sensitive meaning, whatever they hold.
USER_FIELD, CACHE_KEY_FIELD, HEADER_FIELD = "<user>", "<cache key>", "<header>"

_ID_FIELDS = dict.fromkeys(("user", "safety_identifier", "session_id"), USER_FIELD) | {
    "prompt_cache_key": CACHE_KEY_FIELD
}
_CACHING = frozenset({*BLOCK_MARKERS, "cachePoint", "prompt_cache_options", "prompt_cache_retention"})
_SIGNED = frozenset({"signature", "thoughtSignature", "thought_signature", "redactedContent", "encrypted_content"})
_FIXED = _SIGNED | {
    *("model", "modelId", "role", "type", "id", "name", "toolUseId", "server_name", "server_label", "container"),
    *("tool_use_id", "tool_call_id", "call_id", "file_id", "previous_response_id", "container_id", "cachedContent"),
    *("encrypted_index", "bytes", "file_data", "media_type", "mime_type", "mimeType", "format", "definition"),
}
_SCHEMAS = frozenset(
    {
        "input_schema",
        "inputSchema",
        "parameters",
        "schema",
        "responseSchema",
        "responseJsonSchema",
        "parametersJsonSchema",
    }
)
_SCHEMA_TEXT = frozenset({"description", "title", "enum", "const", "default", "example", "examples", "$comment"})
_SCHEMA_MAPS = frozenset({"properties", "$defs", "definitions"})
_DATA = frozenset({"input", "args", "arguments", "json", "response", "metadata", "requestMetadata", "variables"})


def edit_request(body: Body, edit: Edit) -> Body:
    """A copy in which `edit` has seen all free text. Keys, their order, ids, signatures and media stay as they are."""
    edited = {}
    for key, value in body.items():
        if key in _ID_FIELDS and type(value) in (str, int):
            edited[key] = edit(value, _ID_FIELDS[key])
        elif key == "metadata":
            edited[key] = edit_data(value, lambda item, name: edit(item, USER_FIELD if name == "user_id" else name))
        else:
            edited[key] = _field(body, key, edit)
    return edited


def edit_data(value: Any, edit: Edit, name: str = "") -> Any:
    """Edit the application's own JSON, such as tool arguments, where any key or value may be personal."""
    if isinstance(value, dict):
        return {edit(key, ""): edit_data(item, edit, key) for key, item in value.items()}
    if isinstance(value, list):
        return [edit_data(item, edit, name) for item in value]
    return edit(value, name) if type(value) in (str, int) else value


def _field(parent: Body, key: str, edit: Edit) -> Any:
    value = parent[key]
    if key in _CACHING:
        return value
    if isinstance(value, str):
        if key == "name" and parent.get("role") == "user":
            return edit(value, USER_FIELD)
        if key in ("authorization", "authorization_token"):
            return edit(value, HEADER_FIELD)
        if key in _FIXED or (key == "data" and parent.get("type") != "text"):
            return value
        return _text(value, key, edit)
    if key in _SCHEMAS:
        return _schema(value, edit)
    if isinstance(value, dict) and key == "headers":  # for a remote tool server, under any name
        return {name: edit_data(item, edit, HEADER_FIELD) for name, item in value.items()}
    if isinstance(value, dict) and key in _DATA:
        return edit_data(value, edit)
    return _envelope(value, edit)


def _envelope(value: Any, edit: Edit) -> Any:
    if isinstance(value, dict):
        return {key: _field(value, key, edit) for key in value}
    if isinstance(value, list):
        return [_envelope(item, edit) for item in value]
    return _text(value, "", edit) if isinstance(value, str) else value


def _text(text: str, name: str, edit: Edit) -> Any:
    return text if text.startswith("data:") and ";base64," in text[:200] else edit(text, name)


def _schema(schema: Any, edit: Edit) -> Any:
    """Edit descriptions and listed values. Property names, references and patterns must keep their meaning."""
    if isinstance(schema, list):
        return [_schema(item, edit) for item in schema]
    if not isinstance(schema, dict):
        return schema
    edited = {}
    for key, value in schema.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            edited[key] = {name: _schema(item, edit) for name, item in value.items()}
        else:
            edited[key] = edit_data(value, edit) if key in _SCHEMA_TEXT else _schema(value, edit)
    return edited
