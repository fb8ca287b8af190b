"""Give each tallied difference its verdict, and tell a route's fault from what two calls to one model show anyway."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import gt, ne
from statistics import median_low
from typing import Any

import msgspec
from msgspec.structs import replace

from capkit.apis import APIS
from capkit.apis.answers import ENDINGS
from capkit.apis.api import SIGNED_ID
from capkit.apis.correspondences import ENUMERATIONS
from capkit.apis.edits import without_tag
from capkit.apis.values import parsed
from capkit.chance import severity_of
from capkit.diff.shapes import MAX_DEPTH
from capkit.diff.tally import SAME_CALL, SAME_TEXT, Case, Tally, pair_count
from capkit.findings import Severity

_STEADY_PAIRS = 2  # one pair cannot show that a difference comes every time
_MAX_MAPPINGS = 12  # a string with more distinct changes than this is free text, and gets one line for all
_ID_PREFIX_CHARS = range(3, 9)  # as in toolu_ and srvtoolu_; other lengths are taken for part of a random id
_MAX_EXACT = 999  # larger numbers are easier to read rounded, as in ~3.5k

_NEW_ON_EVERY_CALL = ("id", "time")
_FOLLOW_THE_ANSWER = ("output_tokens", "reasoning_tokens", "total_tokens", "searches", "detail")
_ORDINARY_ENDINGS = ("finished", "tool_call")
_UNANNOUNCED_CALL = "finished, with a tool call waiting"
_OneSided = dict[tuple[str, str], list[Case]]  # by "missing" or "added", and the pattern or the part of the answer
_Endings = Counter[tuple[str, str]]  # pairs, by how the baseline's answer and the route's end


class Line(msgspec.Struct, frozen=True):
    """A verdict on some cases. The report adds up the lines that say the same."""

    cases: list[Case]
    verdict: str
    note: str = ""
    sure: bool = False  # chance cannot explain it
    values: str = ""
    change: str = ""  # where it is not that of the cases' own steps


class Noise(msgspec.Struct, frozen=True):
    """What chance can explain: the patterns at which the baseline differs from its own `repeats` repeated calls."""

    repeats: int
    presence: set[str]
    values: set[str]
    order: set[str]
    endings: set[str]  # those that come and go
    paths: int  # how many are tested side by side

    def severity(self, worse: int, better: int, of: int = 0) -> Severity | None:
        """Apply the paired test. `of` counts the pairs that could show the difference, if the model is steady there.

        An erratic model gives none, since it may well differ the same way in all of a few pairs.
        """
        return severity_of(worse, better, 0 if better else of, self.paths)


def judge(tally: Tally, repeats: Tally, second_pairs: Tally) -> Iterator[Line]:
    """Yield the report's lines. `second_pairs`, the repeated calls on both routes, join the tests but no count."""
    noise = _noise(repeats, tally)
    evidence = (tally, second_pairs)
    one_sided, endings = _one_sided(evidence), _endings(evidence)
    paired: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for (event, _, pattern, _, _), cases in tally.cases.items():
        if event in ("kept", "moved"):
            paired[pattern, event] += cases
        elif event == "empty":
            yield Line(cases, "noise", "empty")
        elif event == "retyped":
            yield _type_line(cases, tally, noise)
        elif event == "reordered":
            yield _order_line(cases, noise)
        else:
            yield _presence_line(cases, evidence, one_sided, noise)
    for cases in paired.values():
        if reasons := [case for case in cases if case.step.leaf.role == "stop_reason"]:
            yield from _ending_lines(reasons, endings, noise)
        if others := [case for case in cases if case.step.leaf.role != "stop_reason"]:
            yield from _value_lines(others, noise)


def _noise(repeats: Tally, tally: Tally) -> Noise:
    """Read the noise from the tally of the baseline against itself."""
    varying: dict[str, set[str]] = defaultdict(set)
    for (event, _, pattern, _, _), cases in repeats.cases.items():
        if event != "kept" or _differing(cases):
            varying[event].add(pattern)
    presence = varying["missing"] | varying["added"] | varying["moved"] | varying["retyped"]
    endings = {ending for old, new in _endings([repeats]) if old != new for ending in (old, new)}
    paths = {leaf.pattern for shape in {group.shape for group in tally.groups} for leaf in shape.leaves}
    return Noise(repeats.size, presence, varying["kept"], varying["reordered"], endings, len(paths) or 1)


def _one_answer(cases: Iterable[Case], needed: int = SAME_CALL, erratic: bool = False) -> bool:
    """Say whether some case is one answer seen twice. The same text shows that only if the model is steady."""
    return any(case.group.sameness >= (SAME_CALL if erratic else needed) for case in cases)


# Structure


def _one_sided(tallies: Iterable[Tally]) -> _OneSided:
    """Collect the cases in which only one side has each pattern or, across APIs, more of each feature."""
    one_sided: _OneSided = defaultdict(list)
    for (event, _, pattern, _, note), cases in (entry for tally in tallies for entry in tally.cases.items()):
        if event in ("missing", "added"):
            one_sided[event, pattern] += cases
            if note and (feature := cases[0].step.leaf.feature):
                across = {case.group: case for case in cases if case.group.shape.api != case.group.routed_shape.api}
                one_sided[event, f"{note} {feature}"] += across.values()
    return one_sided


def _presence_line(cases: list[Case], tallies: Iterable[Tally], one_sided: _OneSided, noise: Noise) -> Line:
    """Judge a leaf that only one side has."""
    step, group = cases[0].step, cases[0].group
    leaf, missing = step.leaf, step.event == "missing"
    if leaf.role in ("framing", "id", "time", "echo") and group.shape.api != group.routed_shape.api:
        return Line(cases, "noise", "another API's framing")
    opposite = "added" if missing else "missing"
    count = pair_count(one_sided[step.event, leaf.pattern])
    against = pair_count(one_sided[opposite, leaf.pattern] + one_sided[opposite, f"{step.note} {leaf.feature}"])
    of = sum(tally.possible[leaf.pattern] if missing else tally.size for tally in tallies)
    erratic = bool(against) or leaf.pattern in noise.presence
    severity = noise.severity(count, against, 0 if erratic else of)
    # Two calls can give the same text and still differ in whether they call a tool.
    proven = _one_answer(cases, SAME_CALL if leaf.feature == "tool_call" else SAME_TEXT, erratic)
    every_time = count == of and (count >= _STEADY_PAIRS or not (leaf.feature or step.note))
    if (erratic or (step.note and noise.repeats and not every_time)) and not (proven or severity):
        return Line(cases, "noise", step.note)
    never_chosen = not step.note and not erratic  # the model has no say in whether it comes
    sure = severity == "loss" or (proven and not against) or (never_chosen and every_time)
    return Line(cases, "lost" if missing else "added", step.note, sure)


def _type_line(cases: list[Case], tally: Tally, noise: Noise) -> Line:
    """Judge a place that holds another type. Some fields have two types by design, and show it in the baseline."""
    pattern = cases[0].step.leaf.pattern
    changes = Counter(tuple(_type_names(case)) for case in cases for _ in case.group.pairs)
    (old, new), count = changes.most_common(1)[0]
    by_design = pattern in noise.presence or any(
        node.pattern == pattern and node.type_name == new and not node.empty
        for shape in {group.shape for group in tally.groups}
        for node in shape.nodes.values()
    )
    by_chance = by_design and not noise.severity(count, changes[new, old])
    return Line(cases, "noise" if by_chance else "changed", "retyped", not by_design, f"{old} -> {new}")


def _type_names(case: Case) -> Iterator[str]:
    """Yield Python's names for the types on the two sides."""
    for node, column in zip((case.step.leaf, case.step.to), case.values(), strict=True):
        yield node.type_name if node and node.type_name != "number" else type(column[0]).__name__


def _order_line(cases: list[Case], noise: Noise) -> Line:
    """Judge blocks that come in another order. A model orders parallel calls as it pleases."""
    step = cases[0].step
    if _one_answer(cases):
        return Line(cases, "changed", "reordered", True)
    orders: Counter[tuple[tuple[str, ...], ...]] = Counter()
    for case in cases:
        lists = (case.step.leaf.children, case.step.to.children if case.step.to else ())
        orders[tuple(tuple(item.pattern for item in items) for items in lists)] += len(case.group.pairs)
    against = sum(min(size, orders[order[::-1]]) for order, size in orders.items()) // 2
    severity = noise.severity(orders.total() - against, against)
    erratic = against or step.leaf.pattern in noise.order or (noise.repeats and orders.total() < _STEADY_PAIRS)
    if step.note == "swapped" or (erratic and not severity):
        return Line(cases, "noise", "reordered")
    return Line(cases, "changed", "reordered", severity == "loss")


# Stop reasons, which are judged by what they mean


def _endings(tallies: Iterable[Tally]) -> _Endings:
    """Count the pairs by how their two sides end."""
    paired = (cases for tally in tallies for (event, *_), cases in tally.cases.items() if event in ("kept", "moved"))
    reasons = [case for cases in paired for case in cases if case.step.leaf.role == "stop_reason"]
    endings: _Endings = Counter()
    for (_, _, ending, routed_ending), cases in _by_reasons(reasons).items():
        endings[ending, routed_ending] += pair_count(cases)
    return endings


def _ending_lines(reasons: list[Case], endings: _Endings, noise: Noise) -> Iterator[Line]:
    """Give a line to each mapping of one stop reason to another."""
    for (old, new, ending, routed_ending), cases in _by_reasons(reasons).items():
        if ending != routed_ending:
            line = _other_ending_line(cases, ending, routed_ending, endings, noise)
        elif _ending(new, ending == "tool_call") == ending:
            line = Line(cases, "changed", "renamed")
        else:
            line = Line(cases, "changed", "the original is in another field")
        mapping = _mapping_text(old, new) if line.verdict != "noise" and old != new else ""
        if cases[0].step.event == "moved" and line.verdict != "lost" and not line.sure:
            yield Line(cases, "moved", values=mapping if line.note == "renamed" else "")
        elif old != new:
            yield replace(line, values=mapping)


def _by_reasons(cases: list[Case]) -> dict[tuple[str, str, str, str], list[Case]]:
    """Split the cases by the two stop reasons and the two endings that they stand for."""
    parts = defaultdict(list)
    for case in cases:
        group, to, roles = case.group, case.step.to, case.group.routed_shape.roles
        before, after = case.values()
        if to and to.role == "framing" and "stop_reason" in roles:  # a status whose reason is given elsewhere
            after = case.pick(group.after[roles["stop_reason"][0].position])
        natives = [case.pick(group.after[leaf.position]) for leaf in roles.get("native_stop_reason", ())]
        had_calls, has_calls = (bool(shape.features["tool_call"]) for shape in (group.shape, group.routed_shape))
        must_announce = group.routed_shape.api in APIS and APIS[group.routed_shape.api].names_tool_calls
        has_calls = has_calls and (had_calls or not must_announce)
        for (old, new, *originals), part in case.split(before, after, *natives).items():
            ending, routed_ending = _ending(old, had_calls), _ending(new, has_calls)
            if has_calls and must_announce and (_ending(old), _ending(new)) == ("tool_call", "finished"):
                routed_ending = _UNANNOUNCED_CALL
            elif any(_ending(reason, has_calls) == ending for reason in originals):
                routed_ending = ending
            parts[old, new, ending, routed_ending].append(part)
    return parts


def _ending(reason: str, has_calls: bool = False) -> str:
    """Return what a stop reason means; an unknown one means only itself."""
    ending = ENDINGS.get(reason.lower(), reason)
    return "tool_call" if ending == "finished" and has_calls else ending


def _other_ending_line(cases: list[Case], old: str, new: str, endings: _Endings, noise: Noise) -> Line:
    """Judge calls that end one way directly and another way on the route."""
    count = endings[old, new]
    of = sum(size for (ending, _), size in endings.items() if ending == old)
    against = sum(size for (ending, routed), size in endings.items() if routed == old != ending)
    erratic = bool(against) or old in noise.endings or not noise.endings.issubset(_ORDINARY_ENDINGS)
    severity = noise.severity(count, against, 0 if erratic else of)
    # The same text may be followed by a tool call on one side alone.
    needed = SAME_CALL if old in _ORDINARY_ENDINGS and new in _ORDINARY_ENDINGS else SAME_TEXT
    sure = severity == "loss" or _one_answer(cases, needed, erratic)
    repeated = count >= _STEADY_PAIRS
    if new == _UNANNOUNCED_CALL:
        return Line(cases, "lost", "collapsed", sure or repeated)
    if not (sure or severity or (count == of and not against and (repeated or not noise.repeats))):
        return Line(cases, "noise", "ended differently")
    if new not in ENDINGS.values():
        if old in _ORDINARY_ENDINGS or not any(routed == new and ending != old for ending, routed in endings):
            return Line(cases, "changed", "renamed")
    elif old in _ORDINARY_ENDINGS or (old == "length" and not sure and not repeated):
        return Line(cases, "changed", "ended differently", sure)
    return Line(cases, "lost", "collapsed", sure)


# Other values that both sides have


def _value_lines(cases: list[Case], noise: Noise) -> Iterator[Line]:
    """Judge one pattern's leaves that stayed in place, or its leaves that moved."""
    leaf = cases[0].step.leaf
    rewritten = _rewritten_ids(cases) if leaf.role == "tool_id" else []
    if rewritten:
        yield Line(rewritten, "changed", "rewritten", True, change="values_changed")
    if cases[0].step.event == "moved":
        if elsewhere := [case for case in cases if _in_another_block(case)]:
            yield Line(elsewhere, "noise", "in another block")
        if rest := [case for case in cases if not _in_another_block(case)]:
            yield from _moved_lines(rest, noise)
    elif not rewritten and (differing := _differing(cases)):
        if leaf.role in _NEW_ON_EVERY_CALL:
            yield Line(differing, "noise", "new on every call")
        elif leaf.role == "echo" and all(map(_only_the_tag, differing)):
            yield Line(differing, "noise", "capkit's own route tag")
        elif all(case.step.leaf.type_name == "number" for case in differing):
            yield _number_line(differing, noise)
        elif leaf.feature or leaf.role == "text" or leaf.type_name in ("dict", "list"):
            yield from _content_lines(differing, noise)
        else:
            yield from _enumeration_lines(cases, differing, noise)


def _differing(cases: list[Case]) -> list[Case]:
    """Narrow the cases to the pairs whose two values differ."""
    differing = []
    for case in cases:
        before, after = case.values()
        if before != after:
            differing.append(case.where(map(ne, before, after)))
    return differing


def _all_values(cases: list[Case]) -> tuple[list[Any], list[Any]]:
    """Return all the cases' values, the baseline's and the route's."""
    before: list[Any] = []
    after: list[Any] = []
    for olds, news in map(Case.values, cases):
        before += olds
        after += news
    return before, after


def _in_another_block(case: Case) -> bool:
    """Say whether two separate answers only have the same thing, such as a citation, in different blocks."""
    leaf, to = case.step.leaf, case.step.to
    return bool(leaf.feature and to and to.pattern == leaf.pattern and not case.step.note and not case.group.sameness)


def _only_the_tag(case: Case) -> bool:
    """Say whether the part of the request that an answer repeats is the same, but for each route's tag."""
    key = case.step.leaf.key
    return all(without_tag("responses", {key: a}) == without_tag("responses", {key: b}) for a, b in _objects(case))


def _moved_lines(cases: list[Case], noise: Noise) -> Iterator[Line]:
    """Report a move. A number that moved is also compared, and texts that were joined get a line of their own."""
    role = cases[0].step.leaf.role
    numbers = [
        case for case in cases if case.step.to and case.step.to.type_name == case.step.leaf.type_name == "number"
    ]
    if role not in _NEW_ON_EVERY_CALL and (differing := _differing(numbers)):
        line = _number_line(differing, noise)
        yield Line(cases, "moved", line.note, line.sure, line.values if line.verdict != "noise" else "")
    else:
        yield Line(cases, "moved")
    as_client_calls = (case for case in cases if case.step.to and case.step.to.feature == "tool_call")
    if role == "server_input" and (exposed := list(as_client_calls)):
        yield Line(exposed, "changed", "exposed", True)
    if merged := [case for case in cases if case.step.note == "merged"]:
        yield Line(merged, "changed", "merged", _one_answer(merged, SAME_TEXT), change="iterable_item_removed")


def _number_line(cases: list[Case], noise: Noise) -> Line:
    """Judge a number. One that varies anyway is noise unless it keeps moving the same way."""
    leaf = cases[0].step.leaf
    before, after = _all_values(cases)
    rises = sum(map(gt, after, before))
    fewer, more = sorted((rises, len(before) - rises))
    severity = severity_of(more, fewer, 0, tests=2 * noise.paths)  # it may rise or fall
    shifted = severity == "loss" or _one_answer(cases)
    erratic = fewer or leaf.feature or leaf.role in _FOLLOW_THE_ANSWER or leaf.pattern in noise.values
    old, new = median_low(before), median_low(after)
    sizes = _size_text(old, before), _size_text(new, after)
    values = " -> ".join(sizes) if sizes[0] != sizes[1] else f"~{old:.6g} -> ~{new:.6g}"
    by_chance = erratic and not (shifted or severity)
    return Line(cases, "noise" if by_chance else "changed", "shifted" if shifted else "", shifted, values)


def _size_text(typical: float, numbers: Sequence[float]) -> str:
    """Write a number exactly if it is small and always the same, otherwise to two figures."""
    if abs(typical) <= _MAX_EXACT and numbers.count(typical) == len(numbers):
        return f"{typical:.6g}"
    rounded = float(f"{typical:.2g}") if abs(typical) < 1e300 else float("inf")  # JSON's integers can overflow a float
    scale, unit = next(((s, u) for s, u in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if abs(rounded) >= s), (1, ""))
    return f"~{rounded / scale:g}{unit}"


def _content_lines(cases: list[Case], noise: Noise) -> Iterator[Line]:
    """Judge what the model wrote, which differs between two calls unless they are known to be one."""
    leaf = cases[0].step.leaf
    varies = leaf.pattern in noise.values
    may_differ = bool(leaf.feature or varies)
    separate = [case for case in cases if may_differ and case.group.sameness != SAME_CALL]
    exact = [case for case in cases if not may_differ or case.group.sameness == SAME_CALL]
    shrunk = []
    if leaf.role == "tool_arguments" or leaf.type_name in ("dict", "list"):
        shrunk = [case.where(_shrunk(case)) for case in exact]
        exact = [case.where(not _is_part_of(new, old) for old, new in _objects(case)) for case in exact]
        steady = not varies and (not noise.repeats or pair_count(separate) >= _STEADY_PAIRS)
        if steady and all(all(_shrunk(case)) for case in separate):  # a model would also add keys, or change them
            shrunk, separate = shrunk + separate, []
    if shrunk := [case for case in shrunk if case.members()]:
        count = pair_count(shrunk)
        sure = _one_answer(shrunk) or noise.severity(count, 0, count) == "loss"
        yield Line(shrunk, "lost", "keys inside", sure, change="dictionary_item_removed")
    if exact := [case for case in exact if case.members()]:
        yield Line(exact, "changed")
    if separate:
        # Each differing pair counts only against a repeat in which the baseline gave the same words again.
        if not varies and noise.severity(min(pair_count(separate), noise.repeats), 0, noise.repeats):
            yield Line(separate, "changed")
        else:
            yield Line(separate, "noise", "the model's own words")


def _shrunk(case: Case) -> Iterator[bool]:
    """Say for each pair whether the route's object is the baseline's with something taken out."""
    return (old != new and _is_part_of(new, old) for old, new in _objects(case))


def _objects(case: Case) -> Iterator[tuple[Any, Any]]:
    """Yield each pair's two values, for a leaf that is an object compared whole, perhaps held in a string."""
    before, after = ((v[0] if type(v) is tuple else parsed(v) for v in column) for column in case.values())
    return zip(before, after, strict=True)


def _is_part_of(part: Any, whole: Any, depth: int = 0) -> bool:
    """Say whether `part` is `whole` with at most some members and items removed."""
    if depth < MAX_DEPTH and type(part) is type(whole) is dict:
        return all(key in whole and _is_part_of(value, whole[key], depth + 1) for key, value in part.items())
    if depth < MAX_DEPTH and type(part) is type(whole) is list:
        rest = iter(whole)
        return all(any(_is_part_of(item, other, depth + 1) for other in rest) for item in part)
    return bool(part == whole)


def _rewritten_ids(cases: list[Case]) -> list[Case]:
    """Find tool-call ids that the provider did not issue: another id for the same call, or another style of id."""
    rewritten = []
    for case in cases:
        pairs = zip(*case.values(), strict=True)
        if case.group.sameness == SAME_CALL and case.group.shape.api:
            part = case.where(str(old) != str(new).partition(SIGNED_ID)[0] and old != new for old, new in pairs)
        else:
            part = case.where(_id_prefix(old) not in ("", _id_prefix(new)) for old, new in pairs)
        if part.members():
            rewritten.append(part)
    return rewritten


def _id_prefix(value: Any) -> str:
    """Return an id's prefix, such as toolu, if it has one."""
    prefix, underscore, _ = str(value).partition("_")
    return prefix if underscore and len(prefix) in _ID_PREFIX_CHARS and prefix.isalpha() and prefix.islower() else ""


def _enumeration_lines(cases: list[Case], differing: list[Case], noise: Noise) -> Iterator[Line]:
    """Judge a string or a flag. A one-to-one rename is cosmetic; several values that become one are a loss."""
    varies = cases[0].step.leaf.pattern in noise.values
    before, after = (list(map(str, side)) for side in _all_values(differing))
    if len(set(zip(before, after, strict=True))) > _MAX_MAPPINGS:
        erratic = varies or min(len(set(before)), len(set(after))) > _MAX_MAPPINGS
        yield Line(differing, "noise" if erratic and not _one_answer(differing) else "changed")
        return
    mappings: dict[tuple[str, ...], list[Case]] = defaultdict(list)
    for case in cases:
        for key, part in case.split(*case.values()).items():
            mappings[key].append(part)
    sources, targets = Counter(new for _, new in mappings), Counter(old for old, _ in mappings)
    for (old, new), same in mappings.items():
        if old == new:
            continue
        count, against = pair_count(same), pair_count(mappings.get((new, old), []))
        proven, severity = _one_answer(same), noise.severity(count, against, 0 if varies else count)
        collapsed = same[0].step.leaf.role not in ("model", "detail") and targets[old] == 1 and sources[new] > 1
        if (varies or against) and not (proven or severity):
            yield Line(same, "noise")
        elif collapsed and (proven or count >= _STEADY_PAIRS):
            yield Line(same, "lost", "collapsed", proven or severity == "loss", _mapping_text(old, new))
        else:
            note = "renamed" if targets[old] == sources[new] == 1 else ""
            yield Line(same, "changed", note, values=_mapping_text(old, new))


def _mapping_text(old: str, new: str) -> str:
    """Write a mapping, showing only values that are known to be nobody's text."""
    shown = [
        value if value in ("True", "False") else repr(value) if value.lower() in ENUMERATIONS else "(text)"
        for value in (old, new)
    ]
    return " -> ".join(shown) if shown != ["(text)", "(text)"] else ""
