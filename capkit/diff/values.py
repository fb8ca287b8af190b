"""Compare the values of leaves that both sides have."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import gt, ne
from statistics import median_low
from typing import Any

import msgspec

from capkit.apis.api import SIGNED_ID
from capkit.apis.edits import without_tag
from capkit.apis.values import parsed
from capkit.diff.chance import BEYOND_DOUBT, UNLIKELY, chance, is_sure
from capkit.diff.hits import SAME_CALL, Hit, one_answer, pair_count
from capkit.diff.lines import Line, line_of, mapping_text, size_text

_ALWAYS_NEW = ("id", "time")
_FOLLOW_THE_ANSWER = ("output_tokens", "reasoning_tokens", "total_tokens", "searches", "detail")
_SLIGHT = 0.1  # a shift below this share, in a number that follows the answer, needs more evidence
_MAX_MAPPINGS = 12  # a string with more distinct changes than this is no enumeration


def value_lines(hits: list[Hit], varies: bool, repeats: int) -> Iterator[Line]:
    """Judge one pattern's leaves that stayed in place, or its leaves that moved."""
    leaf, moved = hits[0].step.leaf, hits[0].step.event == "moved"
    if leaf.role == "tool_id" and (rewritten := _rewritten_ids(hits)):
        line = line_of(rewritten, "changed", "rewritten", True)
        yield msgspec.structs.replace(line, change="values_changed")
        if not moved:
            return
    if moved:
        if elsewhere := [hit for hit in hits if _in_another_block(hit)]:
            yield line_of(elsewhere, "noise", "in another block")
        if rest := [hit for hit in hits if not _in_another_block(hit)]:
            yield from _moved_lines(rest)
    elif differing := _differing(hits):
        if leaf.role in _ALWAYS_NEW:
            yield line_of(differing, "noise", "new on every call")
        elif leaf.role == "echo" and all(map(_only_the_tag, differing)):
            yield line_of(differing, "noise", "capkit's own route tag")
        elif all(hit.step.leaf.type_name == "number" for hit in differing):
            yield _number_line(differing, varies)
        elif leaf.feature or leaf.role == "text" or leaf.type_name in ("dict", "list"):
            yield from _content_lines(differing, varies, repeats)
        else:
            yield from _enumeration_lines(hits, differing, varies)


def _in_another_block(hit: Hit) -> bool:
    """Say whether two separate answers only have the same thing, such as a citation, in different blocks."""
    leaf, to = hit.step.leaf, hit.step.to
    return bool(leaf.feature and to and to.pattern == leaf.pattern and not hit.step.note and not hit.group.sameness)


def _differing(hits: list[Hit]) -> list[Hit]:
    """Narrow the hits to the pairs whose two values differ."""
    differing = []
    for hit in hits:
        before, after = hit.values()
        if before != after:
            differing.append(hit.where(map(ne, before, after)))
    return differing


def _only_the_tag(hit: Hit) -> bool:
    """Say whether the part of the request that an answer repeats is the same, but for each route's tag."""
    key = hit.step.leaf.key
    return all(without_tag("responses", {key: a}) == without_tag("responses", {key: b}) for a, b in _objects(hit))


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
    sampled = leaf.role in _FOLLOW_THE_ANSWER or bool(leaf.feature)
    slight = sampled and abs(new - old) < _SLIGHT * abs(old)
    shifted = 2 * chance(more, fewer) < (BEYOND_DOUBT / 10 if slight else UNLIKELY) or one_answer(hits)
    leap = not fewer and not sampled and more > 2 and max(abs(old), abs(new)) >= 3 * min(abs(old), abs(new))
    by_chance = (varies or sampled or fewer > 0) and not shifted and not leap
    sizes = size_text(old, before), size_text(new, after)
    values = " -> ".join(sizes) if sizes[0] != sizes[1] else f"~{old:.6g} -> ~{new:.6g}"
    return line_of(hits, "noise" if by_chance else "changed", "shifted" if shifted else "", shifted, values)


def _content_lines(hits: list[Hit], varies: bool, repeats: int) -> Iterator[Line]:
    """Judge what the model wrote, which differs between two calls unless they are known to be one."""
    leaf = hits[0].step.leaf
    is_object = leaf.role == "tool_arguments" or leaf.type_name in ("dict", "list")
    exact = [hit for hit in hits if hit.group.sameness == SAME_CALL or not (leaf.feature or varies)]
    live = [hit for hit in hits if hit.group.sameness != SAME_CALL and (leaf.feature or varies)]
    shrunk = []
    if is_object:
        shrunk = [hit.where(_shrunk(hit)) for hit in exact]
        exact = [hit.where(not _is_part_of(now, old) for old, now in _objects(hit)) for hit in exact]
        # A model would also add keys, or change them.
        if not varies and (not repeats or pair_count(live) > 1) and all(all(_shrunk(hit)) for hit in live):
            shrunk, live = shrunk + live, []
    if shrunk := [hit for hit in shrunk if hit.places()]:
        count = pair_count(shrunk)
        line = line_of(shrunk, "lost", "keys inside", one_answer(shrunk) or is_sure(count, 0, count))
        yield msgspec.structs.replace(line, change="dictionary_item_removed")
    if exact := [hit for hit in exact if hit.places()]:
        yield line_of(exact, "changed")
    if live:
        steady = repeats >= 5 and not varies and chance(pair_count(live), 0) < UNLIKELY
        yield line_of(live, "changed") if steady else line_of(live, "noise", "the model's own words")


def _shrunk(hit: Hit) -> Iterator[bool]:
    """Say for each pair whether the route's object is the baseline's with something taken out."""
    return (old != now and _is_part_of(now, old) for old, now in _objects(hit))


def _objects(hit: Hit) -> Iterator[tuple[Any, Any]]:
    """Yield each pair's two values, for a leaf that is an object compared whole, perhaps held in a string."""
    before, after = ((v[0] if type(v) is tuple else parsed(v) for v in column) for column in hit.values())
    return zip(before, after, strict=True)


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
        certain = one_answer(differing)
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
        certain = one_answer(same)
        plain = same[0].step.leaf.role not in ("model", "detail")
        if (varies or against) and not certain and chance(count, against) >= UNLIKELY:
            yield line_of(same, "noise")
        elif plain and images[old] == 1 and sources[new] > 1 and (certain or count > 1):
            yield line_of(same, "lost", "collapsed", certain or is_sure(count, 0, count), mapping_text(old, new))
        else:
            yield line_of(
                same, "changed", "renamed" if images[old] == sources[new] == 1 else "", values=mapping_text(old, new)
            )
