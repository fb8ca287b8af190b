"""The trace: every call's time, counts and place in a tree of prefixes. It holds no text, nor any digest of text."""

import struct
from array import array
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import islice
from math import nan
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import msgspec
import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from capkit.apis.api import LONG_TTL_S
from capkit.apis.models import Model, model_facts
from capkit.apis.prompt import PLACES, SEGMENTS, Block, Request
from capkit.apis.requests import is_streamed
from capkit.apis.usage import PROBLEMS, Usage
from capkit.calls import Call, Row
from capkit.changes import Change, ChangeFinder
from capkit.errors import CapkitError
from capkit.files import FORMAT, OWNER_ONLY, StrPath, check_format, replacing

Array = NDArray[Any]

MAX_CALLS = 20_000_000
MOSTLY = 0.95  # of the traffic: with less than this known, a figure for all of it would mislead
MAX_MARKERS = 4  # no provider takes more
_CUT_CHARS = 512  # an automatic cache matches inside a block, about 128 tokens at a time
_REMEMBERED_PREFIXES = 300_000  # bounds memory only: a prefix that was forgotten is merged with itself at the end
_OPEN_CONVERSATIONS = 200_000
_NO_USAGE = Usage()

# What the trace holds of each call. NaN is not known, and prefix 0 is the empty one.
_FACTS = [
    ("time_s", "f8"),
    ("charged_usd", "f8"),
    ("ttft_s", "f4"),
    ("weight", "f4"),  # the production calls that it stands for
    ("input_tokens", "f4"),
    ("cache_read_tokens", "f4"),
    ("cache_write_tokens", "f4"),
    ("long_write_tokens", "f4"),
    ("output_tokens", "f4"),
    ("audio_input_tokens", "f4"),
    ("audio_output_tokens", "f4"),
    ("image_output_tokens", "f4"),
    ("searches", "f4"),
    ("server_work", "i2"),  # 1 if the provider added input of its own
    ("problem", "i2"),  # which of apis.usage.PROBLEMS its counters have; -1 if none
    ("group", "i4"),
    ("conversation", "i4"),
]
_PREFIXES = ("end", "head", "tools", "earlier")  # where these parts of the prompt end; see apis.prompt.Prefixes
PREFIX_FIELDS = (*_PREFIXES, "markers")
_TREE = ("parent", "size_bytes", "position")
_VARIANTS = ("attribution", "later_system")  # numbers that are equal where those blocks are; 0 if it has none


def _record(number: str) -> np.dtype:
    markers = [("markers", number, MAX_MARKERS), ("places", "i1", MAX_MARKERS), ("long", "?", MAX_MARKERS)]
    return np.dtype([*_FACTS, *((name, number) for name in (*_PREFIXES, *_VARIANTS)), *markers])


CALL, _CALL_WITH_DIGESTS = _record("i4"), _record("i8")
_pack_facts = struct.Struct("=2d11f2h2i").pack
_pack_prompt = struct.Struct(f"=6q{MAX_MARKERS}q{MAX_MARKERS}b{MAX_MARKERS}?").pack
_pack_prefix, _pack_repaired = struct.Struct("=4q").pack, struct.Struct("=3q").pack
_NO_PROMPT = _pack_prompt(*[0] * (6 + 3 * MAX_MARKERS))


class Group(NamedTuple):
    """Calls that one rule caches, one behaviour describes and one set of rates prices."""

    route: str
    workload: str
    model: str
    api: str
    stream: bool
    ttl_s: int | None = None  # the lifetime that each request asks for as a whole
    explicit: bool = False  # they switch automatic caching off
    premiums: tuple[str, ...] = ()


class Repair(NamedTuple):
    """Some of a trace's changes, undone in one workload's prompts."""

    route: str
    workload: str
    changes: tuple[int, ...]


class Trace(Struct, frozen=True, dict=True):
    """Calls, and the tree of their prefixes. Along any prompt, a longer prefix has a higher number."""

    calls: Array  # of CALL
    groups: list[Group]
    changes: list[Change]
    parent: Array  # by prefix: the next shorter one at which a prompt ends, is marked or parts from another,
    size_bytes: Array  # its text,
    position: Array  # and how far a provider's look-back counts it to be from the start
    # The cache model adds these two, which are not stored.
    rules: list[Model] = []  # by group
    tokens: Array = field(default_factory=lambda: np.zeros(0))  # by prefix
    # The tree also holds the prompts as they would be without their changes. No call sent those.
    repairs: list[Repair] = []
    repaired: Array = field(default_factory=lambda: np.zeros((0, 3), np.int32))  # a repair, a prefix, what it becomes

    def __repr__(self) -> str:
        return f"<Trace of {len(self.calls):,} calls over {len(self.parent) - 1:,} prefixes>"

    @cached_property
    def is_timed(self) -> bool:
        """Whether every call has its time."""
        return not np.isnan(self.calls["time_s"]).any()

    @cached_property
    def fork(self) -> Array:
        """For each prefix, the longest one, itself included, at which prompts part company or several end."""
        count = len(self.parent)
        ends, branches = np.bincount(self.calls["end"], minlength=count), np.bincount(self.parent, minlength=count)
        return nearest(self.parent, (ends > 1) | (branches > 1) | (np.arange(count) == 0))

    def per_call(self, by_group: Iterable[Any]) -> Array:
        """One value for each group, spread over the calls."""
        values = np.array(list(by_group))
        if values.ndim == 1 and len(values) and (values == values[0]).all():
            return np.full(len(self.calls), values[0], values.dtype)
        return values.take(self.calls["group"], axis=0)

    def is_of(self, groups: Collection[int]) -> Array:
        """Which calls are of these groups."""
        return self.per_call(np.isin(range(len(self.groups)), list(groups)))

    def of_groups(self, chosen: list[int]) -> "Trace":
        """Only these groups, and their calls."""
        if len(chosen) == len(self.groups):
            return self
        number = np.full(len(self.groups), -1, np.int32)
        number[chosen] = np.arange(len(chosen))
        calls = copy_of(self.calls, number[self.calls["group"]] >= 0)
        calls["group"] = number[calls["group"]]
        rules = [self.rules[at] for at in chosen] if self.rules else []
        return replace(self, calls=calls, groups=[self.groups[at] for at in chosen], rules=rules)

    def prefixes_without(self, changes: Collection[int], route: str, workload: str) -> Array:
        """What each prefix becomes if one workload's prompts lack these changes."""
        becomes = np.arange(len(self.parent), dtype=np.int32)
        # A call is listed under every combination of its changes, so the fullest one that applies goes last.
        for at, repair in sorted(enumerate(self.repairs), key=lambda pair: len(pair[1].changes)):
            if repair[:2] == (route, workload) and all(one in changes for one in repair.changes):
                _, prefix, other = self.repaired[self.repaired[:, 0] == at].T
                becomes[prefix] = other
        return becomes

    def without(self, changes: Collection[int], route: str, workload: str) -> "Trace":
        """The trace in which one workload's prompts lack these changes."""
        becomes = self.prefixes_without(changes, route, workload)
        calls, own = copy_of(self.calls), self.per_call(group[:2] == (route, workload) for group in self.groups)
        for name in PREFIX_FIELDS:
            calls[name][own] = becomes[calls[name][own]]
        return replace(self, calls=calls)

    def in_order(self, ids: Array | None = None) -> "Trace":
        """The calls by time, and their `ids` likewise. The rest stand for a few without a time; more void all times."""
        calls, timed = self.calls, ~np.isnan(self.calls["time_s"])
        if timed.mean() < MOSTLY:
            calls = calls.copy()
            calls["time_s"] = nan
        elif not (timed.all() and (np.diff(calls["time_s"]) >= 0).all()):
            order = np.argsort(calls["time_s"], kind="stable")[: timed.sum()]
            calls = copy_of(calls, order)
            calls["weight"] /= timed.mean()
            if ids is not None:
                ids[: len(order)] = ids[order]
        return replace(self, calls=calls)


class Conversation(Struct, gc=False):
    """A conversation so far."""

    number: int
    turns: int = 0


class Tracer:
    """Builds a trace one call at a time. A call costs only the blocks that no recent call has sent."""

    def __init__(self) -> None:
        self._calls = bytearray()
        self._groups: dict[tuple[Any, ...], int] = {}
        self._finder = ChangeFinder()
        self._repairs: dict[tuple[str, str, tuple[Change, ...]], int] = {}
        self._repaired = array("q")  # repair, digest, the digest that it becomes; repair...
        self._positions: dict[int, int] = {}  # of recent prefixes, by digest
        self._prefixes = array("q")  # digest, parent's digest, size, position; digest...
        self._open: dict[Any, Conversation] = {}
        self._conversations = 0

    def add(self, row: Row, request: Request | None, call: Call | None = None) -> Conversation:
        """Add a row with its parsed request, if that is whole, and what a log says of its call."""
        usage = call.usage if call else _NO_USAGE
        asks = (request.ttl_s, request.is_explicit) if request else (None, False)
        model = (request.model if request else call and call.model) or ""
        key = (
            call.route if call else "",
            row.workload,
            model,
            row.api,
            is_streamed(row.request),
            *asks,
            usage.premiums,
        )
        group = self._groups.setdefault(key, len(self._groups))
        conversation = self._follow(row, request)
        self._calls += _facts(row.timestamp_s, row.weight, call, group, conversation.number)
        if request and request.blocks:
            self._calls += _prompt(request)
            self._add_prompt(key[:3], conversation.number, request)
        else:
            self._calls += _NO_PROMPT
        if len(self._calls) > MAX_CALLS * _CALL_WITH_DIGESTS.itemsize:
            raise CapkitError(f"{call and call.where}: the log holds over {MAX_CALLS:,} calls. Use fewer days of it.")
        return conversation

    def _follow(self, row: Row, request: Request | None) -> Conversation:
        """The conversation that a call belongs to: by its id, or else by its request continuing an earlier one."""
        known, named = self._open, row.conversation
        conversation = known.get(named)
        if conversation is None and request is not None:
            own, earlier = request.turn_keys()
            # In a log that lists the newest call first, a turn waits for the one before it.
            conversation = known.pop(hash((row.workload, earlier)), None) if earlier is not None else None
            waiting = conversation is None
            conversation = conversation or known.pop(hash((own, row.workload)), None) or self._new()
            known[hash((row.workload, own))] = conversation
            if waiting and earlier is not None:
                known[hash((earlier, row.workload))] = conversation
        conversation = conversation or self._new()
        if named is not None:
            known[named] = conversation
        if len(known) > _OPEN_CONVERSATIONS:
            self._open = dict(islice(known.items(), len(known) // 2, None))
        conversation.turns += 1
        return conversation

    def _new(self) -> Conversation:
        self._conversations += 1
        return Conversation(self._conversations)

    def _add_prompt(self, workload: tuple[str, ...], conversation: int, request: Request) -> None:
        """Add a request's prefixes, and those that it would have without its changes."""
        finder, sent_before = self._finder, self._add_prefixes(request)
        repairs = finder.repairs(workload, request)
        steady = repairs[-1][1] if repairs else request
        if finder.learn(workload, conversation, steady, self._add_prefixes(steady) if repairs else sent_before):
            repairs = finder.repairs(workload, request)
        for changes, other in repairs:
            if other is not steady:
                self._add_prefixes(other)
            number = self._repairs.setdefault((workload[0], workload[1], changes), len(self._repairs))
            for digest, becomes in dict(zip(_landmarks(request), _landmarks(other), strict=False)).items():
                if digest != becomes:
                    self._repaired.frombytes(_pack_repaired(number, digest, becomes))

    def _add_prefixes(self, request: Request) -> int:
        """Add those that are new, and return how many of its blocks were sent before."""
        if len(self._positions) > _REMEMBERED_PREFIXES:
            self._positions.clear()
        blocks, chain, positions = request.blocks, request.prefixes, self._positions
        digests, sizes, sent_before = chain.digests, chain.sizes, len(blocks)
        while sent_before and digests[sent_before] not in positions:
            sent_before -= 1
        caches = model_facts(request.model).caches
        cuts = caches in (None, "any prefix")
        parent, position = digests[sent_before], positions.get(digests[sent_before], 0)
        for at in range(sent_before, len(blocks)):
            block, digest = blocks[at], digests[at + 1]
            if digest == parent:  # the provider ignores it
                continue
            position += not at or _counts_apart(blocks[at - 1], block, caches)
            if cuts and block.text and len(block.text) > _CUT_CHARS:
                parent = self._cut(request, block, parent, sizes[at], position)
            positions[digest] = position
            self._prefixes.frombytes(_pack_prefix(digest, parent, sizes[at + 1], position))
            parent = digest
        return sent_before

    def _cut(self, request: Request, block: Block, parent: int, size_bytes: int, position: int) -> int:
        """Add the prefixes that end inside a text, and return the longest."""
        data = (block.text or "").encode()
        settings = hash(tuple(map(request.settings_digest, SEGMENTS[: SEGMENTS.index(block.segment) + 1])))
        for end in range(_CUT_CHARS, len(data), _CUT_CHARS):
            digest = hash((parent, settings, xxh3_64_intdigest(data[end - _CUT_CHARS : end])))
            if digest not in self._positions:
                self._positions[digest] = position
                self._prefixes.frombytes(_pack_prefix(digest, parent, size_bytes + end, position))
            parent = digest
        return parent

    def finish(self) -> Trace:
        """The trace, with its calls in the order added. Digests give way to numbers, and idle prefixes are dropped."""
        self._positions.clear()
        self._open.clear()
        added = np.frombuffer(self._calls, _CALL_WITH_DIGESTS)
        digests, parents, sizes, positions = np.frombuffer(self._prefixes, np.int64).reshape(-1, 4).T
        known, first = np.unique(digests, return_index=True)

        def number(of: Array) -> Array:
            """Prefixes count from 1, in the order of their first use, which puts each after its parent."""
            at = np.searchsorted(known, of).clip(max=len(known) - 1)
            return np.where(known[at] == of, first[at] + 1, 0).astype(np.int32) if len(known) else 0 * of

        parent = np.append(np.int32(0), number(parents))
        kept = np.bincount(parent[first + 1], minlength=len(parent)) > 1
        kept[0] = True
        calls = np.empty(len(added), CALL)
        for name in CALL.names or ():
            calls[name] = number(added[name]) if name in PREFIX_FIELDS else added[name]
            if name in PREFIX_FIELDS:
                kept[calls[name]] = True
        for name in _VARIANTS:
            calls[name] = np.where(added[name], np.unique(added[name], return_inverse=True)[1] + 1, 0)
        repair, *moved = np.frombuffer(self._repaired, np.int64).reshape(-1, 3).T
        moved = [number(each) for each in moved]
        kept[moved[1]] = True
        renumbered = np.cumsum(kept, dtype=np.int32) - 1
        repaired = np.column_stack([repair.astype(np.int32), *(renumbered[each] for each in moved)])
        changes = list(dict.fromkeys(change for _, _, undone in self._repairs for change in undone))
        repairs = [Repair(route, name, tuple(map(changes.index, undone))) for route, name, undone in self._repairs]
        for name in PREFIX_FIELDS:
            calls[name] = renumbered[calls[name]]
        parent = renumbered[nearest(parent, kept)[parent[kept]]]
        size_bytes, position = (np.append(0, values[kept[1:]]).astype(np.int32) for values in (sizes, positions))
        groups = [Group(*key) for key in self._groups]
        return Trace(calls, groups, changes, parent, size_bytes, position, repairs=repairs, repaired=repaired)


def _facts(time_s: float | None, weight: float, call: Call | None, *numbers: int) -> bytes:
    usage = call.usage if call else _NO_USAGE
    amounts = (
        time_s,
        call and call.charged_usd,
        call and call.ttft_s,
        weight,
        usage.input_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.long_write_tokens,
        usage.output_tokens,
        usage.audio_input_tokens,
        usage.audio_output_tokens,
        usage.image_output_tokens,
        usage.server_tool_uses,
    )
    problem = PROBLEMS.index(usage.problem) if usage.problem else -1
    return _pack_facts(*[nan if amount is None else amount for amount in amounts], usage.server_work, problem, *numbers)


def _landmarks(request: Request) -> list[int]:
    """The digests of the prefixes that a call's record names."""
    chain = request.prefixes
    return list(map(chain.digests.__getitem__, (-1, chain.head, chain.tools, chain.earlier, *chain.marked)))


def _prompt(request: Request) -> bytes:
    chain = request.prefixes
    digests, markers = chain.digests, [0] * (3 * MAX_MARKERS)  # their digests, their places, and which are long
    for slot, count in enumerate(chain.marked[-MAX_MARKERS:]):
        is_long = (request.blocks[count - 1].ttl_s or 0) >= LONG_TTL_S
        markers[slot::MAX_MARKERS] = digests[count], PLACES.index(request.marker_place(count)), is_long
    return _pack_prompt(
        digests[-1],
        digests[chain.head],
        digests[chain.tools],
        digests[chain.earlier],
        chain.attribution,
        chain.later_system,
        *markers,
    )


def _counts_apart(before: Block, block: Block, caches: str | None) -> bool:
    """Whether a look-back counts a block apart from the one before. OpenAI counts messages; Anthropic joins runs."""
    if caches == "at messages":
        return block.role != before.role
    return block.text is not None or not (block.kind in ("tool_use", "tool_result") and block.kind == before.kind)


def copy_of(calls: Array, chosen: Array | None = None) -> Array:
    """A copy of these calls, or of some. As bytes, that is several times quicker than field by field."""
    whole = calls.view(np.dtype((np.void, calls.itemsize)))
    if chosen is None:
        return whole.copy().view(calls.dtype)
    return whole.take(np.flatnonzero(chosen) if chosen.dtype == bool else chosen).view(calls.dtype)


def most(holds: Array) -> bool:
    """Whether something holds for more than half of them."""
    return bool(2 * np.count_nonzero(holds) > len(holds))


def places(chosen: Array) -> Array | slice:
    """The index for a mask. Where it chooses everything, a slice spares NumPy from going item by item."""
    return slice(None) if chosen.all() else np.flatnonzero(chosen)


def only(calls: Array, chosen: Array) -> Array:
    """The calls that a mask chooses, to be read and not changed: if that is all of them, they are not copied."""
    return calls if chosen.all() else copy_of(calls, chosen)


def nearest(parent: Array, marked: Array) -> Array:
    """For each prefix, itself if it is marked, or else the longest marked one that it starts with. Or else 0."""
    ancestor = np.where(marked, np.arange(len(parent), dtype=np.int32), parent)
    while not np.array_equal(ancestor, further := ancestor[ancestor]):
        ancestor = further
    return ancestor


def trace_rows(rows: list[Row], route: str = "") -> Trace:
    """The trace of a sample, one call for each row, with the body that it gives for `route` if it has one."""
    tracer = Tracer()
    for row in rows:
        tracer.add(row, row.parsed(route))
    return tracer.finish()


def trace_replay(rows: Trace, calls: list[Call], row_of: list[int]) -> Trace:
    """The trace of replayed calls, given that of the rows and each call's place among those.

    Its groups keep each row's own API and model, and are the same on every route.
    """
    records = rows.calls[row_of]
    groups: dict[tuple[int, bool, tuple[str, ...]], int] = {}
    facts = bytearray()
    for call, (of_row, conversation) in zip(calls, records[["group", "conversation"]].tolist(), strict=True):
        group = groups.setdefault((of_row, call.stream, call.usage.premiums), len(groups))
        facts += _facts(call.started_s, call.row.weight, call, group, conversation)
    records[[name for name, _ in _FACTS]] = np.frombuffer(facts, _FACTS)
    named = [rows.groups[at]._replace(stream=stream, premiums=premiums) for at, stream, premiums in groups]
    return replace(rows, calls=records, groups=named)


class _Header(Struct):
    format: int
    groups: list[Group]
    changes: list[Change]
    repairs: list[Repair] = []


def trace_beside(sample: StrPath) -> Path:
    """Where `capkit sample` puts the trace of the log that a sample came from."""
    return Path(sample).with_suffix(".trace.npz")


def write_trace(trace: Trace, path: StrPath) -> None:
    """Store a trace as NumPy arrays that only their owner can read."""
    header = msgspec.json.encode(_Header(FORMAT, trace.groups, trace.changes, trace.repairs))
    arrays: dict[str, Any] = {name: getattr(trace, name) for name in ("calls", *_TREE, "repaired")}
    with replacing(path, OWNER_ONLY) as file:
        np.savez(file, header=np.frombuffer(header, np.uint8), **arrays)


def read_trace(path: StrPath) -> Trace:
    """Read a stored trace."""
    try:
        with np.load(path) as stored:
            fields = msgspec.json.decode(stored["header"].tobytes())
            check_format(fields, path)
            header = msgspec.convert(fields, _Header)
            tree = (stored[name] for name in _TREE)
            calls = stored["calls"][list(CALL.names or ())]  # an older trace has more fields
            trace = Trace(calls.astype(CALL, copy=False), header.groups, header.changes, *tree)
            return replace(trace, repairs=header.repairs, repaired=stored["repaired"]) if header.repairs else trace
    except FileNotFoundError:
        raise CapkitError(f"{path}: no such file. `capkit sample` writes a trace beside the sample.") from None
    except (OSError, EOFError, KeyError, TypeError, ValueError, BadZipFile, msgspec.MsgspecError):
        raise CapkitError(f"{path}: not a whole trace. Run `capkit sample` again, or remove this file.") from None
