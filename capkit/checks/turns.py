"""Can an application carry on from this answer? Signatures, endings and tool calls."""

import json
import re
from collections.abc import Iterator

import orjson

from capkit.apis.answers import ENDINGS, Answer
from capkit.apis.api import ToolCall
from capkit.apis.http import signature_setting
from capkit.apis.models import is_other_model
from capkit.apis.requests import features, must_think, output_limit
from capkit.apis.responses import only_in_ending
from capkit.checks.evidence import Compared, Pair, loss_if
from capkit.diff import diff_paths
from capkit.diff.chance import NEVER_DELIVERED, is_sure
from capkit.diff.matching import SIGNATURE_ROLES
from capkit.findings import Finding
from capkit.runs import Call

OWN_API = "Use the gateway's endpoint for the provider's own API, or its pass-through."
_NO_WAY_BACK = "the model's reasoning cannot be handed back, so the next turn of a tool loop fails or runs without it."
_MIN_SIGNATURE_CHARS = 20
_ENDINGS = {
    "length": "An answer cut off at the output limit",
    "refusal": "A refusal",
    "paused": "A paused turn, which must be sent back to continue,",
    "context_window": "An answer cut off by a full context window",
    "stop_sequence": "An answer ended by a stop sequence",
    "tool_call": "A turn that waits for a tool result",
}


def signature_findings(compared: Compared) -> Iterator[Finding]:
    """Report reasoning that comes back unsigned, with a false signature, or not at all."""
    signed = [pair for pair in compared.pairs if pair.before.signatures and _comparable(pair)]
    if not signed:
        return
    lines = [line for line in compared.lines if line.role in SIGNATURE_ROLES]
    lost = [line for line in lines if line.verdict == "lost"]
    remedy = signature_setting(signed[0].call.headers) or OWN_API
    short = [pair for pair in signed if len(pair.after.signatures) < len(pair.before.signatures) and _gone(pair)]
    unsigned = [pair for pair in short if not pair.after.signatures]
    proven = short if any(line.sure for line in lost) else _stripped(compared, unsigned)
    if shown := proven or (short if lost else []):
        message = f"Signatures are missing: {_NO_WAY_BACK}"
        if not proven:
            message = f"Too few calls to rule out chance, but signatures are missing. If that is steady, {_NO_WAY_BACK}"
        where = {"path": _signature_path(shown), "remedy": remedy}
        yield compared.from_pairs("signature_lost", loss_if(bool(proven)), message, shown, len(signed), **where)
    elif damaged := _damaged([pair for pair in signed if pair.after.signatures]):
        message = f"Signatures come back cut short or replaced by a constant: {_NO_WAY_BACK}"
        where = {"path": _signature_path(damaged), "remedy": remedy}
        yield compared.from_pairs("signature_lost", "loss", message, damaged, len(signed), **where)
    elif moved := [line for line in lines if line.verdict == "moved" and line.same_api and line.count == line.of]:
        message = f"Signatures come back at `{moved[0].to_path}`. A client that rebuilds the turn will leave them out."
        yield compared.from_line("signature_moved", "review", message, moved[0], "Send the whole answer back.")
    elif compared.stream and (late := _signed_late(compared, signed)):
        message = "Signatures arrive only in the stream's last event, so a client that collects items has none."
        remedy = "Take the reasoning items from the completed response."
        yield compared.from_pairs("signature_moved", "review", message, late, len(late), remedy=remedy)


def _comparable(pair: Pair) -> bool:
    """Say whether both sides asked the same model for reasoning; a row may bring a body for each route."""
    ours, theirs = pair.base.request, pair.call.request
    if ours is not theirs and "thinking" in features(ours) - features(theirs) and not pair.after.has_reasoning:
        return False
    return not is_other_model(pair.base.model, pair.call.model)


def _gone(pair: Pair) -> bool:
    """Say whether a signature is nowhere in the routed body, under whatever name."""
    if pair.after.ending == "length" and not pair.after.text and pair.before.ending != "length":
        return False  # cut off while thinking, before a signature is issued
    text = orjson.dumps(pair.call.body).decode()
    return not all(signature in text for signature in pair.before.signatures)


def _signature_path(pairs: list[Pair]) -> str | None:
    """Return where the baseline has the signatures of these pairs."""
    lines = diff_paths([(pair.base.body, pair.call.body) for pair in pairs[:20]]).itertuples()
    return next((str(line.path) for line in lines if line.role in SIGNATURE_ROLES), None)


def _stripped(compared: Compared, unsigned: list[Pair]) -> list[Pair]:
    """Return the answers that must have been signed: the model reasoned or was made to, and then it always signs."""
    gained = [pair for pair in compared.pairs if pair.after.signatures and not pair.before.signatures]
    may_skip = {pair.base.model for pair in gained}
    may_not_sign = {pair.base.model for pair in gained if _reasoned(pair.before.has_reasoning, pair.base)}
    return [
        pair
        for pair in unsigned
        if (_reasoned(pair.after.has_reasoning, pair.call) and pair.base.model not in may_not_sign)
        or (must_think(pair.call.request) and pair.base.model not in may_skip)
    ]


def _reasoned(has_reasoning: bool, call: Call) -> bool:
    """Say whether an answer shows or counts any reasoning."""
    return has_reasoning or bool(call.usage.reasoning_tokens)


def _damaged(pairs: list[Pair]) -> list[Pair]:
    """Find signatures that the provider cannot have issued. Real ones differ, in bytes and in length."""
    ours, theirs = [pair.before.signatures[0] for pair in pairs], [pair.after.signatures[0] for pair in pairs]
    if len(set(ours)) > 2 and len(set(theirs)) == 1 and len({pair.after.id for pair in pairs}) > 1:
        return pairs
    if len(set(ours)) >= NEVER_DELIVERED:
        if 2 * max(map(len, theirs)) <= min(map(len, ours)):
            return pairs
        if len(set(map(len, theirs))) == 1 and sum(len(one) > len(theirs[0]) for one in set(ours)) >= NEVER_DELIVERED:
            return pairs if len(set(map(len, ours))) >= NEVER_DELIVERED else []
    return [pair for pair, one, other in zip(pairs, ours, theirs, strict=True) if _is_stub(other, one)]


def _is_stub(signature: str, real: str) -> bool:
    """Say whether a signature is the start of the real one, or too short to be any."""
    too_short = len(signature) < _MIN_SIGNATURE_CHARS <= len(real) / 2 and "redacted" not in signature.lower()
    return too_short or (signature != real and real.startswith(signature))


def _signed_late(compared: Compared, signed: list[Pair]) -> list[Pair]:
    """Look at a few raw streams for signatures that no item event carried."""
    few = [pair for pair in signed if pair.after.signatures and pair.after.api == "responses"][:5]
    return [pair for pair in few if only_in_ending(compared.run.raw(pair.call), pair.after.signatures[0][:32])]


def ending_findings(compared: Compared) -> Iterator[Finding]:
    """Report endings that the route passes off as other endings."""
    cut = [pair for pair in compared.pairs if pair.before.ending == "length"]
    hidden = [pair for pair in cut if pair.after.ending in ("finished", "tool_call") and _beyond_limit(pair) == 0]
    if hidden:
        # An answer can also finish on its last allowed token, so one that does proves little if others are marked.
        torn = any(isinstance(call.arguments, str) for pair in hidden for call in pair.after.tool_calls)
        proven = torn or len(hidden) > 2 or not any(pair.after.ending == "length" for pair in compared.pairs)
        path = next((line.path for line in compared.lines if line.role == "stop_reason"), None)
        message = f"{_ENDINGS['length']} is reported as finished, so the application uses it as if it were whole."
        remedy = f"{OWN_API} Until then, compare output tokens with the limit."
        yield compared.from_pairs(
            "stop_reason_collapsed", loss_if(proven), message, hidden, len(cut), path=path, remedy=remedy
        )
    for line in compared.lines:
        if line.role != "stop_reason" or line.note != "collapsed":
            continue
        was, now = (ENDINGS.get(reason.strip("'").lower()) for reason in (line.values or " -> ").split(" -> "))
        if was == "length" and hidden:
            continue
        severity = loss_if(line.sure and was in _ENDINGS)
        if not line.same_api and (was == "stop_sequence" or (was, now) == ("context_window", "length")):
            severity = "info"  # the other API has no word for it, and the nearest one is true
        elif was == "length" and any((_beyond_limit(pair) or 0) > 0 for pair in cut):
            severity = "review"  # the limit was not applied, so these answers may well be whole
        subject = _ENDINGS.get(was or "", "An unusual ending")
        message = f"{subject} is reported as another ending ({line.values}), so the application cannot tell them apart."
        yield compared.from_line("stop_reason_collapsed", severity, message, line, OWN_API)


def _beyond_limit(pair: Pair) -> int | None:
    """Return by how many tokens the routed answer passes the request's output limit, if both are known."""
    limit, tokens = output_limit(pair.call.request), pair.call.usage.output_tokens
    return tokens - limit if limit and tokens is not None else None


def tool_call_findings(compared: Compared) -> Iterator[Finding]:
    """Report tool calls that no client can run."""
    pairs = [pair for pair in compared.pairs if pair.before.tool_calls or pair.after.tool_calls]
    path = next((line.path for line in compared.lines if line.role == "tool_arguments"), None)
    faults = (
        (_is_glued, "Separate tool calls are merged into one, with their arguments glued together; none can be run."),
        (lambda call: not call.name, "Tool calls come without a name, so the client cannot run or answer them."),
    )
    for is_broken, message in faults:
        broken = [pair for pair in pairs if any(map(is_broken, pair.after.tool_calls))]
        directly = sum(any(map(is_broken, pair.before.tool_calls)) for pair in pairs)
        if broken and (not directly or is_sure(len(broken), directly, len(pairs))):
            remedy = "Turn off streaming or parallel tool calls on this route." if compared.stream else OWN_API
            yield compared.from_pairs("field_lost", "loss", message, broken, len(pairs), path=path, remedy=remedy)
            return
    # A model may also write bad arguments, so these are counted both ways.
    states = [
        (pair, _bad_arguments(pair.before), _bad_arguments(pair.after))
        for pair in pairs
        if pair.before.tool_calls and pair.after.tool_calls
    ]
    broken = [pair for pair, directly, routed in states if routed and not directly]
    mended = sum(directly and not routed for _, directly, routed in states)
    if is_sure(len(broken), mended, sum(not directly for _, directly, _ in states)):
        message = "Tool calls come with empty or invalid arguments, so the client cannot run them."
        yield compared.from_pairs("field_lost", "loss", message, broken, len(states), path=path, remedy=OWN_API)


def _bad_arguments(answer: Answer) -> bool:
    """Say whether some tool call has no arguments, or ones that are not JSON."""
    return any(not call.arguments or isinstance(call.arguments, str) for call in answer.tool_calls)


def _is_glued(call: ToolCall) -> bool:
    """Say whether the arguments are one JSON object followed by another."""
    if not isinstance(call.arguments, str) or not re.match(r"\s*\{", call.arguments):
        return False
    text = call.arguments.lstrip()
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return False
    return text[end:].lstrip(", \n").startswith("{")
