"""Values that follow a JSON Schema, for tool arguments and structured output."""

from typing import Any

from capkit.sandbox.errors import Json

_MAX_DEPTH = 6
_TYPES: dict[str, type | tuple[type, ...]] = {"string": str, "integer": int, "number": (int, float), "boolean": bool}


def fill(schema: Json, subject: str, asked: Json, strict: bool) -> Any:
    """A value for a schema. Where the prompt `asked` for something that it forbids, only `strict` says no."""
    value = _example(schema, schema, subject, 0)
    if isinstance(value, dict):
        properties = schema.get("properties") or {}
        for name, wanted in asked.items():
            if not strict or (name in properties and _allows(_resolve(properties[name], schema), wanted)):
                value[name] = wanted
    return value


def is_closed(schema: Any) -> bool:
    """Whether a schema's top object forbids other properties, as strict mode requires."""
    return not isinstance(schema, dict) or not schema.get("properties") or schema.get("additionalProperties") is False


def _resolve(schema: Any, root: Json) -> Json:
    """One step through a local reference, then into the first alternative that is not null."""
    if not isinstance(schema, dict):
        return {}
    if isinstance(reference := schema.get("$ref"), str):
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step, {}) if isinstance(schema, dict) else {}
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or []
    return next((option for option in options if isinstance(option, dict) and option.get("type") != "null"), schema)


def _type(schema: Json) -> str:
    kind = schema.get("type") or ("object" if "properties" in schema else "string")
    return kind[0] if isinstance(kind, list) else kind


def _allows(schema: Json, value: Any) -> bool:
    if not isinstance(value, _TYPES.get(_type(schema), ())) or value not in schema.get("enum", [value]):
        return False
    if isinstance(value, str):
        return schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", len(value))
    return schema.get("minimum", value) <= value <= schema.get("maximum", value)


def _example(schema: Any, root: Json, subject: str, depth: int) -> Any:
    schema = _resolve(_resolve(schema, root), root)  # twice: an optional field is often a reference inside a union
    if "const" in schema:
        return schema["const"]
    if options := schema.get("enum"):
        return subject if subject in options else options[0]
    kind = _type(schema)
    if kind == "object":
        properties = (schema.get("properties") or {}) if depth < _MAX_DEPTH else {}
        # Below the top only required fields are filled, or a recursive schema would grow exponentially.
        wanted = properties if depth < 2 else schema.get("required") or ()
        return {name: _example(each, root, subject, depth + 1) for name, each in properties.items() if name in wanted}
    if kind == "array":
        count = min(schema.get("minItems") or (depth < 3), schema.get("maxItems", 20), 20) if depth < _MAX_DEPTH else 0
        return [_example(schema.get("items"), root, subject, depth + 1)] * count
    if kind in ("integer", "number"):
        low = schema.get("minimum", schema.get("exclusiveMinimum", 2) + 1)
        return min(low, schema.get("maximum", schema.get("exclusiveMaximum", low + 1) - 1))
    if kind in ("boolean", "null"):
        return True if kind == "boolean" else None
    return subject.ljust(min(schema.get("minLength", 0), 1000), "x")[: schema.get("maxLength")]
