"""Judges of what a real model did. A loss needs evidence that chance cannot give; the matrix then also checks
that the baseline showed the effect."""

import re
from collections.abc import Callable

import orjson

from capkit.apis.compose import BETA_FEATURE, LONG_LIMIT
from capkit.apis.edits import handed_back
from capkit.apis.models import same_model
from capkit.apis.usage import RECOVERABLE
from capkit.apis.values import Body, parsed
from capkit.findings import Severity
from capkit.prices.lookup import look_up
from capkit.probes import prompts
from capkit.probes.records import Seen, Verdict, failed, lost, unverified
from capkit.probes.schemas import property_names

_TEMPLATE_TOKENS = 16
_MIN_SPREAD_S = 0.05  # a stream that passes faster than this cannot show buffering
_REFUSED = (400, 422)
_SIGNATURE_TOKEN = re.compile(r"[\w+/-]{20,}", re.ASCII)  # a gateway may wrap the provider's signature in JSON


def _count(seen: list[Seen], test: Callable[[Seen], object]) -> int:
    return sum(bool(test(step)) for step in seen)


def _input_tokens(step: Seen) -> int:
    return step.call.usage.input_tokens or 0


def second_turn(seen: list[Seen], reasoning: bool = True) -> list[Body]:
    """Hand back one answer: a signed one if there is any, and if possible one that called a tool."""
    answered = [step for step in seen if not step.call.error]
    step = max(answered, key=lambda step: (bool(step.answer.signatures), bool(step.answer.tool_calls)), default=None)
    if step is None:
        return []
    results = {call.id or "": "4 degrees and clear." for call in step.answer.tool_calls}
    return [handed_back(step.sent.api, step.sent.body, step.call.body or {}, results, reasoning=reasoning)]


def second_turn_and_controls(seen: list[Seen]) -> list[Body]:
    """The second turn whole, without its reasoning, and with a damaged signature."""
    signatures = [signature for step in seen if not step.call.error for signature in step.answer.signatures]
    if not signatures:
        return []
    (whole,) = second_turn(seen)
    damaged = orjson.dumps(whole).decode()
    for token in (found for signature in signatures for found in _SIGNATURE_TOKEN.findall(signature)):
        middle = len(token) // 2
        damaged = damaged.replace(token, token[:middle] + ("1" if token[middle] == "0" else "0") + token[middle + 1 :])
    return [whole, *second_turn(seen, reasoning=False), orjson.loads(damaged)]


def signed_turn(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Two ways of asking for reasoning, then the second turn and its controls. A 200 there proves nothing."""
    first = [step for step in seen[:2] if not step.call.error]
    if not first:
        return failed(seen[0])
    if not _count(first, lambda step: step.answer.signatures):
        # A budget makes the model reason on every call; under an effort it may choose not to.
        if _count(first, lambda step: step.answer.has_reasoning):
            return lost("Reasoning came back without its signature.")
        if base and base[0].answer.signatures and not seen[0].call.error:
            return lost("No signed reasoning came back, although a reasoning budget was set.")
        return unverified("The model returned no reasoning.")
    if len(seen) < 5:
        return Verdict("round_tripped", "A signature came back, but there was no second turn to return it in.")
    kept, removed, damaged = seen[2:]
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


def reasons_when_asked(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Without a budget, then with one. Hidden reasoning looks like none, so this never accuses."""
    unasked, asked = (step.answer.has_reasoning or bool(step.call.usage.reasoning_tokens) for step in seen)
    if asked and not unasked:
        return Verdict("honoured", "The model reasoned with a budget, and not without one.")
    if asked:
        return Verdict("round_tripped", "Reasoning came back, but it does so without a budget too.")
    return Verdict("accepted", "No reasoning came back. It may be hidden, or the budget dropped.")


def follows_effort(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Low and high effort in turn. Lengths vary by chance, so this never accuses."""
    low, high = ([step.call.usage.output_tokens or 0 for step in seen[start::2]] for start in (0, 1))
    evidence = f"Output took {min(low):,} to {max(low):,} tokens at low effort, {min(high):,} to {max(high):,} at high."
    return Verdict("honoured" if min(high) > 1.25 * max(low) > 0 else "accepted", evidence)


def enforces_schema(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Two orders against a strict schema; then a schema that strict mode refuses, with the flag and without."""
    *orders, open_strict, open_plain = seen
    if failure := next((step for step in orders if step.call.error), None):
        return failed(failure)
    calls = [call for step in orders if step.answer.ending != "length" for call in step.answer.tool_calls]
    if any(isinstance(call.arguments, dict) and call.arguments.get("unit") not in prompts.UNITS for call in calls):
        return lost("A strict tool was called with arguments that its schema forbids.")
    if open_strict.call.status in _REFUSED and not open_plain.call.error:
        return Verdict("honoured", "Arguments kept to the schema, and a schema unfit for strict mode was refused.")
    if open_strict.call.error:
        return Verdict("accepted", "Arguments kept to the schema, which may be chance.")
    return Verdict(
        "accepted", "A schema unfit for strict mode passed: the flag was dropped or the schema edited.", "review"
    )


def answers_in_schema(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The question invites prose, so JSON can only come from the schema."""
    whole = [parsed(step.answer.text) for step in seen if step.answer.ending == "finished"]
    fits = sum(isinstance(value, dict) and set(value) == set(property_names(prompts.CITY_SCHEMA)) for value in whole)
    evidence = f"{fits} of {len(whole)} finished answers were JSON in the schema."
    if not whole:
        return unverified("No answer was finished.")
    return Verdict("honoured", evidence) if fits == len(whole) else lost(evidence)


def separate_calls(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A model may choose fewer calls, but never glued names or arguments."""
    calls = [call for step in seen if step.answer.ending != "length" for call in step.answer.tool_calls]
    names_glued = any((call.name or "").count(prompts.WEATHER) > 1 for call in calls)
    if names_glued or any(isinstance(call.arguments, str) and re.search(r"}\s*{", call.arguments) for call in calls):
        return lost("Separate tool calls came back glued into one.")
    most = max(len(step.answer.tool_calls) for step in seen)
    return Verdict("honoured" if most > 1 else "accepted", f"The most calls in one answer was {most}.")


def one_call_only(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Two questions without the limit, then two with it."""
    counts = [len(step.answer.tool_calls) for step in seen]
    if max(counts[2:]) > 1:
        return lost(f"{max(counts[2:])} calls came back despite a limit of one.")
    if min(counts[:2]) > 1 and min(counts[2:]) == 1:
        return Verdict("honoured", "Several calls came back without the limit, and one with it.")
    return Verdict("accepted", "The model did not always make several calls without the limit.")


def calls_forced_tool(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The question has no use for the tool."""
    if all(step.answer.ending == "finished" for step in seen):
        return lost("The model answered in words although a tool was forced.")
    called = _count(seen, lambda step: step.answer.tool_calls)
    return Verdict("honoured" if called == len(seen) else "accepted", f"{called} of {len(seen)} answers called it.")


def recalls_word(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A weak model can miss the word, so a loss also needs the document's tokens to be missing."""
    found = sum(word in step.answer.text.lower() for word, step in zip(prompts.CODE_WORDS, seen, strict=True))
    evidence = f"{found} of {len(seen)} answers gave the word planted in the document."
    if found:
        return Verdict("honoured", evidence)
    if base and 0 < _input_tokens(seen[0]) < _input_tokens(base[0]) / 2:
        return lost(f"{evidence} Input was {_input_tokens(seen[0]):,} tokens, against {_input_tokens(base[0]):,}.")
    return Verdict("accepted", evidence)


def cites(seen: list[Seen], base: list[Seen]) -> Verdict:
    """One uncited answer is chance; none cited where the baseline cites every time is not."""
    cited, base_cited = (_count(steps, lambda step: step.answer.has_citations) for steps in (seen, base))
    evidence = f"{cited} of {len(seen)} answers carried citations."
    if cited:
        return Verdict("honoured", evidence)
    return lost(evidence) if base_cited == len(seen) else Verdict("accepted", evidence)


def stops(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A count that should end just before the stop sequence."""
    numbers = re.findall(r"\b\d+\b", seen[0].answer.text)
    if str(prompts.STOP_NUMBER) in numbers[:-1]:
        return lost("The answer ran on past the stop sequence.")
    if str(prompts.STOP_NUMBER - 1) in numbers[-2:]:
        return Verdict("honoured", "The answer ended at the stop sequence.")
    return Verdict("accepted", "The model never reached the stop sequence.")


def reports_truncation(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A long count under a short limit."""
    answer, output = seen[0].answer, seen[0].call.usage.output_tokens or 0
    if answer.ending == "length":
        return Verdict("honoured", "The answer was cut at the limit, and said so.")
    if output > 4 * prompts.SHORT_LIMIT:
        return lost(f"{output:,} tokens came back under a limit of {prompts.SHORT_LIMIT}.", "field_lost")
    if answer.ending == "finished" and output == prompts.SHORT_LIMIT:
        return lost("The answer was cut at the limit, and reported as finished.")
    return Verdict("accepted", "The answer did not reach the limit.")


def runs_long(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A long count, with no limit where the API allows that."""
    output, base_output = (steps[0].call.usage.output_tokens or 0 if steps else 0 for steps in (seen, base))
    cut = seen[0].answer.ending == "length"
    if cut and 0 < output < 0.9 * min(base_output, LONG_LIMIT):
        return lost(f"The answer was cut at {output:,} tokens; the baseline's ran to {base_output:,}.")
    if output > 1024 and (not cut or output >= 0.9 * LONG_LIMIT):
        return Verdict("honoured", f"An answer of {output:,} tokens came back. A cap above that would not show.")
    return Verdict("accepted", f"The answer ended at {output:,} tokens, too soon to rule out a cap.")


def adds_no_prompt(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The request is so small that another tokenizer could not explain a surplus."""
    if not base or not _input_tokens(seen[0]) or not _input_tokens(base[0]):
        return unverified("There are no input counts to compare.")
    tokens, base_tokens = _input_tokens(seen[0]), _input_tokens(base[0])
    evidence = f"A tiny request took {tokens:,} input tokens, against {base_tokens:,} on the baseline."
    if tokens - base_tokens <= _TEMPLATE_TOKENS:
        return Verdict("honoured", evidence)
    return lost(evidence) if tokens > 1.4 * base_tokens and tokens != 2 * base_tokens else Verdict("accepted", evidence)


def contradiction(problem: str) -> Verdict:
    """Where the total still shows what was meant, only the convention is off."""
    severity: Severity = "review" if problem in RECOVERABLE else "loss"
    return Verdict("round_tripped", f"The counts contradict one another: {problem}.", severity)


def takes_beta(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The provider refuses the feature's field unless its flag arrives too."""
    if BETA_FEATURE.keys() <= (seen[0].call.body or {}).keys():
        return Verdict("round_tripped", "A feature behind one well-known flag answered. Other flags may be dropped.")
    return Verdict("accepted", "The feature left no trace in the answer.")


def adds_up(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A cache write, then a read, of prompts of one size. Caching must not change what the input adds up to."""
    if not all(map(_input_tokens, seen)):
        return lost("An answer carried no token counts.")
    if problem := next(filter(None, (step.call.usage.problem for step in seen)), None):
        return contradiction(problem)
    if not base or not _input_tokens(base[1]):
        return unverified("The baseline gave no counts to compare with.")
    tokens, base_tokens = _input_tokens(seen[1]), _input_tokens(base[1])
    evidence = f"A cached prompt counted as {tokens:,} input tokens, against {base_tokens:,} on the baseline."
    if 0.5 < tokens / base_tokens < 1.1:
        return Verdict("honoured", evidence)
    doubled = abs(tokens - base_tokens - (seen[1].call.usage.cache_read_tokens or 0)) <= 0.05 * base_tokens
    return (
        lost(evidence, level="round_tripped") if doubled or tokens < base_tokens else Verdict("round_tripped", evidence)
    )


def counts_streams(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A streamed call, then its unstreamed twin."""
    streamed = seen[0].call.usage
    if not streamed.input_tokens or not streamed.output_tokens:
        return lost("The stream carried no token counts.")
    if len(seen) < 2 or not _input_tokens(seen[1]):
        return Verdict("round_tripped", "The stream carried counts, with no unstreamed ones to check them by.")
    evidence = f"Input was {streamed.input_tokens:,} tokens streamed and {_input_tokens(seen[1]):,} unstreamed."
    agree = abs(streamed.input_tokens - _input_tokens(seen[1])) <= 2
    return Verdict("honoured", evidence) if agree else lost(evidence, level="round_tripped")


def flows(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Content should arrive over about as long as it does directly; a constant delay shifts it and no more."""
    spread_s, base_spread_s = ([step.call.spread_s for step in steps] for steps in (seen, base))
    if min(base_spread_s, default=0) < _MIN_SPREAD_S:
        return unverified("The baseline's stream passed too quickly to show buffering.")
    evidence = f"Content arrived over {max(spread_s):.2f} s, against {min(base_spread_s):.2f} s on the baseline."
    if max(spread_s) >= 0.3 * min(base_spread_s):
        return Verdict("honoured", evidence)
    long_enough = all(len(step.answer.text) > len(base[0].answer.text) / 2 for step in seen)
    late = all((step.call.ttft_s or 0) > min(base_spread_s) / 2 for step in seen)
    burst = max(spread_s) < 0.15 * min(base_spread_s)
    return lost(evidence) if long_enough and late and burst else Verdict("accepted", evidence)


def answers_afresh(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The same open question twice."""
    first, second = (step.answer for step in seen)
    if first.text != second.text:
        return Verdict("honoured", "The same request got two different answers.")
    if first.id and first.id == second.id:
        return lost("The same request got the same answer with the same id.")
    if len(first.text) > 200:
        return lost("The same open question got the same long answer twice.")
    return Verdict("accepted", "Two short answers were the same, which may be chance.")


def names_model(seen: list[Seen], base: list[Seen]) -> Verdict:
    """A name in a response is only the route's word, so it earns no more than `round_tripped`."""
    expected = base[0].answer.model if base else None
    named = [step.answer.model for step in seen if step.answer.model]
    if not expected or not named:
        return unverified("The answers name no model.")
    if all(same_model(name, expected) for name in named):
        return Verdict("round_tripped", "The answers name the baseline's model. Only the wire test can confirm it.")
    if any(name != seen[0].sent.model and not same_model(name, expected) and look_up(name) for name in named):
        return Verdict("accepted", "An answer names another model than the baseline's.", "review", "model_changed")
    return unverified("The answers name an alias.")
