"""Judges that hold both sides of a call, and so need no baseline and no allowance for chance."""

import re
from collections.abc import Callable

import orjson

from capkit.apis.answers import read_answer
from capkit.apis.asked import Asked, block_order
from capkit.apis.compose import LONG_LIMIT, UNKNOWN_FIELD
from capkit.apis.models import same_model
from capkit.apis.prompt import Block
from capkit.prices.lookup import look_up
from capkit.probes.arrival import CHECKS
from capkit.probes.judge_live import contradiction
from capkit.probes.records import Judge, Seen, Upstream, Verdict, failed, lost, unverified

_NOT_CACHED = unverified("The provider cached nothing, so there was no count to pass on.")
_NO_SUCH_THING = unverified("The provider's API has no exact counterpart, or what it depends on is already lost.")
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+")  # Chinese and Japanese put no space between words
_USUAL_LIMIT = 4096  # tokens; Messages demands a limit, and most translators fill in this one
_TEMPLATE_TOKENS = 8  # what a gateway may count for its own framing
_TEMPLATE_WORDS = 3  # a role label or a separator is not an instruction


def _provider(step: Seen) -> Upstream:
    """The matrix calls these judges only on steps that reached the provider."""
    assert step.upstream
    return step.upstream


def _holds(body: object, value: str) -> bool:
    return orjson.dumps(value) in orjson.dumps(body)


def arrives(capability: str, otherwise: str) -> Judge:
    """Every step must pass the capability's check; `otherwise` says what its failing means."""

    def judge(seen: list[Seen], base: list[Seen]) -> Verdict:
        results = [CHECKS[capability](step.sent, _provider(step).arrived) for step in seen]
        if False in results:
            return lost(otherwise)
        return Verdict("honoured", "Arrived at the provider intact.") if any(results) else _NO_SUCH_THING

    return judge


def keeps_betas(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Names the missing flags, which come from capkit or from the config."""
    missing = sorted(seen[0].sent.betas - _provider(seen[0]).arrived.betas)
    return arrives("beta_headers", f"These flags never arrived: {', '.join(missing)}.")(seen, base)


def keeps_breakpoint(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The marked block must arrive marked, and not merged with the changing block after it."""
    verdict = arrives("cache_system", "No marker arrived on the steady block.")(seen, base)
    steady, changing = (block.text or "" for block in seen[0].sent.blocks[:2])
    markers = [marker for marker in _provider(seen[0]).arrived.markers if steady[-80:] in marker.text]
    if markers and all(changing in marker.text for marker in markers):
        return lost("The steady block was merged with the changing one, so the marker covers both.")
    stripped = verdict.severity and not _provider(seen[0]).arrived.markers
    return verdict._replace(code="cache_not_delivered") if stripped else verdict


def same_prefix(segment: str, otherwise: str) -> Judge:
    """Equal prefixes must arrive equal to one another. A rewrite that is the same each time costs nothing."""

    def judge(seen: list[Seen], base: list[Seen]) -> Verdict:
        forms = {tuple(b.digest for b in _provider(step).arrived.blocks if b.segment == segment) for step in seen}
        if len(forms) > 1:
            return lost(f"{otherwise}: {len(forms)} forms in {len(seen)} calls.")
        return Verdict("honoured", f"Arrived the same in {len(seen)} calls.") if any(forms) else _NO_SUCH_THING

    return judge


def adds_no_prompt(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Counts the words and tools that arrived and were not sent."""
    words = max(_words(_provider(step).arrived.blocks) - _words(step.sent.blocks) for step in seen)
    tools = max(len(_provider(step).arrived.tools) - len(step.sent.tools) for step in seen)
    if tools > 0:
        return lost(f"{tools} tools were added to the request.")
    if words > _TEMPLATE_WORDS:
        return lost(f"{words:,} words were added to the prompt.")
    return Verdict("honoured", "Nothing was added." if words <= 0 else f"Only {words} words of template were added.")


def _words(blocks: list[Block]) -> int:
    return sum(len(_WORD.findall(block.text or "")) for block in blocks)


def adds_no_cap(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A high limit, then none where the API allows that. The model's own ceiling is no cap."""
    if seen[0].call.error:
        return failed(seen[0])
    for step in seen:
        limit = step.upstream.arrived.output_limit if step.upstream else None
        if limit is not None and limit < min(step.sent.output_limit or LONG_LIMIT, LONG_LIMIT):
            asked = f"{step.sent.output_limit:,}" if step.sent.output_limit else "none"
            evidence = f"An output limit of {limit:,} tokens arrived where {asked} was asked for."
            demanded = not step.sent.output_limit and _provider(step).arrived.api == "messages"
            return Verdict("accepted", evidence, "review" if demanded and limit >= _USUAL_LIMIT else "loss")
    return Verdict("honoured", f"No limit under {LONG_LIMIT:,} tokens was added.")


def same_model_arrives(seen: list[Seen], base: list[Seen]) -> Verdict:
    """An alias may resolve to any one model; a real model's name must stay that model."""
    asked = seen[0].sent.model or ""
    names = [_provider(step).arrived.model or "" for step in seen]
    wanted = [asked, *(step.sent.model or "" for step in base[:1])]
    others = sum(not any(same_model(name, one) for one in wanted) for name in names)
    if not others:
        return Verdict("honoured", "The provider was asked for the same model.")
    evidence = f"The provider was asked for another model in {others} of {len(seen)} calls."
    if not all(same_model(name, names[0]) for name in names) or (look_up(asked) and look_up(names[0])):
        return lost(evidence)
    if look_up(asked):
        return Verdict("accepted", f"{evidence} Its name may be a deployment of the same one.", "review")
    if look_up(wanted[-1]) and look_up(names[0]):
        return Verdict("accepted", "The route's alias leads to another model than the baseline's.", "review")
    return unverified("The name is an alias, so there is nothing to compare it with.")


def keeps_unknown_request_field(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The provider may refuse the field, as a real one would; it has then arrived."""
    upstream = seen[0].upstream
    if upstream is None:
        return failed(seen[0])
    if all(_holds(upstream.arrived.body, name) for name in UNKNOWN_FIELD):
        return Verdict("honoured", "Arrived at the provider intact.")
    return Verdict("accepted", "A field that the gateway does not know was dropped without an error.", "review")


def keeps_unknown_response_field(seen: list[Seen], base: list[Seen]) -> Verdict:
    """An ordinary answer, then one with a new field."""
    plain, novel = (set(_provider(step).body) for step in seen)
    if not novel - plain:
        return _NO_SUCH_THING
    if all(_holds(seen[1].call.body, name) for name in novel - plain):
        return Verdict("honoured", "Came back to the client.")
    return Verdict("accepted", "A field that the gateway does not know never came back.", "review")


def passes_cache_counts(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A write, then a read."""
    written, read = seen[0].billed.cache_write_tokens, seen[1].billed.cache_read_tokens
    told_written, told_read = seen[0].call.usage.cache_write_tokens, seen[1].call.usage.cache_read_tokens
    if not read:
        return _NOT_CACHED
    if told_read != read:
        told = "none" if told_read is None else f"{told_read:,}"
        return lost(f"The provider read {read:,} tokens from the cache, and the route reported {told}.")
    if written and told_written != written:
        return Verdict("round_tripped", "Reads are reported exactly, but not writes.")
    return Verdict("honoured", "Reads and writes are reported exactly.")


def passes_totals(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Input and output must be the provider's, in whichever convention."""
    for step in seen:
        told, billed = step.call.usage, step.billed
        if told.input_tokens is None or told.output_tokens is None:
            return lost("The answer carried no token counts.")
        if (
            abs(told.input_tokens - (billed.input_tokens or 0)) > _TEMPLATE_TOKENS
            or told.output_tokens != billed.output_tokens
        ):
            counts = [
                f"{usage.input_tokens or 0:,} in and {usage.output_tokens or 0:,} out" for usage in (billed, told)
            ]
            return lost(f"The provider counted {counts[0]}; the route reported {counts[1]}.", level="round_tripped")
        if told.problem and not billed.problem:
            return contradiction(told.problem)
    return Verdict("honoured", "The counts are the provider's.")


def returns_signature(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A signed turn, then the client's whole answer handed back."""
    if seen[0].call.error or not seen[0].upstream:
        return failed(seen[0])
    issued = read_answer(seen[0].upstream.body).signatures
    if not issued:
        return unverified("The provider was not asked to reason.")
    if len(seen) > 1 and seen[1].upstream and set(issued) <= set(seen[1].upstream.arrived.signatures):
        if seen[1].call.error:
            return lost("The signature arrived on edited reasoning, which was refused.", level="round_tripped")
        return Verdict("honoured", "The signature came back, and reached the provider on the next turn.")
    if not all(any(signature in got for got in seen[0].answer.signatures) for signature in issued):
        return lost("The provider's signature never reached the client intact.")
    if len(seen) < 2 or not seen[0].answer.tool_calls:
        return Verdict("round_tripped", "The signature came back, but no tool call to answer.")
    if not seen[1].upstream and (verdict := failed(seen[1])).level != "rejected":
        return verdict
    return lost("The signature came back, but did not reach the provider on the next turn.", level="round_tripped")


def keeps_block_order(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Reasoning between texts must go back in its place."""
    first = seen[0].upstream
    if seen[0].call.error or not first:
        return failed(seen[0])
    if len(seen) < 2 or not seen[1].upstream or first.arrived.api != "messages":
        return _NO_SUCH_THING
    back = seen[1].upstream.arrived
    if not set(read_answer(first.body).signatures) <= set(back.signatures):
        return unverified("The reasoning did not go back, so it has no order.")
    issued, returned = _merged(block_order(first.body)), _merged(block_order(back.body))
    if issued == returned:
        return Verdict("honoured", "The blocks went back in their order.")
    return Verdict("round_tripped", "All the reasoning went back, but its blocks were reordered.", "review")


def _merged(kinds: list[str]) -> str:
    """Joining neighbouring texts reorders nothing."""
    return re.sub(r"(text )+", "text ", " ".join(kinds) + " ")


def passes_calls(seen: list[Seen], base: list[Seen]) -> Verdict:
    """New ids are harmless; names, arguments and their order are not."""
    made, got = (
        [(call.name, call.arguments) for call in answer.tool_calls]
        for answer in (read_answer(_provider(seen[0]).body), seen[0].answer)
    )
    if len(made) < 2:
        return unverified("The provider made no parallel calls.")
    if made == got:
        return Verdict("honoured", f"{len(made)} calls came back as they were made.")
    return lost(f"The provider made {len(made)} calls, which came back altered or as {len(got)}.")


def passes_citations(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The request for them must arrive, and then they must come back."""
    if not read_answer(_provider(seen[0]).body).has_citations:
        verdict = arrives("citations", "The request for citations never arrived.")(seen, base)
        return verdict if verdict.severity else _NO_SUCH_THING
    if seen[0].answer.has_citations:
        return Verdict("honoured", "The provider's citations came back.")
    return lost("The provider's citations never came back.")


def passes_ending(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Any spelling will do, as long as the client can tell this ending from an ordinary one."""
    issued, got = read_answer(_provider(seen[0]).body), seen[0].answer
    if issued.ending in ("finished", "tool_call", None):
        return _NO_SUCH_THING
    if got.ending in (issued.ending, "other") or _holds(seen[0].call.body, issued.stop_reason or ""):
        return Verdict("honoured", "The ending came back distinct.")
    if got.ending in ("finished", "tool_call", "stop_sequence", None):
        return lost("The ending came back as an ordinary stop.")
    if "refusal" in (issued.ending, got.ending):
        return lost("A refusal and an answer that was cut short come back as the same ending.")
    return Verdict("round_tripped", "The answer is marked as unfinished, but for another reason.")


def passes_status(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The provider refuses every attempt, and says when to try again."""
    call, upstream = seen[0].call, seen[0].upstream
    if upstream is None or call.status is None:
        return unverified("The call never reached the provider, or its connection was lost.")
    if not call.error:
        return lost(f"The provider's {upstream.status} came back as a success.")
    if call.status != upstream.status:
        return Verdict("accepted", f"The provider's {upstream.status} came back as {call.status}.", "review")
    if not any(name in call.headers for name in ("retry-after", "retry-after-ms")):
        return Verdict("round_tripped", "The status came back, without its Retry-After header.")
    return Verdict("honoured", "The status and its Retry-After header came back.")


def shows_failure(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A stream that broke at the provider must not end like a whole one."""
    if seen[0].upstream is None:
        return unverified("The call never reached the provider.")
    if seen[0].call.error:
        return Verdict("honoured", "The client can see that the stream failed.")
    return lost("The broken stream was given a normal ending.")


def answers_afresh(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The same request twice must reach the provider twice."""
    if failure := next((step for step in seen if step.call.error), None):
        return failed(failure)
    if all(step.upstream for step in seen):
        return Verdict("honoured", "Each repeat reached the provider.")
    return lost("A repeat was answered from a store, without reaching the provider.")


def expressible(capability: str) -> Callable[[Asked], bool]:
    """Whether a request, as written for a route's API, still asks for the capability."""
    return lambda sent: CHECKS[capability](sent, sent) is not None
