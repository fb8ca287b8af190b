"""What a request asks for, read the same way from any API. Nothing here raises on an odd body."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct

from capkit.apis.corpus.keyed import request_leaves
from capkit.apis.leaves import Leaf
from capkit.apis.prompt import Block, Request
from capkit.apis.requests import answers_asked, model_of, output_limit
from capkit.apis.values import Body, as_dict, as_text, dicts, parsed

_SCHEMA_KEYS = ("input_schema", "parameters", "parametersJsonSchema")
_ANY_TOOL = "*"


class Asked(Struct, frozen=True, dict=True):
    """A request and its headers, named in lower case."""

    api: str
    body: Body
    headers: Mapping[str, str] = {}

    @property
    def model(self) -> str | None:
        """The model that it names."""
        return model_of(self.body)

    @cached_property
    def blocks(self) -> list[Block]:
        """Its prompt, as a cache sees it."""
        return Request(self.api, self.body).blocks

    @cached_property
    def leaves(self) -> list[Leaf]:
        """Every value in it, named by what it means."""
        return request_leaves(self.api, self.body, self.headers)

    def values(self, name: str) -> list[Any]:
        """The values that have one meaning."""
        return [leaf.value for leaf in self.leaves if leaf.name == name]


class Constraints(NamedTuple):
    """What a request demands of its answer."""

    tools: dict[str, Any]  # each one's schema, or None, by name
    output_schema: Any  # empty for any JSON, and None for any text
    forced_tool: str | None  # a name, `*` for any, `none` for none, or None where the model decides
    one_call: bool
    output_limit: int | None  # for all its answers together


def constraints_of(body: Body) -> Constraints:
    """Read the settings alone, which takes no longer for a long prompt."""
    config = as_dict(body.get("toolConfig"))
    tools = {}
    for entry in dicts(body.get("tools") or body.get("functions") or config.get("tools")):
        declared = entry.get("function") or entry.get("custom") or entry.get("toolSpec") or entry
        for tool in dicts(entry.get("functionDeclarations") or [declared]):
            if name := as_text(tool.get("name")):
                schema = next(filter(None, map(tool.get, _SCHEMA_KEYS)), None)
                tools[name] = schema or as_dict(tool.get("inputSchema")).get("json")
    choice = body.get("tool_choice") or as_dict(config.get("functionCallingConfig")).get("mode")
    one_call = body.get("parallel_tool_calls") is False or as_dict(choice).get("disable_parallel_tool_use") is True
    generation = as_dict(body.get("generationConfig") or body.get("inferenceConfig"))
    limit = output_limit(body) or generation.get("maxOutputTokens") or generation.get("maxTokens")
    return Constraints(
        tools,
        _output_schema(body, generation),
        _forced_tool(choice or next(iter(as_dict(config.get("toolChoice"))), None)) if tools else None,
        one_call,
        limit * answers_asked(body) if type(limit) is int else None,
    )


def _forced_tool(choice: Any) -> str | None:
    fields = as_dict(choice)
    kind = str(fields.get("type", choice) or "auto").lower()
    name = as_dict(fields.get("function") or fields).get("name")
    return as_text(name) or (_ANY_TOOL if kind in ("any", "required", "tool") else "none" if kind == "none" else None)


def _output_schema(body: Body, generation: Body) -> Any:
    if generation.get("responseMimeType") == "application/json":
        return generation.get("responseJsonSchema") or {}  # `responseSchema` is in OpenAPI's dialect
    if structure := as_dict(as_dict(as_dict(body.get("outputConfig")).get("textFormat")).get("structure")):
        return as_dict(parsed(as_dict(structure.get("jsonSchema")).get("schema")))  # Converse holds it in a string
    for shape in (
        as_dict(body.get("output_config")).get("format"),
        body.get("output_format"),
        body.get("response_format"),
        as_dict(body.get("text")).get("format"),
    ):
        if isinstance(shape, dict) and shape.get("type") in ("json_schema", "json_object"):
            return as_dict(shape.get("json_schema") or shape).get("schema") or {}
    return None
