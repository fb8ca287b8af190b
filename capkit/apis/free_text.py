"""Which parts of a request are somebody's words or data, and which a provider would reject if they changed."""

from collections.abc import Callable
from typing import Any

from capkit.apis.values import Body, as_dict

# Called with a text or number and the name of its field; returns what takes its place.
Edit = Callable[[Any, str], Any]

USER_FIELD = "user_id"  # the name given to `Edit` for every field that identifies the end user

_USER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "session_id")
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
    return {
        key: edit(value, USER_FIELD) if key in _USER_FIELDS and type(value) in (str, int) else _field(body, key, edit)
        for key, value in body.items()
    }


def end_users(body: Body) -> list[str]:
    """The ids by which a request names its end user."""
    given = (body.get("user"), body.get("safety_identifier"), as_dict(body.get("metadata")).get("user_id"))
    return [user for user in given if isinstance(user, str)]


def edit_data(value: Any, edit: Edit, name: str = "") -> Any:
    """Edit the application's own JSON, such as tool arguments, where any key or value may be personal."""
    if isinstance(value, dict):
        return {edit(key, ""): edit_data(item, edit, key) for key, item in value.items()}
    if isinstance(value, list):
        return [edit_data(item, edit, name) for item in value]
    return edit(value, name) if type(value) in (str, int) else value


def _field(parent: Body, key: str, edit: Edit) -> Any:
    value = parent[key]
    if isinstance(value, str):
        if key == "name" and parent.get("role") == "user":
            return edit(value, USER_FIELD)
        if key in _FIXED or (key == "data" and parent.get("type") != "text"):
            return value
        return value if value.startswith("data:") and ";base64," in value[:200] else edit(value, key)
    if key in _SCHEMAS:
        return _schema(value, edit)
    if isinstance(value, dict) and key == "headers":  # for a remote tool server, under any name
        return {name: edit_data(item, edit, "authorization") for name, item in value.items()}
    if isinstance(value, dict) and key in _DATA:
        return edit_data(value, edit)
    return _envelope(value, edit)


def _envelope(value: Any, edit: Edit) -> Any:
    if isinstance(value, dict):
        return {key: _field(value, key, edit) for key in value}
    if isinstance(value, list):
        return [_envelope(item, edit) for item in value]
    return edit(value, "") if isinstance(value, str) else value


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
