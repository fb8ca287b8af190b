"""What capkit must know of a wire API, and the field values that several APIs share."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from capkit.apis.values import Body, as_text, dicts, parsed

SYSTEM_ROLES = ("system", "developer")
MODEL_ROLES = ("assistant", "model")

IMAGE_TYPES = frozenset({"image", "image_url", "input_image"})
DOCUMENT_TYPES = frozenset({"document", "file", "input_file"})
THINKING_TYPES = ("thinking", "redacted_thinking")
SEALED_TYPES = ("redacted_thinking", "reasoning.encrypted")  # blocks whose `data` is the signature
SIGNED_ID = "__thought__"  # LiteLLM appends Gemini's signature to the tool-call id after this

BLOCK_MARKERS = frozenset({"cache_control", "prompt_cache_breakpoint"})  # keys of the block that they end
MARKERS = BLOCK_MARKERS | {"cachePoint"}  # Converse's is a block of its own
TTLS_S = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200}
LONG_TTL_S = TTLS_S["1h"]  # a lifetime of this or more is sold at the higher write rate

Cloud = Literal["bedrock", "vertex", "azure"]
Event = tuple[dict[str, Any], int]  # the event's JSON, and the offset at which it ends
Assembled = tuple[dict[str, Any], bool, list[int]]  # the body, whether it has its ending, and the content offsets


class ToolCall(Struct, frozen=True):
    """A call for the client to run. `arguments` is parsed JSON, or the raw string where that is not valid JSON."""

    id: str | None
    name: str | None
    arguments: Any


class Choice(NamedTuple):
    """The first choice of a response, as its API spells it."""

    region: Any  # the part of the body that holds it
    texts: list[Any]
    tool_calls: list[ToolCall]
    stop_reason: Any


class Sending(Struct, frozen=True, kw_only=True):
    """What it takes to call an API, and to edit a request for it."""

    endpoint: str  # follows the base URL, as the official SDK takes that; see `config.Route.url_for`
    stream_endpoint: str | None = None  # where streams have their own
    dated_endpoint: str | None = None  # where the route names a version
    version: str = ""  # in the endpoint, unless the route names another
    in_url: tuple[str, ...] = ()  # the fields that the endpoint says, and that the body must then leave out
    plain_in_url: str = ""  # the characters of a model's name that are not escaped there
    headers: dict[str, str] = {}  # unless the row recorded its own
    key_headers: tuple[str, ...] = ("authorization",)
    body_version: str | None = None  # the oldest `anthropic_version`, where the body holds that
    betas_in_body: bool = False
    streams_frames: bool = False  # AWS's binary frames, in place of server-sent events
    only_at: Cloud | None = None  # the one cloud that serves it, which a route then need not name
    usual_model: str  # for a probe that names none
    text_type: str | None = "text"  # of a block of the user's text; None where blocks have no type
    limit_key: Callable[[str], str]  # the dotted path of an output limit, by model
    needs_limit: bool = False
    counts_cache_apart: bool = False  # whether its count of input leaves out cache reads and writes
    usage_option: str | None = None  # the stream option without which a stream has no usage
    # The turns that hand an answer back, with or without its reasoning, and its tools' results by call id.
    hand_back: Callable[[Body, dict[str, str], bool], list[Body]]


class Api(Struct, frozen=True, kw_only=True):
    """One wire API. Each has a module beside this one, and a line in `capkit.apis.APIS`."""

    name: str
    url_pattern: str  # matches the end of a URL's path, in lower case
    turns_key: str  # the request's field for the conversation
    model_key: str = "model"  # where a row has its model, even if the URL carries that
    system_keys: tuple[str, ...] = ("system",)
    content_key: str = "content"  # of a turn
    is_answer: Callable[[Body], bool]
    read_answer: Callable[[Body], Choice]
    names_tool_calls: bool  # whether it has a stop reason for a tool call
    interleaves_reasoning: bool = False  # whether reasoning between texts must go back in its place
    is_event: Callable[[Body], bool]
    assemble: Callable[[list[Event]], Assembled]
    ends_with_done: bool = False  # whether `data: [DONE]` alone says that a stream is whole
    sending: Sending


def tool_call_of(call_id: Any, name: Any, arguments: Any) -> ToolCall:
    """Make a ToolCall; a tool without parameters may get an empty string for its arguments."""
    return ToolCall(as_text(call_id), as_text(name), {} if arguments in (None, "") else parsed(arguments))


def texts_of(content: Any) -> list[Any]:
    """Return the texts of content that is a string or a list of parts."""
    if isinstance(content, str):
        return [content]
    return [part.get("text") for part in dicts(content) if part.get("type") in ("text", "output_text", None)]
