"""Judge stop reasons by what they mean, wherever the route keeps them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from capkit.apis import APIS
from capkit.apis.answers import ENDINGS
from capkit.diff.chance import UNLIKELY, chance, is_sure
from capkit.diff.hits import SAME_CALL, SAME_TEXT, Hit, one_answer, pair_count
from capkit.diff.lines import Line, line_of, mapping_text
from capkit.diff.tally import Tally

_ORDINARY = ("finished", "tool_call")
_UNANNOUNCED = "finished, with a tool call waiting"


def ending_flows(*tallies: Tally) -> Counter[tuple[str, str]]:
    """Count the pairs by how their two sides end."""
    paired = (hits for tally in tallies for (event, *_), hits in tally.hits.items() if event in ("kept", "moved"))
    reasons = [hit for hits in paired for hit in hits if hit.step.leaf.role == "stop_reason"]
    flows: Counter[tuple[str, str]] = Counter()
    for (_, _, was, now), same in _cases(reasons).items():
        flows[was, now] += pair_count(same)
    return flows


def ending_lines(hits: list[Hit], flows: Counter[tuple[str, str]], erratic: set[str], repeats: int) -> Iterator[Line]:
    """Give a line to each mapping of one stop reason to another. `erratic` endings come and go in the repeats."""
    for (old, new, was, now), same in _cases(hits).items():
        one_meaning = _ending(new, was == "tool_call") == was
        verdict, note, sure = "changed", "renamed" if one_meaning else "the original is in another field", False
        if was != now:
            varies = was in erratic or not erratic.issubset(_ORDINARY)
            verdict, note, sure = _other_ending(was, now, same, flows, varies, repeats)
        mapping = mapping_text(old, new) if verdict != "noise" and old != new else ""
        if same[0].step.event == "moved" and verdict != "lost" and not sure:
            yield line_of(same, "moved", values=mapping if note == "renamed" else "")
        elif old != new:
            yield line_of(same, verdict, note, sure, mapping)


def _cases(hits: list[Hit]) -> dict[tuple[str, str, str, str], list[Hit]]:
    """Split the hits by the two reasons and the two endings that they stand for."""
    cases = defaultdict(list)
    for hit in hits:
        group, to = hit.group, hit.step.to
        before, after = hit.values()
        roles = group.routed_shape.roles
        if to and to.role == "framing" and "stop_reason" in roles:  # a status whose reason is given elsewhere
            after = hit.pick(group.after[roles["stop_reason"][0].position])
        natives = [hit.pick(group.after[leaf.position]) for leaf in roles.get("native_stop_reason", ())]
        had_calls, has_calls = (bool(shape.features["tool_call"]) for shape in (group.shape, group.routed_shape))
        has_calls = has_calls and (had_calls or not _names_calls(group))
        for (old, new, *kept), part in hit.split(before, after, *natives).items():
            was = _ending(old, had_calls)
            survives = any(_ending(reason, has_calls) == was for reason in kept)
            now = was if survives else _ending(new, has_calls)
            if has_calls and _names_calls(group) and _ending(old, False) == "tool_call":
                now = _UNANNOUNCED if _ending(new, False) == "finished" else now
            cases[old, new, was, now].append(part)
    return cases


def _ending(reason: str, has_calls: bool) -> str:
    """Return what a stop reason means; an unknown one means only itself."""
    ending = ENDINGS.get(reason.lower(), reason)
    return "tool_call" if ending == "finished" and has_calls else ending


def _other_ending(
    was: str, now: str, hits: list[Hit], flows: Counter[tuple[str, str]], varies: bool, repeats: int
) -> tuple[str, str, bool]:
    """Return the verdict, note and sureness for calls that end one way directly and another way on the route."""
    count = flows[was, now]
    of = sum(size for (ending, _), size in flows.items() if ending == was)
    against = sum(size for (ending, routed), size in flows.items() if routed == was != ending)
    # The same text may be followed by a tool call on one side alone.
    needed = SAME_CALL if was in _ORDINARY and now in _ORDINARY else SAME_TEXT
    sure = one_answer(hits, needed, varies or bool(against)) or is_sure(count, against, of, varies)
    always = count == of and not against and (count > 1 or not repeats)
    if now == _UNANNOUNCED:
        return "lost", "collapsed", sure or count > 1
    if not sure and not always and chance(count, against) >= UNLIKELY:
        return "noise", "ended differently", False
    if now not in ENDINGS.values():
        shared = any(routed == now and ending != was for ending, routed in flows)
        return ("lost", "collapsed", sure) if shared and was not in _ORDINARY else ("changed", "renamed", False)
    if was in _ORDINARY or (was == "length" and not sure and count == 1):
        return "changed", "ended differently", sure
    return "lost", "collapsed", sure


def _names_calls(group: Any) -> bool:
    return group.routed_shape.api in APIS and APIS[group.routed_shape.api].names_tool_calls
