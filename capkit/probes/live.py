"""The probes for a hosted gateway, which see only what a real model answers.

A fault that a replay can see too is recognised by the same code in `checks`. Any other loss needs evidence that chance
cannot give, and the analysis then also checks that the baseline showed the effect.

A probe's forced tool, strict schema or limit is one that the provider enforces, so a breach of it is a proof. A replay
cannot assume that of a user's requests, and counts the same breaches in the paired test.
"""

import re
from collections.abc import Callable, Iterable

import orjson
from msgspec.structs import replace

from capkit.apis import compose
from capkit.apis.asked import constraints_of
from capkit.apis.compose import BETA_FEATURE, LONG_LIMIT
from capkit.apis.edits import handed_back, with_streaming
from capkit.apis.usage import RECOVERABLE
from capkit.apis.values import Body
from capkit.cache.follow_ups import echo, handbook, marked_prompt
from capkit.checks.answers import (
    Compared,
    Pair,
    ending_findings,
    field_findings,
    reasoned,
    signature_findings,
    tool_call_findings,
)
from capkit.checks.counts import ADDED_TOKENS, SAME_TOKENS, check_counts, is_far_less
from capkit.checks.delivery import buffered_findings, is_held, long_streams, model_findings, stored_answer_findings
from capkit.checks.validity import (
    Check,
    arguments_breach,
    output_format_breach,
    output_limit_breach,
    tool_choice_breach,
)
from capkit.diff import diff_run
from capkit.findings import Finding, Severity, rank
from capkit.frames import calls_frame, pairs_frame
from capkit.probes import prompts
from capkit.probes.caching import CACHE_PROBES
from capkit.probes.matrix import Level
from capkit.probes.trials import CANNOT_ASK, PLAIN, STREAMED, Probe, Step, Verdict, as_replay, failed, lost, unverified

TRIES = 3  # the fewest pairs in which the paired test can find a loss
EFFORT_FACTOR = 1.25  # answers at one effort vary in length, so those at a higher one must be clearly longer
CUT_SHARE = 0.9  # of a limit: an answer that is cut there is counted a little short by some tokenizers
LONG_ANSWER_TOKENS = 1024  # the commonest added cap, so a shorter answer rules out nothing

_REFUSED = (400, 422)
_SIGNATURE_TOKEN = re.compile(r"[\w+/-]{20,}", re.ASCII)  # a gateway may wrap the provider's signature in JSON


def _count(steps: list[Step], test: Callable[[Step], object]) -> int:
    return sum(bool(test(step)) for step in steps)


def _input_tokens(step: Step) -> int:
    return step.call.usage.input_tokens or 0


def _compared(steps: list[Step], base: list[Step]) -> Compared:
    """The steps that succeeded on both routes, as a detector reads them."""
    run, call = as_replay([*steps, *base]), steps[0].call
    return Compared(run, call.route, call.stream, [Pair.of(*calls) for calls in run.pairs(call.route)])


def _detected(findings: Iterable[Finding], level: Level = "accepted", evidence: str = "") -> Verdict | None:
    """A detector's worst finding as a verdict. It keeps its own words unless shorter `evidence` is given."""
    worst = next((finding for finding in rank(findings) if finding.severity != "info"), None)
    return Verdict(level, evidence or worst.message, worst.severity) if worst else None


def _breaches(check: Check, steps: list[Step]) -> list[str]:
    """What is wrong with each answer to which a check applies; "" for one that passes."""
    results = (check(constraints_of(step.sent.body), step.answer, step.call) for step in steps)
    return [result for result in results if result is not None]


def _usage_findings(steps: list[Step], base: list[Step], code: str) -> list[Finding]:
    run = as_replay([*steps, *base])
    findings = check_counts(run, pairs_frame(calls_frame(run), run.baseline)).findings
    return [finding for finding in findings if finding.code == code]


def second_turn(steps: list[Step], reasoning: bool = True) -> list[Body]:
    """Hand back one answer: a signed one if there is any, and if possible one that called a tool."""
    answered = [step for step in steps if not step.call.error]
    step = max(answered, key=lambda step: (bool(step.answer.signatures), bool(step.answer.tool_calls)), default=None)
    if step is None:
        return []
    results = {call.id or "": "4 degrees and clear." for call in step.answer.tool_calls}
    return [handed_back(step.sent.api, step.sent.body, step.call.body or {}, results, reasoning=reasoning)]


def second_turn_and_controls(steps: list[Step]) -> list[Body]:
    """The second turn whole, without its reasoning, and with a damaged signature."""
    signatures = [signature for step in steps if not step.call.error for signature in step.answer.signatures]
    if not signatures:
        return []
    (whole,) = second_turn(steps)
    damaged = orjson.dumps(whole).decode()
    for token in (one for signature in signatures for one in _SIGNATURE_TOKEN.findall(signature)):
        middle = len(token) // 2
        damaged = damaged.replace(token, token[:middle] + ("1" if token[middle] == "0" else "0") + token[middle + 1 :])
    return [whole, *second_turn(steps, reasoning=False), orjson.loads(damaged)]


def signed_turn(steps: list[Step], base: list[Step]) -> Verdict:
    """Two ways of asking for reasoning, then the second turn and its controls. A 200 there proves nothing."""
    first = [step for step in steps[:2] if not step.call.error]
    if not first:
        return failed(steps[0])
    unsigned = [one for one in signature_findings(_compared(first, base)) if one.code == "signature_lost"]
    if verdict := _detected(unsigned, evidence="Signatures were missing or damaged."):
        return verdict
    if not _count(first, lambda step: step.answer.signatures):
        return unverified("The model returned no signed reasoning.")
    if len(steps) < 5:
        return Verdict("round_tripped", "A signature came back, but there was no second turn to return it in.")
    kept, removed, damaged = steps[2:]
    if kept.call.status in _REFUSED:
        return lost("Its own signed turn was refused.", level="round_tripped")
    if kept.call.error:
        return failed(kept)
    if removed.call.status in _REFUSED or damaged.call.status in _REFUSED:
        return Verdict("honoured", "The second turn is accepted with its signature, and refused without it intact.")
    if removed.call.error or not _input_tokens(kept) or not _input_tokens(removed):
        return Verdict("round_tripped", "The second turn was accepted, but no token count shows what it held.")
    if difference := _input_tokens(kept) - _input_tokens(removed):
        return Verdict("honoured", f"Handing the reasoning back changed the model's input by {difference:,} tokens.")
    if not _count(first, lambda step: step.answer.signatures and step.answer.tool_calls):
        return Verdict("round_tripped", "The model called no tool, and only a tool turn must keep its reasoning.")
    return lost("The model's input is the same with the reasoning and without it.", level="round_tripped")


def reasons_when_asked(steps: list[Step], base: list[Step]) -> Verdict:
    """Without a budget, then with one. Hidden reasoning looks like none, so this never reports a loss."""
    unasked, asked = (reasoned(step.answer, step.call) for step in steps)
    if asked and not unasked:
        return Verdict("honoured", "The model reasoned with a budget, and not without one.")
    if asked:
        return Verdict("round_tripped", "Reasoning came back, but it does so without a budget too.")
    return Verdict("accepted", "No reasoning came back. It may be hidden, or the budget dropped.")


def follows_effort(steps: list[Step], base: list[Step]) -> Verdict:
    """Low and high effort in turn. Lengths vary by chance, so this never reports a loss."""
    low, high = ([step.call.usage.output_tokens or 0 for step in steps[start::2]] for start in (0, 1))
    evidence = f"Output took {min(low):,} to {max(low):,} tokens at low effort, {min(high):,} to {max(high):,} at high."
    return Verdict("honoured" if min(high) > EFFORT_FACTOR * max(low) > 0 else "accepted", evidence)


def enforces_schema(steps: list[Step], base: list[Step]) -> Verdict:
    """Two requests to break a strict schema; then a schema that strict mode refuses, with the flag and without."""
    *against_schema, open_strict, open_plain = steps
    if failure := next((step for step in against_schema if step.call.error), None):
        return failed(failure)
    if any(_breaches(arguments_breach, against_schema)):
        return lost("A strict tool was called with arguments that its schema forbids.")
    if open_strict.call.status in _REFUSED and not open_plain.call.error:
        return Verdict("honoured", "Arguments kept to the schema, and a schema unfit for strict mode was refused.")
    if open_strict.call.error:
        return Verdict("accepted", "Arguments kept to the schema, which may be chance.")
    return Verdict(
        "accepted", "A schema unfit for strict mode passed: the flag was dropped or the schema edited.", "review"
    )


def answers_in_schema(steps: list[Step], base: list[Step]) -> Verdict:
    """The question invites prose, so JSON can only come from the schema."""
    if not (breaches := _breaches(output_format_breach, steps)):
        return unverified("No answer was finished.")
    evidence = f"{breaches.count('')} of {len(breaches)} finished answers were JSON in the schema."
    return lost(evidence) if any(breaches) else Verdict("honoured", evidence)


def separate_calls(steps: list[Step], base: list[Step]) -> Verdict:
    """A model may choose fewer calls, but never glued ones."""
    most = max(len(step.answer.tool_calls) for step in steps)
    no_fault = Verdict("honoured" if most > 1 else "accepted", f"The most calls in one answer was {most}.")
    return _detected(tool_call_findings(_compared(steps, base))) or no_fault


def one_call_only(steps: list[Step], base: list[Step]) -> Verdict:
    """Two questions without the limit, then two with it."""
    counts = [len(step.answer.tool_calls) for step in steps]
    if any(_breaches(tool_choice_breach, steps)):
        return lost(f"{max(counts[2:])} calls came back despite a limit of one.")
    if not constraints_of(steps[-1].sent.body).one_call:
        return CANNOT_ASK
    if min(counts[:2]) > 1 and min(counts[2:]) == max(counts[2:]) == 1:
        return Verdict("honoured", "Several calls came back without the limit, and one with it.")
    return Verdict("accepted", "The model did not always make several calls without the limit.")


def calls_forced_tool(steps: list[Step], base: list[Step]) -> Verdict:
    """The question has no use for the tool."""
    if sum(map(bool, _breaches(tool_choice_breach, steps))) == len(steps):
        return lost("The model answered in words although a tool was forced.")
    called = _count(steps, lambda step: step.answer.tool_calls)
    return Verdict("honoured" if called == len(steps) else "accepted", f"{called} of {len(steps)} answers called it.")


def recalls_word(steps: list[Step], base: list[Step]) -> Verdict:
    """A weak model can miss the word, so a loss also needs the document's tokens to be missing."""
    recalled = sum(word in step.answer.text.lower() for word, step in zip(prompts.CODE_WORDS, steps, strict=True))
    evidence = f"{recalled} of {len(steps)} answers gave the word planted in the document."
    if recalled:
        return Verdict("honoured", evidence)
    if base and _input_tokens(steps[0]) and is_far_less(_input_tokens(steps[0]), _input_tokens(base[0])):
        return lost(f"{evidence} Input was {_input_tokens(steps[0]):,} tokens, against {_input_tokens(base[0]):,}.")
    return Verdict("accepted", evidence)


def cites(steps: list[Step], base: list[Step]) -> Verdict:
    """A model may leave any one answer uncited."""
    cited = _count(steps, lambda step: step.answer.has_citations)
    evidence = f"{cited} of {len(steps)} answers carried citations."
    compared = _compared(steps, base)
    lines = [line for line in diff_run(compared.run).itertuples() if line.part == "citation"]
    if dropped := _detected(field_findings(replace(compared, lines=lines))):
        return dropped._replace(evidence=f"{evidence} {dropped.evidence}")
    return Verdict("honoured" if cited else "accepted", evidence)


def stops(steps: list[Step], base: list[Step]) -> Verdict:
    """A count that should end just before the stop sequence."""
    numbers = re.findall(r"\b\d+\b", steps[0].answer.text)
    if str(prompts.STOP_NUMBER) in numbers[:-1]:
        return lost("The answer ran on past the stop sequence.")
    if str(prompts.STOP_NUMBER - 1) in numbers[-2:]:
        return Verdict("honoured", "The answer ended at the stop sequence.")
    return Verdict("accepted", "The model never reached the stop sequence.")


def reports_truncation(steps: list[Step], base: list[Step]) -> Verdict:
    """A long count under a short limit."""
    if any(_breaches(output_limit_breach, steps)):
        output, limit = steps[0].call.usage.output_tokens, constraints_of(steps[0].sent.body).output_limit
        return lost(f"{output:,} tokens came back under a limit of {limit}.", "field_lost")
    if steps[0].answer.ending == "length":
        return Verdict("honoured", "The answer was cut at the limit, and said so.")
    hidden = _detected(ending_findings(_compared(steps, base)), evidence="The cut answer was reported as finished.")
    return hidden or Verdict("accepted", "The answer did not reach the limit.")


def runs_long(steps: list[Step], base: list[Step]) -> Verdict:
    """A long count, with no limit where the API allows that."""
    output, base_output = (side[0].call.usage.output_tokens or 0 if side else 0 for side in (steps, base))
    cut = steps[0].answer.ending == "length"
    if cut and 0 < output < CUT_SHARE * min(base_output, LONG_LIMIT):
        return lost(f"The answer was cut at {output:,} tokens; the baseline's ran to {base_output:,}.")
    if output > LONG_ANSWER_TOKENS and (not cut or output >= CUT_SHARE * LONG_LIMIT):
        return Verdict("honoured", f"An answer of {output:,} tokens came back. A cap above that would not show.")
    return Verdict("accepted", f"The answer ended at {output:,} tokens, too soon to rule out a cap.")


def adds_no_prompt(steps: list[Step], base: list[Step]) -> Verdict:
    """The requests are so small that another tokenizer could not explain a surplus."""
    if not base or not _input_tokens(steps[0]) or not _input_tokens(base[0]):
        return unverified("There are no input counts to compare.")
    tokens, base_tokens = _input_tokens(steps[0]), _input_tokens(base[0])
    evidence = f"A tiny request took {tokens:,} input tokens, against {base_tokens:,} on the baseline."
    no_fault = Verdict("honoured" if tokens - base_tokens < ADDED_TOKENS else "accepted", evidence)
    return _detected(_usage_findings(steps, base, "prompt_inflated")) or no_fault


def contradiction(problem: str) -> Verdict:
    """Counters that contradict one another. It is for review if the total still shows the true counts."""
    severity: Severity = "review" if problem in RECOVERABLE else "loss"
    return Verdict("round_tripped", f"The counts contradict one another: {problem}.", severity)


def takes_beta(steps: list[Step], base: list[Step]) -> Verdict:
    """The provider refuses the feature's field unless its flag arrives too."""
    if BETA_FEATURE.keys() <= (steps[0].call.body or {}).keys():
        return Verdict("round_tripped", "A feature behind one well-known flag answered. Other flags may be dropped.")
    return Verdict("accepted", "The feature left no trace in the answer.")


def adds_up(steps: list[Step], base: list[Step]) -> Verdict:
    """Neither caching nor streaming may change what the input adds up to."""
    counted = all(map(_input_tokens, steps))
    findings = _usage_findings(steps, base, "usage_inconsistent")
    if verdict := _detected(findings, "round_tripped" if counted else "accepted"):
        return verdict
    if problem := next(filter(None, (step.call.usage.problem for step in steps)), None):
        return contradiction(problem)
    if not (counted and base and all(map(_input_tokens, base))):
        return unverified("There are no input counts to compare.")
    surpluses = [_input_tokens(step) - _input_tokens(direct) for step, direct in zip(steps, base, strict=False)]
    evidence = f"A call counted {_input_tokens(steps[0]):,} input tokens, and {_input_tokens(base[0]):,} directly."
    # The prompts are of one size, so a template or a tokenizer adds the same to each.
    return Verdict("honoured" if max(surpluses) - min(surpluses) <= SAME_TOKENS else "round_tripped", evidence)


def streams_unbuffered(steps: list[Step], base: list[Step]) -> Verdict:
    """Content should arrive over about as long as it does directly."""
    compared = _compared(steps, base)
    if not (streams := long_streams(compared)):
        return unverified("The streams passed too quickly to show buffering.")
    base_s, spread_s = streams[0].base.spread_s, streams[0].call.spread_s
    evidence = f"Content arrived over {spread_s:.2f} s, against {base_s:.2f} s on the baseline."
    return _detected(buffered_findings(compared)) or Verdict(
        "accepted" if all(map(is_held, streams)) else "honoured", evidence
    )


def answers_afresh(steps: list[Step], base: list[Step]) -> Verdict:
    """Open questions, each asked twice."""
    repeated = [
        one
        for side in (steps, base)
        for first, again in zip(side[::2], side[1::2], strict=False)
        for one in (first, replace(again, call=replace(again.call, row=first.call.row, repeat=1)))
    ]
    findings = stored_answer_findings(Compared(as_replay(repeated), steps[0].call.route))
    varied = sum(first.answer.text != again.answer.text for first, again in zip(steps[::2], steps[1::2], strict=True))
    evidence = f"{varied} of {len(steps) // 2} repeated requests got another answer."
    return _detected(findings) or Verdict("honoured" if varied else "accepted", evidence)


def names_model(steps: list[Step], base: list[Step]) -> Verdict:
    """A route can put any name in a response, so a match is only `round_tripped`."""
    if not base or not all(step.call.answered_by for step in (*steps, *base)):
        return unverified("The answers name no model.")
    if findings := list(model_findings(_compared(steps, base))):
        return _detected(findings) or unverified(findings[0].message)
    return Verdict("round_tripped", "The answers name the baseline's model. Only the wire test can confirm it.")


def _strict_steps(_: int) -> list[Body]:
    strict, not_closed = prompts.weather_tool() | compose.STRICT, prompts.weather_tool(closed=False)
    tools = {"Oslo": strict, "Lima": strict, "Turin": not_closed | compose.STRICT, "Quito": not_closed}
    return [prompts.against_schema(city, weather) for city, weather in tools.items()]


LIVE_PROBES = (
    *CACHE_PROBES,
    Probe(
        "stream_usage",
        lambda _: [prompts.ask(f"{handbook(200)} {echo(step)}") for step in range(TRIES)],
        adds_up,
        STREAMED,
        then=lambda steps: [with_streaming(steps[0].sent.api, steps[0].sent.body, False)],
    ),
    Probe("usage_totals", lambda tokens: [marked_prompt("system", tokens, step) for step in (0, 1)], adds_up, PLAIN),
    Probe("no_added_prompt", lambda _: [prompts.ask(echo(step)) for step in range(TRIES)], adds_no_prompt, PLAIN),
    Probe(
        "reasoning_signature",
        lambda _: [prompts.thinking_tool_turn(setting) for setting in (compose.think(1024), compose.effort("high"))],
        signed_turn,
        then=second_turn_and_controls,
        steps_are_alternatives=True,
        judges_errors=True,
    ),
    Probe(
        "reasoning_budget",
        lambda _: [prompts.puzzle(0, 2048), prompts.reasoned_puzzle()],
        reasons_when_asked,
        PLAIN,
        asks="budget",
    ),
    Probe(
        "reasoning_effort",
        lambda _: [prompts.puzzle(step) | compose.effort(level) for step in range(3) for level in ("low", "high")],
        follows_effort,
        PLAIN,
    ),
    Probe("strict_tools", _strict_steps, enforces_schema, PLAIN, judges_errors=True),
    Probe(
        "tool_choice",
        lambda _: [prompts.with_tools(echo(step)) | compose.force_tool(prompts.WEATHER) for step in (0, 1)],
        calls_forced_tool,
        PLAIN,
    ),
    Probe("parallel_tools", lambda _: [prompts.two_cities(step) for step in (0, 1)], separate_calls),
    Probe(
        "parallel_limit",
        lambda _: [prompts.two_cities(step) | (compose.ONE_CALL if step > 1 else {}) for step in range(4)],
        one_call_only,
        PLAIN,
    ),
    Probe("structured_output", lambda _: [prompts.city_as_json(step) for step in range(3)], answers_in_schema),
    Probe(
        "documents",
        lambda _: [prompts.planted_word(step) for step in range(3)],
        recalls_word,
        PLAIN,
        asks="media",
    ),
    Probe(
        "citations",
        lambda _: [prompts.planted_word(step, cited=True) for step in range(TRIES)],
        cites,
        asks="citations",
    ),
    Probe(
        "stop_sequences",
        lambda _: [prompts.counting(30, 256) | compose.stop_at(str(prompts.STOP_NUMBER))],
        stops,
        asks="stop",
    ),
    Probe(
        "beta_headers",
        lambda _: [prompts.ask(echo()) | compose.BETA_FEATURE],
        takes_beta,
        PLAIN,
        asks=".context_management.edits[clear_tool_uses_20250919].type",
        headers=compose.FEATURE_HEADERS,
    ),
    Probe("truncation", lambda _: [prompts.counting(500, prompts.SHORT_LIMIT)], reports_truncation),
    # Last, since the worst case of a call with no limit may not fit under a small cap.
    Probe("no_output_cap", lambda _: [prompts.counting(2000, None)], runs_long, STREAMED, stage="last"),
    Probe(
        "stream_pacing",
        lambda _: [prompts.counting(last, 1024) for last in range(300, 300 + TRIES)],
        streams_unbuffered,
        STREAMED,
        stage="timed",
    ),
    Probe("same_model", lambda _: [prompts.ask(echo(step)) for step in range(3)], names_model, PLAIN),
    Probe("fresh_answers", lambda _: [prompts.open_question(step // 2) for step in range(2 * TRIES)], answers_afresh),
)
