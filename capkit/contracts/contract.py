"""The contract, and the segments of a prompt that it names. A segment's digests change when a cache would miss."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from itertools import takewhile
from typing import Annotated, Any, TypeVar

import msgspec
import orjson
from msgspec import Meta, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from capkit.apis.edits import without_tag
from capkit.apis.prompt import Block, Request
from capkit.apis.values import Body, as_dict, as_text
from capkit.errors import CapkitError
from capkit.files import FORMAT, StrPath, check_format, read_json

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=10**15)]

BUILT_IN = ("tool_schema", "system_policy", "knowledge_pack", "user_question", "conversation_tail", "cache_settings")
# An unknown key this similar to a known one is a misspelt or shortened limit, and any other is the user's own note.
_MISSPELT_SIMILARITY = 0.7
_PATH_STEP = re.compile(r"\.?([A-Za-z_]\w*)|\[(-?\d{1,9})\]|\[(-?\d{0,9}):(-?\d{0,9})\]")


class Selector(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Where a segment is found in a request."""

    path: str | list[str]  # built-in segments or paths
    step: str | None = None  # only in this step's calls
    after: str = ""  # only the text between these two delimiters
    before: str = ""

    @property
    def paths(self) -> list[str]:
        """The path or paths, as a list."""
        return [self.path] if isinstance(self.path, str) else self.path


class Contract(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One workflow's cache contract. A limit that is left out is not checked."""

    contract_id: str
    workflow: str | None = None
    owner: str | None = None
    client_surface: str | None = None
    requested_model: str | None = None
    resolved_model_family: str | None = None
    pricing_source: str | None = None
    pricing_version: str | None = None
    pricing_checked_at: str | None = None
    effective_group: str | None = None
    stable_segments: list[str]
    variable_segments: list[str] = []
    segments: dict[str, str | list[str] | Selector] = {}
    minimum_cached_input_ratio: float
    threshold_reason: str | None = None
    maximum_output_tokens: Count | None = None  # in any one call
    maximum_retry_count: Count | None = None  # in the whole run
    allow_fallback: bool = False
    calls_per_day: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    format: int = FORMAT

    def __post_init__(self) -> None:
        if not 0 <= self.minimum_cached_input_ratio <= 1:
            raise ValueError("minimum_cached_input_ratio is a share of 1: write 0.7 for 70%")
        if both := set(self.stable_segments) & set(self.variable_segments):
            raise ValueError(f"{min(both)} is listed as both stable and variable: keep one")
        for name, selector in self.selectors.items():
            try:
                for path in selector.paths:
                    parse_path(path)
            except ValueError as error:
                raise ValueError(f"segments.{name}: {error}") from None

    @property
    def selectors(self) -> dict[str, Selector]:
        """Where each listed segment is found. A name that is neither defined nor built in is found nowhere."""
        names = [*self.stable_segments, *self.variable_segments]
        given = {name: self.segments.get(name, name if name in BUILT_IN else []) for name in names}
        return {name: value if isinstance(value, Selector) else Selector(value) for name, value in given.items()}


def read_contract(path: StrPath) -> Contract:
    """Read a contract. Notes of the user's own may stand beside its keys, but a misspelt limit would go unchecked."""
    stored = read_json(path)
    if isinstance(stored, dict) and "totals" in stored:
        raise CapkitError(f"{path}: this is a run record. Name the contract first, then the candidate.")
    for key in stored if isinstance(stored, dict) else ():
        close = get_close_matches(key.lower(), Contract.__struct_fields__, n=1, cutoff=_MISSPELT_SIMILARITY)
        if close and key not in Contract.__struct_fields__:
            raise CapkitError(f"{path}: unknown key `{key}`. Did you mean `{close[0]}`?")
    return convert(stored, Contract, path, "contract")


def convert(stored: Any, kind: type[T], path: StrPath, noun: str) -> T:
    """Check stored JSON against a record's fields."""
    check_format(stored, path)
    try:
        return msgspec.convert(stored, kind, strict=False)
    except msgspec.ValidationError as error:
        raise CapkitError(f"{path}: not a valid {noun}: {error}. Fix that field, or name another file.") from None


def own_request(api: str, body: Body) -> Request:
    """The application's own prompt: without capkit's route tag, and with a tool the same in any API's wrapping."""
    body = without_tag(api, body)
    request = Request(api, body | {"tools": None})
    request.blocks[:0] = _tool_blocks(orjson.dumps(body.get("tools")))
    return request


@lru_cache(maxsize=16)
def _tool_blocks(tools_json: bytes) -> tuple[Block, ...]:
    """Most calls repeat the same tools. The key is their text, because equal dicts may differ in order."""
    blocks = Request("messages", {"tools": orjson.loads(tools_json)}).blocks
    return tuple(replace(block, digest=_tool_digest(block)) for block in blocks)


def _tool_digest(block: Block) -> int:
    tool = block.value
    if not isinstance(tool, dict):
        return block.digest
    fields = tool | tool["function"] if isinstance(tool.get("function"), dict) else tool
    schema = fields.get("input_schema") or fields.get("parameters")
    if schema is None:
        return block.digest
    wrapping = ("type", "function", "input_schema", "parameters", "cache_control")
    rest = sorted((key, value) for key, value in fields.items() if value and key not in wrapping)
    return xxh3_64_intdigest(orjson.dumps([rest, schema]))


def find_segments(body: Body, request: Request, selectors: dict[str, Selector]) -> dict[str, list[Block]]:
    """Each segment's blocks. A built-in segment leaves out what a path has claimed for another."""
    paths = {path for selector in selectors.values() for path in selector.paths}
    selected = {path: _select(body, request.blocks, path) for path in paths if path not in BUILT_IN}
    whole = [selector for selector in selectors.values() if not (selector.after or selector.before)]
    claimed = {block.path for selector in whole for path in selector.paths for block in selected.get(path, ())}
    for name, own in built_in_segments(request.blocks, with_pack="knowledge_pack" in paths).items():
        selected[name] = [block for block in own if block.path not in claimed] or own
    segments = {}
    for name, selector in selectors.items():
        chosen = [block for path in selector.paths for block in selected.get(path, ())]
        if selector.after or selector.before:
            chosen = _text_between(chosen, selector.after, selector.before)
        if "cache_settings" in selector.paths:
            chosen.append(Block("other", "", "", request.settings_digest(), 0, None, None))
        segments[name] = chosen
    return segments


def built_in_segments(blocks: list[Block], *, with_pack: bool) -> dict[str, list[Block]]:
    """Assign the blocks by position alone. Markers play no part, because they move along a conversation."""
    system = [block for block in blocks if block.segment == "system"]
    messages = [block for block in blocks if block.segment == "messages"]
    question = question_of(messages)
    pack: list[Block] = []
    if with_pack and len(system) > 1:
        system, pack = system[:1], system[1:]
    elif with_pack:
        opening = list(takewhile(lambda block: block.role == "user", messages))
        pack = [block for block in opening[:-1] or opening if [block] != question]
    taken = {block.path for block in pack + question}
    return {
        "tool_schema": [block for block in blocks if block.segment == "tools"],
        "system_policy": system,
        "knowledge_pack": pack,
        "user_question": question,
        "conversation_tail": [block for block in messages if block.path not in taken],
    }


def question_of(blocks: list[Block]) -> list[Block]:
    """The user's last block, if there is one."""
    return next(([block] for block in reversed(blocks) if block.role == "user" and not block.is_tool_result), [])


def plain_path(block: Block) -> str:
    """A block's place, spelt as a contract spells it."""
    return re.sub(r"\['(\w+)'\]", r".\1", block.path).removeprefix("root.")


@lru_cache(maxsize=4096)
def parse_path(path: str) -> tuple[str | int | slice, ...]:
    """The steps of a path such as `messages[1].content[:-1]`. Raises ValueError."""
    if not path or _PATH_STEP.sub("", path):
        raise ValueError("write a built-in segment's name, or a path such as system[1] or messages[1].content[0:2]")
    return tuple(
        key or (int(index) if index else slice(int(start) if start else None, int(stop) if stop else None))
        for key, index, start, stop in _PATH_STEP.findall(path)
    )


def _select(body: Body, blocks: list[Block], path: str) -> list[Block]:
    """The blocks at or under a path. A value outside the prompt, such as a pack's id, is made into a block."""
    selected = []
    for place, value in _walk(body, "root", parse_path(path)):
        inside = [block for block in blocks if block.path.startswith(place) or place == f"{block.path}['text']"]
        text = as_text(value) or as_text(as_dict(value).get("text"))
        selected += inside or [Block("other", place, "", xxh3_64_intdigest(orjson.dumps(value)), 0, None, value, text)]
    return selected


def _text_between(blocks: list[Block], after: str, before: str) -> list[Block]:
    """The text between two delimiters, for a prompt that is built as one string; nothing if either is absent."""
    text = "\n".join(block.text or "" for block in blocks)
    start = text.find(after)
    end = text.find(before, start + len(after)) if before else len(text)
    if start < 0 or end < 0 or not blocks:
        return []
    span = text[start + len(after) : end].encode()
    return [replace(blocks[0], digest=xxh3_64_intdigest(span), size_bytes=len(span), value=None, text=None)]


def _walk(value: Any, place: str, steps: tuple[str | int | slice, ...]) -> Iterator[tuple[str, Any]]:
    if not steps:
        if value not in (None, "", []):
            yield place, value
        return
    step, rest = steps[0], steps[1:]
    if isinstance(step, str):
        if isinstance(value, dict):
            yield from _walk(value.get(step), f"{place}['{step}']", rest)
        elif step == "text" and isinstance(value, str):
            yield from _walk(value, place, rest)
        return
    # Plain text is the same prompt as a list of one text block.
    items = value if isinstance(value, list) else [value] if isinstance(value, str) else []
    for index in range(len(items))[slice(step, step + 1 or None) if isinstance(step, int) else step]:
        yield from _walk(items[index], f"{place}[{index}]" if items is value else place, rest)
