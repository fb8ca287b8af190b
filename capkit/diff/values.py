"""Compare the values of leaves that both sides have."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import gt, ne
from statistics import median_low
from typing import Any

import msgspec

from capkit.apis.answers import SIGNED_ID
from capkit.apis.values import parsed
from capkit.diff.chance import UNLIKELY, chance, is_sure
from capkit.diff.hits import SAME_CALL, Hit, pair_count
from capkit.diff.lines import Line, line_of, mapping_text, size_text

_ALWAYS_NEW = ("id", "time")
_FOLLOW_THE_ANSWER = ("output_tokens", "reasoning_tokens", "total_tokens", "searches", "detail")
_MAX_MAPPINGS = 12  # a string with more distinct changes than this is no enumeration


def value_lines(hits: list[Hit], varies: bool, steady: bool) -> Iterator[Line]:
    """Judge one pattern's leaves that stayed in place, or its leaves that moved."""
    leaf, moved = hits[0].step.leaf, hits[0].step.event == "moved"
    if leaf.role == "tool_id" and (rewritten := _rewritten_ids(hits)):
        line = line_of(rewritten, "changed", "rewritten", True)
        yield msgspec.structs.replace(line, change="values_changed")
        if not moved:
            return
    if moved:
        yield from _moved_lines(hits)
    elif differing := _differing(hits):
        if leaf.role in _ALWAYS_NEW:
            yield line_of(differing, "noise", "new on every call")
        elif all(hit.step.leaf.type_name == "number" for hit in differing):
            yield _number_line(differing, varies)
        elif leaf.feature or leaf.role == "text" or leaf.type_name in ("dict", "list"):
            yield from _content_lines(differing, varies, steady)
        else:
            yield from _enumeration_lines(hits, differing, varies)


def _differing(hits: list[Hit]) -> list[Hit]:
    """Narrow the hits to the pairs whose two values differ."""
    differing = []
    for hit in hits:
        before, after = hit.values()
        if before != after:
            differing.append(hit.where(map(ne, before, after)))
    return differing


def _columns(hits: list[Hit]) -> tuple[list[Any], list[Any]]:
    """Return all the hits' values, the baseline's and the route's."""
    before: list[Any] = []
    after: list[Any] = []
    for hit in hits:
        ours, theirs = hit.values()
        before += ours
        after += theirs
    return before, after


def _moved_lines(hits: list[Hit]) -> Iterator[Line]:
    """Report a move. A number that moved is also compared, and texts that were joined get a line of their own."""
    numbers = [hit for hit in hits if hit.step.to and hit.step.to.type_name == hit.step.leaf.type_name == "number"]
    if hits[0].step.leaf.role not in _ALWAYS_NEW and (differing := _differing(numbers)):
        line = _number_line(differing, True)
        yield line_of(hits, "moved", line.note, line.sure, line.values if line.verdict != "noise" else "")
    else:
        yield line_of(hits, "moved")
    if hits[0].step.leaf.role == "server_input" and (
        exposed := [hit for hit in hits if hit.step.to and hit.step.to.feature == "tool_call"]
    ):
        yield line_of(exposed, "changed", "exposed", True)
    if merged := [hit for hit in hits if hit.step.note == "merged"]:
        line = line_of(merged, "changed", "merged", any(hit.group.sameness for hit in merged))
        yield msgspec.structs.replace(line, change="iterable_item_removed")


def _number_line(hits: list[Hit], varies: bool) -> Line:
    """Judge a number. One that always varies is noise unless it keeps moving the same way."""
    before, after = _columns(hits)
    leaf = hits[0].step.leaf
    rises = sum(map(gt, after, before))
    fewer, more = sorted((rises, len(before) - rises))
    old, new = median_low(before), median_low(after)
    shifted = 2 * chance(more, fewer) < UNLIKELY or any(hit.group.sameness == SAME_CALL for hit in hits)
    sampled = leaf.role in _FOLLOW_THE_ANSWER or bool(leaf.feature)
    leap = not fewer and not sampled and more > 2 and max(abs(old), abs(new)) >= 3 * min(abs(old), abs(new))
    by_chance = (varies or sampled or fewer > 0) and not shifted and not leap
    values = f"{size_text(old, before)} -> {size_text(new, after)}"
    return line_of(hits, "noise" if by_chance else "changed", "shifted" if shifted else "", shifted, values)


def _content_lines(hits: list[Hit], varies: bool, steady: bool) -> Iterator[Line]:
    """Judge what the model wrote, which differs between two calls unless they are known to be one."""
    kinds: dict[tuple[bool, bool], list[Hit]] = defaultdict(list)
    for hit in hits:
        leaf = hit.step.leaf
        exact = hit.group.sameness == SAME_CALL or not (leaf.feature or varies)
        if exact and (leaf.role == "tool_arguments" or leaf.type_name in ("dict", "list")):
            before, after = ([_whole(value) for value in column] for column in hit.values())
            shrunk = list(map(_is_part_of, after, before))
            kinds[True, True].append(hit.where((s and a != b for s, a, b in zip(shrunk, after, before, strict=True))))
            kinds[True, False].append(hit.where(not s for s in shrunk))
        else:
            kinds[exact, False].append(hit)
    for (exact, lost), same in kinds.items():
        if not (same := [hit for hit in same if hit.places()]):
            continue
        if lost:
            line = line_of(same, "lost", "keys inside", any(hit.group.sameness == SAME_CALL for hit in same))
            yield msgspec.structs.replace(line, change="dictionary_item_removed")
        elif exact or (steady and chance(pair_count(same), 0) < UNLIKELY):
            yield line_of(same, "changed")
        else:
            yield line_of(same, "noise", "the model's own words")


def _whole(value: Any) -> Any:
    """Return an object that is compared whole, which may be held in a string."""
    return value[0] if type(value) is tuple else parsed(value)


def _is_part_of(part: Any, whole: Any, depth: int = 0) -> bool:
    """Say whether `part` is `whole` with at most some members and items removed."""
    if depth < 32 and type(part) is type(whole) is dict:
        return all(key in whole and _is_part_of(value, whole[key], depth + 1) for key, value in part.items())
    if depth < 32 and type(part) is type(whole) is list:
        rest = iter(whole)
        return all(any(_is_part_of(item, other, depth + 1) for other in rest) for item in part)
    return bool(part == whole)


def _rewritten_ids(hits: list[Hit]) -> list[Hit]:
    """Find tool-call ids that the provider did not issue: another id for the same call, or another style of id."""
    rewritten = []
    for hit in hits:
        pairs = zip(*hit.values(), strict=True)
        if hit.group.sameness == SAME_CALL and hit.group.shape.api:
            part = hit.where((str(one) != str(other).partition(SIGNED_ID)[0] and one != other for one, other in pairs))
        else:
            part = hit.where((_id_style(one) not in ("", _id_style(other)) for one, other in pairs))
        if part.places():
            rewritten.append(part)
    return rewritten


def _id_style(value: Any) -> str:
    """Return an id's prefix, such as toolu_, if it has one."""
    prefix = str(value).partition("_")[0]
    return prefix if 3 <= len(prefix) <= 8 and prefix.isalpha() and prefix.islower() and prefix != value else ""


def _enumeration_lines(hits: list[Hit], differing: list[Hit], varies: bool) -> Iterator[Line]:
    """Judge a string or a flag. A one-to-one rename is cosmetic; several values that become one are a loss."""
    before, after = _columns(differing)
    if len(set(zip(map(str, before), map(str, after), strict=True))) > _MAX_MAPPINGS:
        scattered = varies or (len(set(map(str, before))) > _MAX_MAPPINGS and len(set(map(str, after))) > _MAX_MAPPINGS)
        certain = any(hit.group.sameness == SAME_CALL for hit in differing)
        yield line_of(differing, "noise" if scattered and not certain else "changed")
        return
    mappings: dict[tuple[str, ...], list[Hit]] = defaultdict(list)
    for hit in hits:
        for key, part in hit.split(*hit.values()).items():
            mappings[key].append(part)
    sources, images = Counter(new for _, new in mappings), Counter(old for old, _ in mappings)
    for (old, new), same in mappings.items():
        if old == new:
            continue
        count, against = pair_count(same), pair_count(mappings.get((new, old), []))
        certain = any(hit.group.sameness == SAME_CALL for hit in same)
        plain = same[0].step.leaf.role not in ("model", "detail")
        if (varies or against) and not certain and chance(count, against) >= UNLIKELY:
            yield line_of(same, "noise")
        elif plain and images[old] == 1 and sources[new] > 1 and (certain or count > 1):
            yield line_of(same, "lost", "collapsed", certain or is_sure(count, 0, count), mapping_text(old, new))
        else:
            yield line_of(
                same, "changed", "renamed" if images[old] == sources[new] == 1 else "", values=mapping_text(old, new)
            )
