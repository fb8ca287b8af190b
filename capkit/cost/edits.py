"""What an application could change about its requests, each as a correction of the trace and a sentence."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.apis.models import Model
from capkit.apis.prompt import PLACES
from capkit.changes import ID, KEY_ORDER, NUMBER, OTHER, SETTING, TAIL, TIMESTAMP, TOOL_ORDER
from capkit.cost.inferred import REBUILT
from capkit.text import duration
from capkit.trace import LONG_TTL_S, MOSTLY, Array, Group, Trace, copy_of, most, nearest, only

NEVER_REUSED = 0.98  # of a workload's prompts: ids that are this new are not tenants, and the rest are retries
_SHORT_LIVED = 0.1  # of a log's span: a session's id is gone sooner, and a tenant's comes back all through it
_REPEATED = -1  # in place of a position: wherever the next turn begins to differ from this one
_MOST_PLACES = 2  # for a marker, beside the end of the system prompt

_MAYBE_MORE = " Another marker, lifetime or prompt may save far more, but only whole requests can show that."
_BEHIND = "in `{path}` behind the part of the prompt that calls share."
_REPAIRS = {
    TIMESTAMP: ("move_timestamp", f"Move the timestamp {_BEHIND}"),
    ID: ("move_id", f"Move the id {_BEHIND}"),
    NUMBER: ("move_id", f"Move the number that varies {_BEHIND}"),
    OTHER: ("move_id", f"Move the name or other text that varies {_BEHIND}"),
    TOOL_ORDER: ("fix_tool_order", "Send the tools in `{path}` in the same order on every call."),
    KEY_ORDER: ("fix_key_order", "Serialise the keys in `{path}` in the same order on every call."),
    SETTING: ("keep_setting", "Keep `{path}` the same from call to call. It is part of the cache's key."),
    TAIL: ("move_marker", "Split `{path}` into two blocks, at the point where its text begins to vary."),
    REBUILT.kind: (
        "stop_rebuilds",
        "Stop conversations from caching their prefix again while its entry is alive. Log whole requests to see "
        "whether the prompt changes between turns, or the route loses the entry.",
    ),
}


class Edit(NamedTuple):
    """One thing to change in a workload."""

    code: str
    message: str
    path: str | None = None
    change: int | None = None  # which of the trace's changes it undoes, or else
    apply: Callable[[Trace], Trace] | None = None  # what it does, which returns the trace itself if that is nothing


def corrected(trace: Trace, group: Group, edits: list[Edit]) -> Trace | None:
    """The trace in which a group's workload has these edits. None if one of them changes nothing."""
    if changes := [edit.change for edit in edits if edit.change is not None]:
        trace = trace.without(changes, group.route, group.workload)
    for edit in edits:
        if edit.apply and trace is (trace := edit.apply(trace)):
            return None
    return trace


def calls_of(trace: Trace, group: Group) -> Array:
    """Which calls are of a group's workload, and have prefixes."""
    return trace.per_call(one[:2] == group[:2] for one in trace.groups) & (trace.calls["end"] > 0)


def repairs(trace: Trace, group: Group) -> list[Edit]:
    """An edit for each change in a workload's prompts."""
    own = (at for repair in trace.repairs if repair[:2] == group[:2] for at in repair.changes)
    edits = []
    for at in dict.fromkeys(own):
        _, path, kind = trace.changes[at]
        code, message = _REPAIRS[kind]
        edits.append(Edit(code, message.format(path=path), path or None, at))
    return edits


def is_accident(trace: Trace, group: Group, edit: Edit) -> bool:
    """Whether a change is surely not meant. A prompt for each tenant differs by an id too, but it comes back."""
    if trace.changes[edit.change or 0].kind not in (ID, NUMBER, OTHER, SETTING):
        return True
    calls, opening = _openings(trace, group, edit)
    uses = np.unique(opening.astype(np.int64) << 32 | calls["conversation"])
    return len(np.unique(uses >> 32)) >= NEVER_REUSED * len(uses)


def is_short_lived(trace: Trace, group: Group, edit: Edit) -> bool:
    """Whether each value of a change is in use for a small part of the log, as a session's id is."""
    calls, opening = _openings(trace, group, edit)
    first, last = (np.unique(each, return_index=True)[1] for each in (opening, opening[::-1]))
    spans_s = calls["time_s"][::-1][last] - calls["time_s"][first]
    return bool((spans_s < _SHORT_LIVED * np.ptp(calls["time_s"])).mean() >= MOSTLY)


def is_seldom_warm(trace: Trace, group: Group, edit: Edit, ttl_s: float) -> bool:
    """Whether most calls would miss with this change alone, since its value was not in use within the lifetime."""
    calls, opening = _openings(trace, group, edit)
    order = np.argsort(opening, kind="stable")
    is_warm = (np.diff(opening[order]) == 0) & (np.diff(calls["time_s"][order]) < ttl_s)
    return most(np.append(True, ~is_warm))


def _openings(trace: Trace, group: Group, edit: Edit) -> tuple[Array, Array]:
    """A workload's calls with only this change left, and each one's prefix up to the end of the part that changes."""
    others = [one for one in repairs(trace, group) if one != edit]
    calls = only((corrected(trace, group, others) or trace).calls, calls_of(trace, group))
    if trace.changes[edit.change or 0].segment != "messages":
        return calls, calls["head"]
    later = np.where(calls["markers"] > calls["head"][:, None], calls["markers"], calls["end"][:, None])
    return calls, later.min(axis=1)


def takes_markers(calls: Array, rule: Model) -> bool:
    """Whether it is known how these calls' requests can say what to cache."""
    if rule.caches is None:
        return bool(calls["markers"].any())
    is_listed = bool(rule.source)  # and not merely seen to cache
    return rule.caches == "at markers" or (rule.caches == "at messages" and is_listed)


def markers(trace: Trace, group: Group, rule: Model, *, has_prompts: bool) -> Iterator[Edit]:
    """Markers to add or move, given the trace in which the prompts are steady."""
    own = calls_of(trace, group)
    calls, spelt = only(trace.calls, own), _spelling(group, rule)
    is_implied = rule.automatic and not (group.explicit and has_prompts)
    places = [None, *_shared_positions(trace, calls, rule)] if has_prompts and not rule.automatic else [None]
    for position in places:
        prefix = _prefix_at(trace, calls, position)
        if not (trace.tokens[prefix] >= rule.min_tokens).any():
            continue
        place = _place_in_words(trace, calls, prefix) if has_prompts else "the part that calls share"
        place = "what the next turn sends again unchanged" if position == _REPEATED else place
        is_marked = (calls["markers"] == prefix[:, None]).any(axis=1)[prefix > 0].mean() >= MOSTLY
        if has_prompts and not is_marked and not is_implied:
            yield Edit("add_marker", f"Put {spelt} at the end of {place}.", apply=partial(_marking, group, position))
        # A read saves more than a write wastes, so markers that are read as much as written are worth keeping.
        beyond = np.nansum((calls["cache_read_tokens"] - trace.tokens[prefix]).clip(min=0))
        if beyond <= np.nansum(calls["cache_write_tokens"]):
            message = f"Put {spelt} at the end of {place}, and none after it: what follows is seldom read."
            if is_marked:
                message = f"Remove the markers that come after {place}. What they write is seldom read."
            message += _MAYBE_MORE * (not has_prompts)
            message += " Set `prompt_cache_options.mode` to `explicit`." * rule.automatic
            yield Edit("move_marker", message, apply=partial(_marking, group, position, alone=True))
    if not is_implied and (calls["earlier"] > 0).any():
        message = f"Put {spelt} on the last block of the newest message, in every turn, so that the history is cached."
        message += " This takes each turn to repeat the last, which usage alone cannot show." * (not has_prompts)
        yield Edit("mark_history", message, apply=partial(_marking_history, group))


def lifetimes(group: Group, rule: Model, *, may_shorten: bool) -> Iterator[Edit]:
    """The other lifetime, where there is one."""
    if not rule.long_ttl_s or (rule.automatic and group.api != "responses"):  # only that API of OpenAI's offers it
        return
    where = "in `prompt_cache_options.ttl`" if rule.automatic else "in the `ttl` of every marker"
    message = f"Ask for a lifetime of {duration(rule.long_ttl_s)}, {where}. Entries expire in the pauses between calls."
    yield Edit("lengthen_lifetime", message, apply=partial(_lasting, group, long=True))
    if may_shorten:
        message = f"Ask for a lifetime of {duration(rule.ttl_s)}, {where}. The longer one costs more than it saves."
        yield Edit("shorten_lifetime", message, apply=partial(_lasting, group, long=False))


def no_cache(group: Group, rule: Model, *, has_prompts: bool) -> Edit:
    """No caching at all."""
    how = (
        "set `prompt_cache_options.mode` to `explicit`, with no breakpoint" if rule.automatic else "remove the markers"
    )
    message = f"Stop caching: {how}. Too few writes are read to repay their price."
    message += _MAYBE_MORE * (not has_prompts)
    return Edit("stop_caching", message, apply=partial(_unmarked, group))


def _spelling(group: Group, rule: Model) -> str:
    if rule.automatic:
        return "a `prompt_cache_breakpoint`"
    return "a `cachePoint`" if group.api == "converse" else "a `cache_control` marker"


def _shared_positions(trace: Trace, calls: Array, rule: Model) -> list[int]:
    """Where conversations most often begin to differ, other than at the end of the system prompt."""
    follows = np.isin(calls["earlier"], calls["end"])  # examples look like a history too, but no call sent them alone
    opening = only(calls, ~follows)
    shared = trace.fork[trace.parent[opening["end"]]]
    shared = shared[(shared != opening["head"]) & (trace.tokens[shared] >= rule.min_tokens)]
    at_stake = np.bincount(trace.position[shared], trace.tokens[shared])
    positions = [at for at in np.argsort(-at_stake)[:_MOST_PLACES].tolist() if at_stake[at]]
    # Some applications add something to the newest message that they leave out of the history.
    return positions + [_REPEATED] * most(~follows[calls["earlier"] > 0])


def _prefix_at(trace: Trace, calls: Array, position: int | None) -> Array:
    """Each call's head, or its prefix of so many blocks. One that nothing shares is kept only as part of a longer."""
    if position is None:
        return calls["head"]
    if position == _REPEATED:
        return np.maximum(trace.fork[trace.parent[calls["end"]]] * (calls["earlier"] > 0), calls["head"])
    return nearest(trace.parent, (trace.position <= position) | (trace.position[trace.parent] < position))[calls["end"]]


def _place_in_words(trace: Trace, calls: Array, prefix: Array) -> str:
    def typical(of: Array) -> int:
        return int(np.bincount(trace.position[of]).argmax())

    at, tools, head = typical(prefix), typical(calls["tools"]), typical(calls["head"])
    if at <= tools:
        return "the tools" if at == tools else f"tool {at}"
    if at <= head:
        return "the system prompt" if at == head else f"block {at - tools} of the system prompt"
    return f"block {at - head} of the messages"


def _marking(group: Group, position: int | None, trace: Trace, *, alone: bool = False) -> Trace:
    prefix, own, marked = _prefix_at(trace, trace.calls, position), calls_of(trace, group), trace.calls["markers"]
    is_long = (trace.calls["long"] & (marked >= prefix[:, None])).any(axis=1)
    if alone and trace is (trace := _unmarked(group, trace, behind=prefix)):
        return trace
    return _with_marker(trace, prefix * own, "system", is_long)


def _marking_history(group: Group, trace: Trace) -> Trace:
    return _with_marker(
        trace, trace.calls["end"] * calls_of(trace, group), "messages", np.zeros(len(trace.calls), bool)
    )


def _with_marker(trace: Trace, prefix: Array, place: str, is_long: Array) -> Trace:
    """Where a request has no marker to spare, its first gives way."""
    at = np.flatnonzero((prefix > 0) & (trace.calls["markers"] != prefix[:, None]).all(axis=1))
    if not len(at):
        return trace
    calls = copy_of(trace.calls)
    slot = calls["markers"][at].argmin(axis=1)
    for name, value in (("markers", prefix[at]), ("places", PLACES.index(place)), ("long", is_long[at])):
        calls[name][at, slot] = value
    return replace(trace, calls=calls)


def _unmarked(group: Group, trace: Trace, behind: Array | None = None) -> Trace:
    """Without markers, or those behind a prefix, and without the breakpoints that a provider implies."""
    dropped = (trace.calls["markers"] > (0 if behind is None else behind[:, None])) & calls_of(trace, group)[:, None]
    groups = [
        one._replace(explicit=True) if one[:2] == group[:2] and rule.caches == "at messages" else one
        for one, rule in zip(trace.groups, trace.rules, strict=True)
    ]
    if not dropped.any() and groups == trace.groups:
        return trace
    calls = copy_of(trace.calls)
    calls["markers"][dropped] = calls["long"][dropped] = 0
    return replace(trace, calls=calls, groups=groups)


def _lasting(group: Group, trace: Trace, *, long: bool) -> Trace:
    changed = (trace.calls["markers"] > 0) & (trace.calls["long"] != long) & calls_of(trace, group)[:, None]
    groups = [
        one._replace(ttl_s=LONG_TTL_S if long else None)
        if one[:2] == group[:2] and rule.automatic and ((one.ttl_s or 0) >= LONG_TTL_S) != long
        else one
        for one, rule in zip(trace.groups, trace.rules, strict=True)
    ]
    if not changed.any() and groups == trace.groups:
        return trace
    calls = copy_of(trace.calls)
    calls["long"][changed] = long
    return replace(trace, calls=calls, groups=groups)
