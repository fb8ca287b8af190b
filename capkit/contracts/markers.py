"""How calls ask for their stable segments to be cached, and what one run asks for that another does not."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from capkit.apis.api import LONG_TTL_S
from capkit.apis.models import Model
from capkit.apis.prompt import Block, Request, is_attribution
from capkit.contracts.contract import plain_path, question_of
from capkit.contracts.record import Marker, Marking, Record
from capkit.groups import grouped
from capkit.text import duration

AUTOMATIC = "automatic caching"  # the place of a breakpoint that the provider sets, with its usual lifetime
_TOP_LEVEL, _IN_MESSAGES = "top level", "messages"
_OPTIONS, _RETENTION = "prompt_cache_options.ttl", "prompt_cache_retention"
_NAMES = {
    AUTOMATIC: "automatic caching",
    _TOP_LEVEL: "the top-level marker",
    _IN_MESSAGES: "the marker in the messages",
    _OPTIONS: f"`{_OPTIONS}`",
    _RETENTION: f"`{_RETENTION}`",
}


class CallMarkers(NamedTuple):
    """One call's markers. Which of them other calls can read is known only once the whole step has been seen."""

    blocks: tuple[tuple[str, int], ...]  # of each stable segment
    markers: list[tuple[Marker, int]]  # each with how many blocks outside the stable segments it depends on
    context: tuple[int, ...]  # the digests of those blocks, up to the user's question


class Loss(NamedTuple):
    """A marker of the baseline, and the candidate's calls of one step that ask for less."""

    step: str
    marker: Marker
    instead: Marker | None  # what covers the same blocks in those calls, if anything
    calls: int
    of_calls: int
    certain: bool  # False if both runs ask for it in only some calls, so that the mix of calls may explain it


def call_markers(request: Request, stable: dict[str, list[Block]], rule: Model) -> CallMarkers:
    """The breakpoints of one request, each with the blocks of the stable segments that lie before it."""
    blocks = request.blocks
    index = {block.path: at for at, block in enumerate(blocks)}
    places = {
        name: sorted(index[one.path] for one in of_segment if one.path in index) for name, of_segment in stable.items()
    }
    segment_at = {at: name for name, of_segment in places.items() for at in of_segment}
    stable_bytes = [0, *accumulate(block.text_bytes if at in segment_at else 0 for at, block in enumerate(blocks))]
    reads_any_prefix = rule.caches == "any prefix" and not request.is_explicit
    others = [at for at, block in enumerate(blocks) if at not in segment_at and not is_attribution(block.text)]
    markers = []
    for count, place, ttl_s in _breakpoints(request, rule):
        segment = segment_at.get(count - 1)
        if place is None and request.marker_place(count) == _TOP_LEVEL:
            place = _TOP_LEVEL
        elif place is None:
            # A conversation's marker moves with every turn, and is the same marker.
            place = plain_path(blocks[count - 1]) if segment or count <= request.prefixes.head else _IN_MESSAGES
        covers = tuple(
            (name, before) for name, of_segment in places.items() if (before := bisect_left(of_segment, count))
        )
        share = round(stable_bytes[count] / (stable_bytes[-1] or 1), 2)
        depends_on = 0 if segment or reads_any_prefix else bisect_left(others, count)
        markers.append((Marker(place, ttl_s, segment, covers, share), depends_on))
    question = next((index[block.path] for block in question_of(blocks)), len(blocks))
    context = tuple(blocks[at].digest for at in others if at < question)
    return CallMarkers(tuple((name, len(of_segment)) for name, of_segment in places.items()), markers, context)


def _breakpoints(request: Request, rule: Model) -> Iterator[tuple[int, str | None, int]]:
    """Where an entry ends, as a count of blocks; what asks for it, unless that is a marker; and its lifetime."""
    # Of the providers that cache by themselves, only those that document a lifetime let a request choose it.
    asked_s = request.ttl_s if rule.caches != "at markers" and rule.ttl_documented else None
    whole_s = asked_s or (int(rule.ttl_s) if rule.automatic else 0)
    implicit = whole_s and not request.is_explicit
    if implicit:
        place = AUTOMATIC if not asked_s else _OPTIONS if "prompt_cache_options" in request.body else _RETENTION
        head = request.prefixes.head if rule.caches != "any prefix" else 0
        yield from ((count, place, whole_s) for count in (head, len(request.blocks)) if count)
    if not (implicit and rule.caches == "any prefix"):
        for count in request.prefixes.marked:
            yield count, None, max(request.blocks[count - 1].ttl_s or 0, whole_s)


def step_markings(step: str, calls: list[CallMarkers]) -> list[Marking]:
    """Group a step's calls by their markers. A marker is shared if every call has the same text before it."""
    columns = zip(*(call.context for call in calls), strict=False)
    common = len(list(takewhile(lambda digests: len(set(digests)) == 1, columns)))
    counts = Counter(
        (call.blocks, tuple(dict.fromkeys(replace(one, shared=needs <= common) for one, needs in call.markers)))
        for call in calls
    )
    return [Marking(step, count, blocks, markers) for (blocks, markers), count in counts.most_common()]


def _reaches(marker: Marker, wanted: Marker, marking: Marking) -> bool:
    """Whether a marker of these calls caches the blocks that `wanted` did, for as many other calls."""
    has, covers = dict(marking.blocks), dict(marker.covers)
    as_far = all(covers.get(name, 0) >= min(count, has.get(name, 0)) for name, count in wanted.covers)
    return as_far and (marker.shared or not has.get(wanted.segment or ""))


def _replaces(marker: Marker, wanted: Marker, marking: Marking) -> bool:
    as_long = marker.ttl_s >= wanted.ttl_s or marker.place == wanted.place == AUTOMATIC
    return as_long and _reaches(marker, wanted, marking)


def _without_marker(wanted: Marker, markings: list[Marking]) -> list[Marking]:
    """The calls that send a segment which `wanted` covered, and ask for less."""
    return [
        marking
        for marking in markings
        if any(dict(marking.blocks).get(name) for name, _ in wanted.covers)
        and not any(_replaces(marker, wanted, marking) for marker in marking.markers)
    ]


def _necessary_markers(marking: Marking) -> list[Marker]:
    """The markers that do something for a stable segment which no other does."""

    def strength(marker: Marker) -> tuple[int, int, bool, bool]:
        return sum(count for _, count in marker.covers), marker.ttl_s, bool(marker.segment), marker.shared

    needed: list[Marker] = []
    for marker in sorted(marking.markers, key=strength, reverse=True):
        if not any(_replaces(other, marker, marking) for other in needed):
            needed.append(marker)
    return needed


def _calls(markings: list[Marking]) -> int:
    return sum(marking.calls for marking in markings)


def _steps(baseline: Record, candidate: Record) -> Iterator[tuple[str, list[Marking], list[Marking]]]:
    """Each step of the candidate, with the baseline's step of that name or else the whole baseline."""
    if baseline.markings and candidate.markings:
        before = grouped(baseline.markings, lambda marking: marking.step)
        for step, markings in grouped(candidate.markings, lambda marking: marking.step).items():
            yield step, before.get(step, baseline.markings), markings


def find_losses(baseline: Record, candidate: Record) -> Iterator[Loss]:
    """Each marker of the baseline whose stable segments are cached for less long, or not at all."""
    same_model = all(getattr(baseline, key) == getattr(candidate, key) for key in ("requested_model", "resolved_model"))
    for step, before, now in _steps(baseline, candidate):
        for marker in dict.fromkeys(marker for marking in before for marker in _necessary_markers(marking)):
            lacking, lacked = _without_marker(marker, now), _calls(_without_marker(marker, before))
            if _calls(lacking) * _calls(before) <= lacked * _calls(now):
                continue
            # Another model has its own usual lifetime, and a new step need ask only for what every step did.
            if (marker.place == AUTOMATIC and not same_model) or (lacked and any(one.step != step for one in before)):
                continue
            worst = lacking[0]
            covering = [one for one in worst.markers if _reaches(one, replace(marker, segment=None), worst)]
            instead = max(covering, key=lambda one: (one.shared, one.ttl_s), default=None)
            yield Loss(step, marker, instead, _calls(lacking), _calls(now), not lacked or len(lacking) == len(now))


def route_shortens(baseline: Record, candidate: Record) -> bool:
    """Whether a longer lifetime that the baseline got is still asked for, and the candidate's usage denies it."""
    got_before = baseline.markings and baseline.reuse and baseline.reuse.long_lived
    denied = got_before and candidate.reuse and candidate.reuse.short_lived
    return bool(denied) and not any(find_losses(baseline, candidate))


def is_long(marker: Marker) -> bool:
    """Whether it asks for the lifetime that is sold at the higher write rate."""
    return marker.ttl_s >= LONG_TTL_S and marker.place != AUTOMATIC


def is_shortened(loss: Loss) -> bool:
    """Whether the segments are still cached, but for less long."""
    return bool(loss.instead and (loss.instead.shared or not loss.marker.segment))


def describe(loss: Loss) -> str:
    """Say which marker it is, and what became of it."""
    marker, instead = loss.marker, loss.instead
    calls, was = f"In {loss.calls:,} of {loss.of_calls:,} calls", duration(marker.ttl_s)
    if instead is None:
        return f"{calls}, no marker covers what {_name(marker)} cached for {was} in the baseline."
    if not is_shortened(loss):
        return (
            f"{calls}, {_name(marker)} is gone. That leaves {_name(instead)}, which follows text that varies, "
            "so each new conversation writes the segment again."
        )
    by = "" if instead.place == marker.place else f" with {_name(marker)}"
    return f"{calls}, {_name(instead)} gives a lifetime of {duration(instead.ttl_s)}. The baseline had {was}{by}."


def harmless_changes(baseline: Record, candidate: Record) -> list[str]:
    """What changed in the markers of the steps that lost nothing."""
    notes, losing = [], {loss.step for loss in find_losses(baseline, candidate)}
    for step, before, now in _steps(baseline, candidate):
        if step in losing:
            continue
        old, new = _longest_by_place(before), _longest_by_place(now)
        for place, marker in new.items():
            lifetime = duration(marker.ttl_s)
            if place not in old:
                notes.append(f"Added: {_name(marker)}, with a lifetime of {lifetime}.")
            elif marker.ttl_s != old[place].ttl_s and place != AUTOMATIC:
                notes.append(f"Changed: {_name(marker)}, from {duration(old[place].ttl_s)} to {lifetime}.")
        if all(marking.step == step for marking in before):
            notes += [f"Removed: {_name(marker)}." for place, marker in old.items() if place not in new]
    return list(dict.fromkeys(notes))


def _longest_by_place(markings: list[Marking]) -> dict[str, Marker]:
    markers = (marker for marking in markings for marker in marking.markers)
    return {marker.place: marker for marker in sorted(markers, key=lambda marker: marker.ttl_s)}


def _name(marker: Marker) -> str:
    return _NAMES.get(marker.place, f"the marker on `{marker.place}`")


def lifetime_shares(marking: Marking, usual_s: float) -> dict[float, float]:
    """The share of these calls' cached stable text that has each lifetime. Empty if nothing is marked."""
    markers = sorted(marking.markers, key=lambda marker: marker.ttl_s, reverse=True)
    whole, reached = max((marker.stable_share for marker in markers), default=0), 0.0
    shares: dict[float, float] = {}
    for marker in markers:
        ttl_s = usual_s if marker.place == AUTOMATIC else marker.ttl_s
        if not whole:
            return {ttl_s: 1.0}
        if marker.stable_share > reached:
            shares[ttl_s] = shares.get(ttl_s, 0) + (marker.stable_share - reached) / whole
            reached = marker.stable_share
    return shares
