"""The probes of the wire test. They hold both sides of a call, and so need no baseline and no allowance for chance."""

import re

import orjson
from msgspec.structs import replace

from capkit.apis import compose
from capkit.apis.answers import read_answer
from capkit.apis.asked import block_order
from capkit.apis.compose import LONG_LIMIT, UNKNOWN_FIELD
from capkit.apis.models import same_model
from capkit.apis.prompt import Block
from capkit.apis.usage import Usage, read_usage
from capkit.apis.values import Body
from capkit.cache.follow_ups import echo, marked_prompt
from capkit.prices.lookup import look_up
from capkit.probes import prompts
from capkit.probes.arrival import CHECKS
from capkit.probes.caching import AFFINITY, CONVERSATION
from capkit.probes.live import TRIES, contradiction, flows, second_turn
from capkit.probes.trials import PLAIN, STREAMED, Judge, Probe, Step, Upstream, Verdict, failed, lost, unverified

_NOT_CACHED = unverified("The provider cached nothing, so there was no count to pass on.")
_NO_SUCH_THING = unverified("The provider's API has no exact counterpart, or what it depends on is already lost.")
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+")  # Chinese and Japanese put no space between words
_USUAL_LIMIT = 4096  # tokens; Messages demands a limit, and most translators fill in this one
_FRAMING_TOKENS = 8  # what a gateway may count for its own framing
_TEMPLATE_WORDS = 3  # a role label or a separator is not an instruction
_NO_MARKER = "The marker never arrived."
_DROPPED = "The setting never arrived."
_SIMPLE = prompts.ask(echo())
_SHORT = 40  # tokens: a marker is seen to arrive whether or not its prefix is long enough to cache


def _provider(step: Step) -> Upstream:
    """The analysis calls these judges only on steps that reached the provider."""
    assert step.upstream
    return step.upstream


def _billed(step: Step) -> Usage:
    return read_usage(_provider(step).body)


def _holds(body: object, value: str) -> bool:
    return orjson.dumps(value) in orjson.dumps(body)


def arrives(capability: str, otherwise: str) -> Judge:
    """Every step must pass the capability's check; `otherwise` says what its failing means."""

    def judge(steps: list[Step], base: list[Step]) -> Verdict:
        results = [CHECKS[capability](step.sent, _provider(step).arrived) for step in steps]
        if False in results:
            return lost(otherwise)
        return Verdict("honoured", "Arrived at the provider intact.") if any(results) else _NO_SUCH_THING

    return judge


def keeps_betas(steps: list[Step], base: list[Step]) -> Verdict:
    """Names the missing flags, which come from capkit or from the config."""
    missing = sorted(steps[0].sent.betas - _provider(steps[0]).arrived.betas)
    return arrives("beta_headers", f"These flags never arrived: {', '.join(missing)}.")(steps, base)


def keeps_breakpoint(steps: list[Step], base: list[Step]) -> Verdict:
    """The marked block must arrive marked, and not merged with the changing block after it."""
    verdict = arrives("cache_system", "No marker arrived on the steady block.")(steps, base)
    steady, changing = (block.text or "" for block in steps[0].sent.blocks[:2])
    markers = [marker for marker in _provider(steps[0]).arrived.markers if steady[-80:] in marker.text]
    if markers and all(changing in marker.text for marker in markers):
        return lost("The steady block was merged with the changing one, so the marker covers both.")
    stripped = verdict.severity and not _provider(steps[0]).arrived.markers
    return verdict._replace(code="cache_not_delivered") if stripped else verdict


def same_prefix(segment: str, otherwise: str) -> Judge:
    """Equal prefixes must arrive equal to one another. A rewrite that is the same each time costs nothing."""

    def judge(steps: list[Step], base: list[Step]) -> Verdict:
        forms = {tuple(b.digest for b in _provider(step).arrived.blocks if b.segment == segment) for step in steps}
        if len(forms) > 1:
            return lost(f"{otherwise}: {len(forms)} forms in {len(steps)} calls.")
        return Verdict("honoured", f"Arrived the same in {len(steps)} calls.") if any(forms) else _NO_SUCH_THING

    return judge


def adds_no_prompt(steps: list[Step], base: list[Step]) -> Verdict:
    """Counts the words and tools that arrived and were not sent."""
    words = max(_words(_provider(step).arrived.blocks) - _words(step.sent.blocks) for step in steps)
    tools = max(len(_provider(step).arrived.tools) - len(step.sent.tools) for step in steps)
    if tools > 0:
        return lost(f"{tools} tools were added to the request.")
    if words > _TEMPLATE_WORDS:
        return lost(f"{words:,} words were added to the prompt.")
    return Verdict("honoured", "Nothing was added." if words <= 0 else f"Only {words} words of template were added.")


def _words(blocks: list[Block]) -> int:
    return sum(len(_WORD.findall(block.text or "")) for block in blocks)


def adds_no_cap(steps: list[Step], base: list[Step]) -> Verdict:
    """A high limit, then none where the API allows that. The model's own ceiling is no cap."""
    if steps[0].call.error:
        return failed(steps[0])
    for step in steps:
        limit = step.upstream.arrived.output_limit if step.upstream else None
        if limit is not None and limit < min(step.sent.output_limit or LONG_LIMIT, LONG_LIMIT):
            asked = f"{step.sent.output_limit:,}" if step.sent.output_limit else "none"
            evidence = f"An output limit of {limit:,} tokens arrived where {asked} was asked for."
            demanded = not step.sent.output_limit and _provider(step).arrived.api == "messages"
            return Verdict("accepted", evidence, "review" if demanded and limit >= _USUAL_LIMIT else "loss")
    return Verdict("honoured", f"No limit under {LONG_LIMIT:,} tokens was added.")


def same_model_arrives(steps: list[Step], base: list[Step]) -> Verdict:
    """An alias may resolve to any one model; a real model's name must stay that model."""
    asked = steps[0].sent.model or ""
    names = [_provider(step).arrived.model or "" for step in steps]
    wanted = [asked, *(step.sent.model or "" for step in base[:1])]
    others = sum(not any(same_model(name, one) for one in wanted) for name in names)
    if not others:
        return Verdict("honoured", "The provider was asked for the same model.")
    evidence = f"The provider was asked for another model in {others} of {len(steps)} calls."
    if not all(same_model(name, names[0]) for name in names) or (look_up(asked) and look_up(names[0])):
        return lost(evidence)
    if look_up(asked):
        return Verdict("accepted", f"{evidence} Its name may be a deployment of the same one.", "review")
    if look_up(wanted[-1]) and look_up(names[0]):
        return Verdict("accepted", "The route's alias leads to another model than the baseline's.", "review")
    return unverified("The name is an alias, so there is nothing to compare it with.")


def keeps_unknown_request_field(steps: list[Step], base: list[Step]) -> Verdict:
    """The provider may refuse the field, as a real one would; it has then arrived."""
    upstream = steps[0].upstream
    if upstream is None:
        return failed(steps[0])
    if all(_holds(upstream.arrived.body, name) for name in UNKNOWN_FIELD):
        return Verdict("honoured", "Arrived at the provider intact.")
    return Verdict("accepted", "A field that the gateway does not know was dropped without an error.", "review")


def keeps_unknown_response_field(steps: list[Step], base: list[Step]) -> Verdict:
    """An ordinary answer, then one with a new field."""
    plain, novel = (set(_provider(step).body) for step in steps)
    if not novel - plain:
        return _NO_SUCH_THING
    if all(_holds(steps[1].call.body, name) for name in novel - plain):
        return Verdict("honoured", "Came back to the client.")
    return Verdict("accepted", "A field that the gateway does not know never came back.", "review")


def passes_cache_counts(steps: list[Step], base: list[Step]) -> Verdict:
    """A write, then a read."""
    written, read = _billed(steps[0]).cache_write_tokens, _billed(steps[1]).cache_read_tokens
    told_written, told_read = steps[0].call.usage.cache_write_tokens, steps[1].call.usage.cache_read_tokens
    if not read:
        return _NOT_CACHED
    if told_read != read:
        told = "none" if told_read is None else f"{told_read:,}"
        return lost(f"The provider read {read:,} tokens from the cache, and the route reported {told}.")
    if written and told_written != written:
        return Verdict("round_tripped", "Reads are reported exactly, but not writes.")
    return Verdict("honoured", "Reads and writes are reported exactly.")


def passes_totals(steps: list[Step], base: list[Step]) -> Verdict:
    """Input and output must be the provider's, in whichever convention."""
    for step in steps:
        told, billed = step.call.usage, _billed(step)
        if told.input_tokens is None or told.output_tokens is None:
            return lost("The answer carried no token counts.")
        if (
            abs(told.input_tokens - (billed.input_tokens or 0)) > _FRAMING_TOKENS
            or told.output_tokens != billed.output_tokens
        ):
            counts = [
                f"{usage.input_tokens or 0:,} in and {usage.output_tokens or 0:,} out" for usage in (billed, told)
            ]
            return lost(f"The provider counted {counts[0]}; the route reported {counts[1]}.", level="round_tripped")
        if told.problem and not billed.problem:
            return contradiction(told.problem)
    return Verdict("honoured", "The counts are the provider's.")


def returns_signature(steps: list[Step], base: list[Step]) -> Verdict:
    """A signed turn, then the client's whole answer handed back."""
    if steps[0].call.error or not steps[0].upstream:
        return failed(steps[0])
    issued = read_answer(steps[0].upstream.body).signatures
    if not issued:
        return unverified("The provider was not asked to reason.")
    if len(steps) > 1 and steps[1].upstream and set(issued) <= set(steps[1].upstream.arrived.signatures):
        if steps[1].call.error:
            return lost("The signature arrived on edited reasoning, which was refused.", level="round_tripped")
        return Verdict("honoured", "The signature came back, and reached the provider on the next turn.")
    if not all(any(signature in got for got in steps[0].answer.signatures) for signature in issued):
        return lost("The provider's signature never reached the client intact.")
    if len(steps) < 2 or not steps[0].answer.tool_calls:
        return Verdict("round_tripped", "The signature came back, but no tool call to answer.")
    if not steps[1].upstream and (verdict := failed(steps[1])).level != "rejected":
        return verdict
    return lost("The signature came back, but did not reach the provider on the next turn.", level="round_tripped")


def keeps_block_order(steps: list[Step], base: list[Step]) -> Verdict:
    """Reasoning between texts must go back in its place."""
    first = steps[0].upstream
    if steps[0].call.error or not first:
        return failed(steps[0])
    if len(steps) < 2 or not steps[1].upstream or first.arrived.api != "messages":
        return _NO_SUCH_THING
    back = steps[1].upstream.arrived
    if not set(read_answer(first.body).signatures) <= set(back.signatures):
        return unverified("The reasoning did not go back, so it has no order.")
    issued, returned = _merged(block_order(first.body)), _merged(block_order(back.body))
    if issued == returned:
        return Verdict("honoured", "The blocks went back in their order.")
    return Verdict("round_tripped", "All the reasoning went back, but its blocks were reordered.", "review")


def _merged(kinds: list[str]) -> str:
    """Joining neighbouring texts reorders nothing."""
    return re.sub(r"(text )+", "text ", " ".join(kinds) + " ")


def passes_calls(steps: list[Step], base: list[Step]) -> Verdict:
    """New ids are harmless; names, arguments and their order are not."""
    made, got = (
        [(call.name, call.arguments) for call in answer.tool_calls]
        for answer in (read_answer(_provider(steps[0]).body), steps[0].answer)
    )
    if len(made) < 2:
        return unverified("The provider made no parallel calls.")
    if made == got:
        return Verdict("honoured", f"{len(made)} calls came back as they were made.")
    return lost(f"The provider made {len(made)} calls, which came back altered or as {len(got)}.")


def passes_citations(steps: list[Step], base: list[Step]) -> Verdict:
    """The request for them must arrive, and then they must come back."""
    if not read_answer(_provider(steps[0]).body).has_citations:
        verdict = arrives("citations", "The request for citations never arrived.")(steps, base)
        return verdict if verdict.severity else _NO_SUCH_THING
    if steps[0].answer.has_citations:
        return Verdict("honoured", "The provider's citations came back.")
    return lost("The provider's citations never came back.")


def passes_ending(steps: list[Step], base: list[Step]) -> Verdict:
    """Any spelling will do, as long as the client can tell this ending from an ordinary one."""
    issued, got = read_answer(_provider(steps[0]).body), steps[0].answer
    if issued.ending in ("finished", "tool_call", None):
        return _NO_SUCH_THING
    if got.ending in (issued.ending, "other") or _holds(steps[0].call.body, issued.stop_reason or ""):
        return Verdict("honoured", "The ending came back distinct.")
    if got.ending in ("finished", "tool_call", "stop_sequence", None):
        return lost("The ending came back as an ordinary stop.")
    if "refusal" in (issued.ending, got.ending):
        return lost("A refusal and an answer that was cut short come back as the same ending.")
    return Verdict("round_tripped", "The answer is marked as unfinished, but for another reason.")


def passes_status(steps: list[Step], base: list[Step]) -> Verdict:
    """The provider refuses every attempt, and says when to try again."""
    call, upstream = steps[0].call, steps[0].upstream
    if upstream is None or call.status is None:
        return unverified("The call never reached the provider, or its connection was lost.")
    if not call.error:
        return lost(f"The provider's {upstream.status} came back as a success.")
    if call.status != upstream.status:
        return Verdict("accepted", f"The provider's {upstream.status} came back as {call.status}.", "review")
    if not any(name in call.headers for name in ("retry-after", "retry-after-ms")):
        return Verdict("round_tripped", "The status came back, without its Retry-After header.")
    return Verdict("honoured", "The status and its Retry-After header came back.")


def shows_failure(steps: list[Step], base: list[Step]) -> Verdict:
    """A stream that broke at the provider must not end like a whole one."""
    if steps[0].upstream is None:
        return unverified("The call never reached the provider.")
    if steps[0].call.error:
        return Verdict("honoured", "The client can see that the stream failed.")
    return lost("The broken stream was given a normal ending.")


def answers_afresh(steps: list[Step], base: list[Step]) -> Verdict:
    """The same request twice must reach the provider twice."""
    if failure := next((step for step in steps if step.call.error), None):
        return failed(failure)
    if all(step.upstream for step in steps):
        return Verdict("honoured", "Each repeat reached the provider.")
    return lost("A repeat was answered from a store, without reaching the provider.")


def arrival(capability: str, otherwise: str, *steps: Body) -> Probe:
    """Requests that must pass the capability's check in `arrival.CHECKS`, if the route's API can still ask for it."""
    check = CHECKS[capability]
    return Probe(
        capability,
        lambda _: list(steps),
        arrives(capability, otherwise),
        asks=lambda sent: check(sent, sent) is not None,
    )


def _write_and_read(tokens: int) -> list[Body]:
    return [marked_prompt("system", tokens, step) for step in (0, 1)]


def ending(capability: str, script: str) -> Probe:
    """An answer that ends in an unusual way."""
    return Probe(capability, lambda _: [prompts.scripted(script)], passes_ending)


def failure(capability: str, script: str, verdict: Judge, streams: tuple[bool, ...]) -> Probe:
    """A failure. These go last, since a gateway may then rest the provider for a while."""
    return Probe(capability, lambda _: [prompts.scripted(script)], verdict, streams, judges_errors=True, stage="last")


WIRE_PROBES = (
    arrival("cache_system", _NO_MARKER, marked_prompt("system", _SHORT, 0)),
    arrival("cache_tools", _NO_MARKER, marked_prompt("tools", _SHORT, 0)),
    arrival("cache_messages", _NO_MARKER, marked_prompt("messages", _SHORT, 0)),
    arrival("cache_tool_result", _NO_MARKER, marked_prompt("tool results", _SHORT, 0)),
    arrival("cache_top_level", _NO_MARKER, marked_prompt("top level", _SHORT, 1)),
    Probe(
        "cache_breakpoint",
        lambda _: [prompts.marked_before_change(_SHORT, 0)],
        keeps_breakpoint,
        asks=lambda sent: sent.markers,
    ),
    replace(CONVERSATION, streams=(False, True)),
    arrival(
        "cache_ttl_1h",
        "The marker arrived without its lifetime.",
        marked_prompt("system", _SHORT, 0, compose.MARKED_1H),
    ),
    AFFINITY,
    arrival("cache_key", _DROPPED, _SIMPLE | compose.CACHE_KEY),
    arrival("later_system", "The message was moved ahead of the history, or dropped.", prompts.reminded(_SHORT, 0)),
    Probe(
        "stable_prefix",
        lambda _: [marked_prompt("system", _SHORT, step) for step in (0, 1)],
        same_prefix("system", "The same system prompt arrived changed"),
        PLAIN,
        later=lambda _: [marked_prompt("system", _SHORT, 2)],
        wait_s=1.1,  # long enough for an inserted time of day to change
    ),
    Probe(
        "stable_tools",
        lambda _: [prompts.many_tools(step) for step in range(5)],
        same_prefix("tools", "The same tools arrived changed or reordered"),
        PLAIN,
    ),
    Probe("cache_usage", _write_and_read, passes_cache_counts),
    Probe(
        "usage_totals",
        lambda tokens: [*_write_and_read(tokens), prompts.reasoned_puzzle()],
        passes_totals,
    ),
    Probe("stream_usage", lambda _: [prompts.counting(40, 256)], passes_totals, STREAMED),
    Probe("no_added_prompt", lambda _: [_SIMPLE, prompts.every_kind_of_text()], adds_no_prompt),
    Probe(
        "reasoning_signature",
        lambda _: [prompts.thinking_tool_turn(compose.think(1024), "redacted")],
        returns_signature,
        then=second_turn,
        judges_errors=True,
    ),
    Probe(
        "reasoning_order",
        lambda _: [prompts.thinking_tool_turn(compose.think(1024), "interleaved")],
        keeps_block_order,
        then=second_turn,
        judges_errors=True,
    ),
    arrival("reasoning_budget", "The budget was dropped or lowered.", prompts.puzzle(0, 8000) | compose.think(5000)),
    arrival(
        "reasoning_effort",
        "The effort was dropped or changed.",
        *(prompts.puzzle(step) | compose.effort(level) for step, level in enumerate(("low", "high"))),
    ),
    arrival(
        "strict_tools",
        "The tool arrived without its strict flag.",
        prompts.with_tools(echo(), prompts.weather_tool() | compose.STRICT),
    ),
    arrival(
        "tool_schema",
        "The schema lost a constraint, or its properties were reordered.",
        prompts.with_tools(echo(), prompts.booking_tool()),
    ),
    arrival("tool_choice", _DROPPED, prompts.with_tools(echo()) | compose.force_tool(prompts.WEATHER)),
    arrival(
        "tool_errors", "The result arrived as a success.", prompts.after_tool(compose.tool_result("No.", failed=True))
    ),
    Probe("parallel_tools", lambda _: [prompts.two_cities()], passes_calls),
    arrival("parallel_limit", _DROPPED, prompts.two_cities() | compose.ONE_CALL),
    arrival(
        "structured_output",
        "The schema was dropped, or its properties were changed or reordered.",
        prompts.city_as_json(0),
    ),
    arrival(
        "whole_prompt",
        "A message, a system block or a tool never arrived, or the texts changed places.",
        prompts.every_kind_of_text(),
    ),
    arrival("documents", "A text document or a PDF never arrived.", prompts.planted_word(0), prompts.with_pdf()),
    arrival("images", "The image never arrived.", prompts.with_image()),
    Probe(
        "citations",
        lambda _: [prompts.planted_word(0, cited=True)],
        passes_citations,
        asks=lambda sent: sent.cites,
    ),
    arrival("stop_sequences", _DROPPED, _SIMPLE | compose.stop_at("STOP")),
    Probe(
        "no_output_cap",
        lambda _: [prompts.ask(echo(), compose.LONG_LIMIT), prompts.ask(echo(1), None)],
        adds_no_cap,
        judges_errors=True,
    ),
    arrival("temperature", "The setting was dropped or changed.", _SIMPLE | compose.TEMPERATURE),
    arrival("user_id", "The id was dropped or replaced.", _SIMPLE | compose.USER_ID),
    Probe("beta_headers", lambda _: [_SIMPLE], keeps_betas, headers=compose.BETA_HEADERS),
    Probe(
        "unknown_request_field",
        lambda _: [_SIMPLE | compose.UNKNOWN_FIELD],
        keeps_unknown_request_field,
        judges_errors=True,
    ),
    Probe("truncation", lambda _: [prompts.counting(500, prompts.SHORT_LIMIT)], passes_ending),
    ending("refusal", "refusal"),
    ending("pause", "pause"),
    ending("context_exceeded", "context-exceeded"),
    failure("rate_limit", "429", passes_status, PLAIN),
    failure("overloaded", "529", passes_status, PLAIN),
    failure("stream_cut", "cut", shows_failure, STREAMED),
    failure("stream_error", "stream-error", shows_failure, STREAMED),
    Probe(
        "stream_pacing",
        lambda _: [prompts.counting(last, 4096) for last in range(700, 700 + TRIES)],
        flows,
        STREAMED,
        stage="timed",
    ),
    Probe(
        "unknown_response_field",
        lambda _: [_SIMPLE, prompts.scripted("unknown-field")],
        keeps_unknown_response_field,
    ),
    Probe("same_model", lambda _: [prompts.ask(echo(n)) for n in range(6)], same_model_arrives, PLAIN),
    Probe("fresh_answers", lambda _: [prompts.open_question()] * 2, answers_afresh, judges_errors=True),
)
