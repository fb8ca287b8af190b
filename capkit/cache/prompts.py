"""A prompt reduced to the places where a cache could match it. No text is kept."""

from array import array
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from capkit.apis.caching import cache_rule, caching_is_explicit, is_answer, request_ttl_s, text_bytes, way_of_asking
from capkit.apis.prompt import SEGMENTS, Block
from capkit.apis.requests import Body
from capkit.apis.segments import settings_digest

_RECENT_BLOCKS = 24  # a provider looks back about this far from a breakpoint
_CUT_BLOCKS = 2  # long texts, counted from the start, inside which an automatic cache's match is followed
_CUTS = [0, *(int(1024 * 1.3**step) for step in range(40))]
_LANDMARK = -1  # in place of a lifetime: a point that carries no marker but must be kept


class Prompt(Struct, gc=False):
    """The points of a prompt, each a prefix's digest, its size, and the lifetime of a marker there."""

    points: "array[int]"  # digest, size, lifetime; digest, size, lifetime...
    size: int = 0  # sizes are bytes of text, which stand in for tokens
    head_key: int = 0  # the head is the tools and the system prompt
    head_size: int = 0
    earlier_size: int = 0  # what the conversation's previous call sent, judging by the history
    marked_paths: tuple[str, ...] = ()
    way: str | None = None  # how the request asks for caching, if it does so itself
    ttl_s: int | None = None  # a lifetime asked for the request as a whole
    explicit: bool = False  # automatic caching is switched off


def read_prompt(request: Body, blocks: list[Block], model: str | None) -> Prompt:
    """Reduce a request. Where its cache may match inside a block, long texts get points of their own."""
    points = array("q")
    key, size, head_key, head_size, segment = xxh3_64_intdigest(str(model).encode("utf-8", "replace")), 0, 0, 0, ""
    head = sum(block.segment != "messages" for block in blocks)
    earlier, earlier_size = _blocks_sent_before(blocks), 0
    cuts_left = _CUT_BLOCKS if cache_rule(model).automatic is not False else 0
    for number, block in enumerate(blocks, 1):
        if block.segment != segment:
            key, segment = hash((key, *_salts(request, segment, block.segment))), block.segment
        if cuts_left and block.size_bytes > _CUTS[1] and (text := block.text):
            cuts_left -= 1
            _cut(text, key, size, block.size_bytes, points)
        key, size = hash((key, block.digest)), size + text_bytes(block)
        if number == head:
            head_key, head_size = key, size
        if number == earlier:
            earlier_size = size
        if block.ttl_s or number in (head, earlier, len(blocks)):
            points.extend((key, size, block.ttl_s or _LANDMARK))
        elif len(blocks) - number < _RECENT_BLOCKS or not number % (1 << max(0, number.bit_length() - 3)):
            points.extend((key, size, 0))  # further back, ever sparser, at the same places in every prompt
    marked = tuple([block.path for block in blocks if block.ttl_s])
    way = way_of_asking(request, bool(marked))
    return Prompt(
        points,
        size,
        head_key,
        head_size,
        earlier_size,
        marked,
        way,
        request_ttl_s(request),
        caching_is_explicit(request),
    )


def drop_idle_points(prompts: Sequence[Prompt]) -> None:
    """Keep only the points at which prompts part company or one is marked, which is usually two or three."""
    lengths = np.array([len(prompt.points) // 3 for prompt in prompts], dtype=np.int64)
    points = np.frombuffer(b"".join([prompt.points for prompt in prompts]), dtype=np.int64).reshape(-1, 3)
    if not len(points):
        return
    _, place, counts = np.unique(points[:, 0], return_inverse=True, return_counts=True)
    needed = np.zeros(len(counts), dtype=bool)
    needed[place[points[:, 2] != 0]] = True
    sharing = counts[place]
    needed[place[:-1][sharing[:-1] > sharing[1:]]] = True
    keep = needed[place]
    kept = points[keep].tobytes()
    bounds = np.concatenate(([0], np.cumsum(keep)))[np.concatenate(([0], np.cumsum(lengths)))] * points.strides[0]
    for prompt, (start, end) in zip(prompts, pairwise(bounds.tolist()), strict=True):
        prompt.points = array("q", kept[start:end])


def _salts(request: Body, left: str, entered: str) -> list[int]:
    """Digests of the settings that start to count between two segments."""
    order = ("", *SEGMENTS)
    return [settings_digest(request, name) for name in order[order.index(left) + 1 : order.index(entered) + 1]]


def _blocks_sent_before(blocks: list[Block]) -> int:
    """How many blocks come before the model's latest answer; none if it has not answered yet."""
    place = len(blocks) - 1
    while place >= 0 and not is_answer(blocks[place]):
        place -= 1
    while place > 0 and is_answer(blocks[place - 1]):
        place -= 1
    return max(place, 0)


def _cut(text: str, key: int, size: int, size_bytes: int, points: "array[int]") -> None:
    """Add points inside a long text, each about a third further in than the last."""
    for start, end in pairwise(_CUTS):
        if end >= len(text):
            return
        key = hash((key, xxh3_64_intdigest(text[start:end].encode())))
        points.extend((key, size + size_bytes * end // len(text), 0))
