"""Detectors of incomplete answers: lost signatures, relabelled endings, broken tool calls and missing fields."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import orjson
from msgspec import Struct

from capkit.apis.answers import ENDINGS, Answer, read_answer
from capkit.apis.api import ToolCall
from capkit.apis.correspondences import USAGE_ROLES
from capkit.apis.http import signature_setting
from capkit.apis.models import is_other_model
from capkit.apis.requests import features, must_think, output_limit
from capkit.apis.responses import only_in_ending
from capkit.calls import Call
from capkit.chance import severity_of
from capkit.diff import diff_paths
from capkit.diff.matching import SIGNATURE_ROLES
from capkit.findings import OWN_API, Finding, Severity, finding_in, finding_of
from capkit.runs import Run

SHORTEST_SIGNATURE_CHARS = 20  # a real one holds a cryptographic tag, which takes more than this
DISTINCT_SIGNATURES = 5  # real ones vary in length, so with fewer the route's may be shorter or alike by chance
CUT_SIGNATURE_SHARE = 0.5  # of the baseline's length: real ones vary with the reasoning, but not steadily by this much

_SIGNATURE_START_CHARS = 32  # enough to find one in a raw stream, where JSON may escape a later character
_PAIRS_READ = 5  # to find a path or to look into raw streams, which is slow
_WITHOUT_SIGNATURE = (
    "the model's reasoning cannot be handed back, so the next turn of a tool loop fails or runs without it."
)
_ENDINGS = {
    "length": "An answer cut off at the output limit",
    "refusal": "A refusal",
    "paused": "A paused turn, which must be sent back to continue,",
    "context_window": "An answer cut off by a full context window",
    "stop_sequence": "An answer ended by a stop sequence",
    "tool_call": "A turn that waits for a tool result",
}
# By kind of lost field: the message, its severity in the same API, and in another, which may have no place for it.
_TOPICS: dict[str, tuple[str, Severity, Severity]] = {
    "citation": ("Citations are dropped, so claims cannot be traced to their sources.", "loss", "loss"),
    "citation_source": ("Citations lose their sources, so claims cannot be traced.", "loss", "loss"),
    "citation_span": ("Citations lose the text that they refer to.", "loss", "review"),
    "tool_call": ("Tool calls that the model makes directly do not come back.", "loss", "loss"),
    "tool_field": ("Tool calls lose their id, name or arguments, so the client cannot run them.", "loss", "loss"),
    "server_tool": ("Calls and results of tools that the provider runs are dropped.", "loss", "review"),
    "reasoning": ("The model's reasoning text does not come back.", "loss", "review"),
    "text": ("Answer text that comes back directly is missing.", "loss", "loss"),
    "fewer": ("Fewer blocks or values come back than directly; they may have been merged.", "review", "review"),
    "stop_reason": ("The stop reason is missing, so a cut-off answer looks like a whole one.", "loss", "loss"),
    "stop_sequence": ("The answer does not say which stop sequence ended it.", "loss", "info"),
    "framing": ("Labels that a client uses to read the answer are missing.", "review", "info"),
    "usage": ("Usage counters are missing. The cache and cost findings say what that hides.", "info", "info"),
    "detail": ("Details about the call are missing. Only code that reads them is affected.", "info", "info"),
    "unknown": ("A field is dropped. Any code that reads it breaks on this route.", "loss", "review"),
}
_DETAILS = ("detail", "echo", "time", "id", "model", "service_tier", "native_stop_reason", "citation_title")
_CHANGES = {
    "reordered": ("blocks_rearranged", "Blocks come back in another order, which can break signed reasoning."),
    "merged": ("blocks_rearranged", "Separate text blocks are joined, so what belonged to each is no longer clear."),
    "exposed": ("blocks_rearranged", "Tools that the provider has already run come back as calls for the client."),
    "rewritten": ("tool_id_rewritten", "Tool-call ids are not the provider's. They must map back on the next turn."),
}
_MAX_UNKNOWN = 20  # findings; the path report has every line


class Pair(Struct, frozen=True, gc=False):
    """One row's calls on the baseline and on a route, and what each answered."""

    base: Call
    call: Call
    before: Answer
    after: Answer

    @staticmethod
    def of(base: Call, call: Call) -> "Pair":
        """Read both answers."""
        return Pair(base, call, read_answer(base.body), read_answer(call.body))


class Compared(Struct, frozen=True):
    """What a detector reads: a route's calls beside the baseline's, from a replay or from one probe."""

    run: Run
    route: str
    stream: bool | None = None  # None: streamed and unstreamed calls together
    pairs: list[Pair] = []  # one for each row that both routes answered; failures and repeats are in `run`
    lines: list[Any] = []  # of the path report, as named tuples

    def from_pairs(
        self, code: str, severity: Severity, message: str, pairs: Sequence[Pair], among: Sequence[Pair], **more: Any
    ) -> Finding:
        """A finding that some pairs show, among those that could have."""
        calls, possible = [pair.call for pair in pairs], [pair.call for pair in among]
        return finding_of(code, severity, message, calls, possible, stream=self.stream, **more)

    def from_line(self, code: str, severity: Severity, message: str, line: Any) -> Finding:
        """A finding that a line of the path report shows."""
        where = {name: getattr(line, name) for name in ("count", "of", "path", "workloads", "stream")}
        return finding_in(code, self.route, severity, message, line.rows, **where)


def _loss_if(proven: bool) -> Severity:
    """Call it a loss only when chance is ruled out."""
    return "loss" if proven else "review"


def signature_findings(compared: Compared) -> Iterator[Finding]:
    """Report reasoning that comes back unsigned, with a false signature, or not at all."""
    signed = [pair for pair in compared.pairs if pair.before.signatures and _comparable(pair)]
    if not signed:
        return
    lines = [line for line in compared.lines if line.role in SIGNATURE_ROLES]
    lost = [line for line in lines if line.verdict == "lost"]
    remedy = signature_setting(signed[0].call.headers) or OWN_API
    short = [
        pair
        for pair in signed
        if len(pair.after.signatures) < len(pair.before.signatures) and _is_signature_missing(pair)
    ]
    unsigned = [pair for pair in short if not pair.after.signatures]
    proven = short if any(line.sure for line in lost) else _must_be_signed(compared, unsigned)
    if shown := proven or (short if lost else []):
        message = f"Signatures are missing: {_WITHOUT_SIGNATURE}"
        if not proven:
            message = (
                f"Too few calls to rule out chance, but signatures are missing. If that is steady, {_WITHOUT_SIGNATURE}"
            )
        if all(_lacks_only_redacted(pair) for pair in shown):
            message = message.replace("Signatures", "Blocks of redacted thinking").replace(
                "signatures", "blocks of redacted thinking"
            )
        where = {"path": _signature_path(shown), "remedy": remedy}
        yield compared.from_pairs("signature_lost", _loss_if(bool(proven)), message, shown, signed, **where)
    elif damaged := _damaged([pair for pair in signed if pair.after.signatures]):
        message = f"Signatures come back cut short or replaced by a constant: {_WITHOUT_SIGNATURE}"
        where = {"path": _signature_path(damaged), "remedy": remedy}
        yield compared.from_pairs("signature_lost", "loss", message, damaged, signed, **where)
    elif moved := [line for line in lines if line.verdict == "moved" and line.same_api and line.count == line.of]:
        message = f"Signatures come back at `{moved[0].to_path}`. A client that rebuilds the turn will leave them out."
        yield compared.from_line("signature_moved", "review", message, moved[0])
    elif compared.stream and (late := _signed_late(compared, signed)):
        message = "Signatures arrive only in the stream's last event, so a client that collects items has none."
        remedy = "Take the reasoning items from the completed response."
        yield compared.from_pairs("signature_moved", "review", message, late, late, remedy=remedy)


def _comparable(pair: Pair) -> bool:
    """Say whether both sides asked the same model for reasoning; a row may bring a body for each route."""
    direct, routed = pair.base.request, pair.call.request
    if direct is not routed and "thinking" in features(direct) - features(routed) and not pair.after.has_reasoning:
        return False
    return not is_other_model(pair.base.model, pair.call.model)


def _is_signature_missing(pair: Pair) -> bool:
    """Say whether a signature is nowhere in the routed body, under whatever name."""
    if pair.after.ending == "length" and not pair.after.text and pair.before.ending != "length":
        return False  # cut off while thinking, before a signature is issued
    text = orjson.dumps(pair.call.body).decode()
    return not all(signature in text for signature in pair.before.signatures)


def _lacks_only_redacted(pair: Pair) -> bool:
    """Say whether the route keeps as many signatures as the baseline has outside its redacted blocks."""
    redacted = orjson.dumps(pair.base.body).count(b'"type":"redacted_thinking"')
    return redacted > 0 and len(pair.after.signatures) >= len(pair.before.signatures) - redacted > 0


def _signature_path(pairs: list[Pair]) -> str | None:
    """Return where the baseline has the signatures of these pairs."""
    lines = diff_paths([(pair.base.body, pair.call.body) for pair in pairs[:_PAIRS_READ]]).itertuples()
    return next((str(line.path) for line in lines if line.role in SIGNATURE_ROLES), None)


def _must_be_signed(compared: Compared, unsigned: list[Pair]) -> list[Pair]:
    """Return the answers that must have been signed: the model reasoned or was made to, and then it always signs."""
    gained = [pair for pair in compared.pairs if pair.after.signatures and not pair.before.signatures]
    may_skip = {pair.base.model for pair in gained}
    may_not_sign = {pair.base.model for pair in gained if reasoned(pair.before, pair.base)}
    return [
        pair
        for pair in unsigned
        if (reasoned(pair.after, pair.call) and pair.base.model not in may_not_sign)
        or (must_think(pair.call.request) and pair.base.model not in may_skip)
    ]


def reasoned(answer: Answer, call: Call) -> bool:
    """Say whether an answer shows or counts any reasoning."""
    return answer.has_reasoning or bool(call.usage.reasoning_tokens)


def _damaged(pairs: list[Pair]) -> list[Pair]:
    """Find signatures that the provider cannot have issued. Real ones differ, in bytes and in length."""
    real, routed = [pair.before.signatures[0] for pair in pairs], [pair.after.signatures[0] for pair in pairs]
    if len(set(real)) >= DISTINCT_SIGNATURES:
        real_lengths, lengths = set(map(len, real)), set(map(len, routed))
        constant = len(set(routed)) == 1 and len({pair.after.id for pair in pairs}) > 1
        much_shorter = max(lengths) <= CUT_SIGNATURE_SHARE * min(real_lengths)
        clipped = len(lengths) == 1 and sum(length > max(lengths) for length in real_lengths) >= DISTINCT_SIGNATURES
        if constant or much_shorter or clipped:
            return pairs
    return [pair for pair, one, other in zip(pairs, routed, real, strict=True) if _is_stub(one, other)]


def _is_stub(signature: str, real: str) -> bool:
    """Say whether a signature is the start of the real one, or too short to be any."""
    too_short = len(signature) < SHORTEST_SIGNATURE_CHARS <= CUT_SIGNATURE_SHARE * len(real)
    return (too_short and "redacted" not in signature.lower()) or (signature != real and real.startswith(signature))


def _signed_late(compared: Compared, signed: list[Pair]) -> list[Pair]:
    """Look at a few raw streams for signatures that no item event carried, as the baseline's did."""

    def is_late(call: Call, answer: Answer) -> bool:
        is_signed = answer.signatures and answer.api == "responses"
        return bool(is_signed) and only_in_ending(compared.run.raw(call), answer.signatures[0][:_SIGNATURE_START_CHARS])

    few = [pair for pair in signed if pair.after.signatures and pair.after.api == "responses"][:_PAIRS_READ]
    return [pair for pair in few if is_late(pair.call, pair.after) and not is_late(pair.base, pair.before)]


def ending_findings(compared: Compared) -> Iterator[Finding]:
    """Report endings that the route passes off as other endings."""
    cut = [pair for pair in compared.pairs if pair.before.ending == "length"]
    hidden = [pair for pair in cut if pair.after.ending in ("finished", "tool_call") and _beyond_limit(pair) == 0]
    if hidden:
        # An answer can also finish on its last allowed token, so one that does proves little if others are marked.
        cut_arguments = any(isinstance(call.arguments, str) for pair in hidden for call in pair.after.tool_calls)
        never_marked = not any(pair.after.ending == "length" for pair in compared.pairs)
        proven = cut_arguments or never_marked or severity_of(len(hidden), 0, len(cut)) == "loss"
        path = next((line.path for line in compared.lines if line.role == "stop_reason"), None)
        message = f"{_ENDINGS['length']} is reported as finished, so the application uses it as if it were whole."
        remedy = f"{OWN_API} Until then, compare output tokens with the limit."
        yield compared.from_pairs(
            "stop_reason_collapsed", _loss_if(proven), message, hidden, cut, path=path, remedy=remedy
        )
    for line in compared.lines:
        if line.role != "stop_reason" or line.note != "collapsed":
            continue
        was, now = (ENDINGS.get(reason.strip("'").lower()) for reason in (line.values or " -> ").split(" -> "))
        if was == "length" and hidden:
            continue
        severity = _loss_if(line.sure and was in _ENDINGS)
        if not line.same_api and (was == "stop_sequence" or (was, now) == ("context_window", "length")):
            severity = "info"  # the other API has no word for it, and the nearest one is true
        elif was == "length" and any((_beyond_limit(pair) or 0) > 0 for pair in cut):
            continue  # the limit was not applied, so these answers are whole: validity.py reports that
        subject = _ENDINGS.get(was or "", "An unusual ending")
        message = f"{subject} is reported as another ending ({line.values}), so the application cannot tell them apart."
        yield compared.from_line("stop_reason_collapsed", severity, message, line)


def _beyond_limit(pair: Pair) -> int | None:
    """Return by how many tokens the routed answer passes the request's output limit, if both are known."""
    limit, tokens = output_limit(pair.call.request), pair.call.usage.output_tokens
    return tokens - limit if limit and tokens is not None else None


def tool_call_findings(compared: Compared) -> Iterator[Finding]:
    """Report tool calls that no client can run."""
    pairs = [pair for pair in compared.pairs if pair.before.tool_calls or pair.after.tool_calls]
    path = next((line.path for line in compared.lines if line.role == "tool_arguments"), None)
    names = {call.name for pair in pairs for call in pair.before.tool_calls if call.name}
    both_called = [pair for pair in pairs if pair.before.tool_calls and pair.after.tool_calls]
    # Each fault, the pairs that can show it, and whether one case proves it. A model may also write bad arguments.
    faults = (
        (
            "Separate tool calls are glued into one, so none can be run.",
            lambda call: is_glued(call, names),
            pairs,
            True,
        ),
        ("Tool calls come without a name, so the client cannot run them.", lambda call: not call.name, pairs, True),
        (
            "Tool calls come with empty or invalid arguments, so they cannot be run.",
            _lacks_arguments,
            both_called,
            False,
        ),
    )
    for message, is_broken, among, is_proof in faults:
        sides = [[any(map(is_broken, one.tool_calls)) for one in (pair.before, pair.after)] for pair in among]
        worse = [pair for pair, (directly, routed) in zip(among, sides, strict=True) if routed and not directly]
        better = sum(directly and not routed for directly, routed in sides)
        proven = is_proof and worse and not any(directly for directly, _ in sides)
        if severity := "loss" if proven else severity_of(len(worse), better, len(among)):
            remedy = "Turn off streaming or parallel tool calls on this route." if compared.stream else OWN_API
            yield compared.from_pairs("field_lost", severity, message, worse, among, path=path, remedy=remedy)
            return


def _lacks_arguments(call: ToolCall) -> bool:
    """Say whether it has no arguments, or ones that are not JSON."""
    return not call.arguments or isinstance(call.arguments, str)


def is_glued(call: ToolCall, names: set[str]) -> bool:
    """Say whether the name is a real one repeated, or the arguments are one JSON object followed by another."""
    if call.name and call.name not in names and any(not call.name.replace(name, "") for name in names):
        return True
    if not isinstance(call.arguments, str) or not re.match(r"\s*\{", call.arguments):
        return False
    text = call.arguments.lstrip()
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False
    return text[end:].lstrip(", \n").startswith("{")


def field_findings(compared: Compared) -> Iterator[Finding]:
    """From the path report alone: report lost fields by what they are for, and changes of type, order, id and value."""
    topics: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for line in compared.lines:
        if line.verdict == "lost" and (topic := _topic(line)):
            together = (line.path.rpartition("[")[0], line.count) if topic == "unknown" else ()
            topics[topic, *together].append(line)
        elif line.verdict == "changed" and (finding := _change(compared, line)):
            yield finding
    unknown = [key for key in topics if key[0] == "unknown"]
    for key, lines in topics.items():
        if key in unknown[_MAX_UNKNOWN:]:
            continue
        message, *severities = _TOPICS[key[0]]
        line = max(lines, key=lambda line: (line.sure, line.same_api, line.count, line.role != "framing"))
        severity: Any = severities[not line.same_api]
        if severity == "loss" and not line.sure:
            severity, message = "review", f"{message} There are too few calls to rule out chance."
        if key[0] == "unknown":
            names = ", ".join(dict.fromkeys(f"`{_last_key(line.path)}`" for line in lines[:5]))
            message = f"{message} Missing: {names}{' and more' if len(lines) > 5 else ''}."
        yield compared.from_line("field_lost", severity, message, line)


def _last_key(path: str) -> str:
    """Return the last key of a path."""
    return path.rpartition("['")[2].partition("'")[0]


def _topic(line: Any) -> str | None:
    """Say what a lost line is about; None where another check reports it."""
    if line.role in SIGNATURE_ROLES or (line.role == "stop_reason" and line.note == "collapsed"):
        return None
    if line.part and line.note == "absent":
        return str(line.part)
    if line.role in USAGE_ROLES:
        return "usage"
    if line.role in _DETAILS or line.note == "collapsed":
        return "detail"
    if line.part and line.note == "fewer" and (line.change == "iterable_item_removed" or line.role != line.part):
        return "tool_call" if line.role in ("tool_id", "tool_name") else "fewer"
    if line.role.startswith("tool_"):
        return "tool_field"
    return str(line.role) if line.role in _TOPICS else "server_tool" if line.part == "server_tool" else "unknown"


def _change(compared: Compared, line: Any) -> Finding | None:
    """Make the finding for a changed line, if it calls for one."""
    if line.note == "retyped":
        proven = line.sure and line.same_api and line.role not in _DETAILS
        message = f"`{_last_key(line.path)}` holds another type ({line.values}), so code that reads it can crash."
        return compared.from_line("type_changed", "loss" if proven else "review", message, line)
    if line.note in _CHANGES:
        code, message = _CHANGES[line.note]
        matters = line.note in ("reordered", "exposed") or (line.note == "merged" and line.same_api)
        return compared.from_line(code, "review" if matters else "info", message, line)
    # Input and cache counts are priced by the cost study, and two APIs count output differently.
    counted = line.role in USAGE_ROLES and (line.role not in ("output_tokens", "reasoning_tokens") or not line.same_api)
    if line.sure and line.values and not counted and line.role not in (*_DETAILS, "framing"):
        message = f"`{_last_key(line.path)}` differs more steadily than chance explains ({line.values})."
        return compared.from_line("value_changed", "review", message, line)
    return None
