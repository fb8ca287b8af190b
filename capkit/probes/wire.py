"""The probes of the wire test. They see both sides of a call, and so need no baseline and no allowance for chance.

Most only ask for a capability, and rules.toml says what each difference means. A judge is for what takes several calls.
"""

from itertools import groupby

from msgspec.structs import replace

from capkit.apis import APIS, compose
from capkit.apis.corpus.keyed import answer_leaves
from capkit.apis.leaves import Leaf
from capkit.apis.models import same_model
from capkit.apis.values import Body
from capkit.cache.follow_ups import echo, marked_prompt
from capkit.config.sections import Traffic
from capkit.prices.lookup import look_up
from capkit.probes import prompts
from capkit.probes.caching import AFFINITY, CONVERSATION, READS, fit_probes
from capkit.probes.live import TRIES, second_turn, streams_unbuffered
from capkit.probes.trials import PLAIN, STREAMED, Judge, Probe, Step, Upstream, Verdict, failed, lost, unverified

_NO_COUNTERPART = unverified("The provider's API has no exact counterpart, or what it depends on is already lost.")
_SIMPLE = prompts.ask(echo())
_SHORT = 40  # tokens: a marker is seen to arrive whether or not its prefix is long enough to cache


def _provider(step: Step) -> Upstream:
    """The analysis calls these judges only on steps that reached the provider."""
    assert step.upstream
    return step.upstream


def shown_by(circumstance: str) -> Judge:
    """Honoured where the provider's side shows this, unless the analysis then finds a harmful difference."""

    def judge(steps: list[Step], base: list[Step]) -> Verdict:
        if not any(step.explained[1].intersection(circumstance.split("|")) for step in steps):
            return _NO_COUNTERPART
        return Verdict(
            "honoured", "Came back intact." if "answered" in circumstance else "Arrived at the provider intact."
        )

    return judge


def keeps_breakpoint(steps: list[Step], base: list[Step]) -> Verdict:
    """The marker must stay on the stable block, ahead of the changing one."""
    if gone := next((one for one in steps[0].explained[0] if one.capability == "cache_system"), None):
        return lost(gone.message, None if "arrived marker" in steps[0].explained[1] else "cache_not_delivered")
    return shown_by("arrived marker")(steps, base)


def keeps_effort(steps: list[Step], base: list[Step]) -> Verdict:
    """A low effort and a high one. For a model that takes only a budget, the second must get the larger."""
    low, high = ([n for n in _provider(step).arrived.values("budget") if type(n) is int] for step in steps)
    if low and high and low < high:
        return Verdict("honoured", f"Low and high effort arrived as budgets of {low[0]:,} and {high[0]:,} tokens.")
    return shown_by("arrived effort")(steps, base)


def same_prefix(segment: str, otherwise: str) -> Judge:
    """Equal prefixes must arrive equal to one another. A rewrite that is the same each time costs nothing."""

    def judge(steps: list[Step], base: list[Step]) -> Verdict:
        forms = {tuple(b.digest for b in _provider(step).arrived.blocks if b.segment == segment) for step in steps}
        if len(forms) > 1:
            return lost(f"{otherwise}: {len(forms)} forms in {len(steps)} calls.")
        return Verdict("honoured", f"Arrived the same in {len(steps)} calls.") if any(forms) else _NO_COUNTERPART

    return judge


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


def charges_its_usage(steps: list[Step], base: list[Step]) -> Verdict:
    """A write and then reads, under the replay's own check of charges."""
    if not base or not any(step.call.charged_usd for step in steps) or not steps[0].run.rates(steps[0].call):
        return unverified("The route reports no cost, or the model has no known price.")
    for finding, _ in fit_probes([*base, *steps], Traffic()).findings:
        if finding.code in ("cost_mispriced", "price_differs") and finding.severity != "info":
            wrong = [step.call.usage.cache_read_tokens for step in steps if step.call.row.id in finding.rows]
            which = " Only calls that read from the cache are affected." * (all(wrong) and len(wrong) < len(steps))
            return Verdict("round_tripped", finding.message + which, finding.severity, finding.code)
    return Verdict("honoured", "The reported costs are the usage at the prices used here, or a flat share of that.")


def _signatures(leaves: list[Leaf]) -> set[str]:
    return {str(leaf.value) for leaf in leaves if leaf.name in ("signature", "redacted")}


def returns_signature(steps: list[Step], base: list[Step]) -> Verdict:
    """A signed turn, then the client's whole answer handed back."""
    if steps[0].call.error or not steps[0].upstream:
        return failed(steps[0])
    leaves = answer_leaves(steps[0].upstream.body)
    issued = _signatures(leaves)
    if not issued:
        return unverified("The provider was not asked to reason.")
    if len(steps) > 1 and steps[1].upstream and issued <= _signatures(steps[1].upstream.arrived.leaves):
        if steps[1].call.error:
            return lost("The signature arrived on edited reasoning, which was refused.", level="round_tripped")
        return Verdict("honoured", "The signature came back, and reached the provider on the next turn.")
    if gone := {one for one in issued if not any(one in got for got in steps[0].answer.signatures)}:
        is_redacted = all(leaf.name == "redacted" for leaf in leaves if str(leaf.value) in gone)
        return lost(
            f"The provider's {'redacted thinking' if is_redacted else 'signature'} never reached the client intact."
        )
    if len(steps) < 2 or not steps[0].answer.tool_calls:
        return Verdict("round_tripped", "The signature came back, but no tool call to answer.")
    if not steps[1].upstream and (verdict := failed(steps[1])).level != "rejected":
        return verdict
    back = _signatures(steps[1].upstream.arrived.leaves) if steps[1].upstream else set()
    if all(leaf.name == "redacted" for leaf in leaves if str(leaf.value) in issued - back):
        return lost(
            "Redacted thinking came back, but did not reach the provider intact a turn later.",
            level="round_tripped",
        )
    return lost("The signature came back, but did not reach the provider on the next turn.", level="round_tripped")


def keeps_block_order(steps: list[Step], base: list[Step]) -> Verdict:
    """Reasoning between texts must go back in its place."""
    first = steps[0].upstream
    if steps[0].call.error or not first:
        return failed(steps[0])
    if len(steps) < 2 or not steps[1].upstream or not APIS[first.arrived.api].interleaves_reasoning:
        return _NO_COUNTERPART
    issued, back = (
        answer_leaves(first.body),
        [x for x in steps[1].upstream.arrived.leaves if x.unit.role == "assistant"],
    )
    if not _signatures(issued) <= _signatures(back):
        return unverified("The reasoning did not go back, so it has no order.")
    if _kinds(issued) == _kinds(back):
        return Verdict("honoured", "The blocks went back in their order.")
    return Verdict("round_tripped", "All the reasoning went back, but its blocks were reordered.", "review")


def _kinds(leaves: list[Leaf]) -> list[str]:
    """Joining neighbouring texts reorders nothing."""
    return [name for name, _ in groupby(leaf.name for leaf in leaves if leaf.name in ("text", "signature", "call_id"))]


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


def arrival(capability: str, name: str, *steps: Body) -> Probe:
    """Requests with a leaf of this name, which must arrive."""
    return Probe(capability, lambda _: list(steps), shown_by(f"arrived {name}"), asks=name)


def returned(capability: str, name: str, *steps: Body, asks: str = "model") -> Probe:
    """Requests whose answers have a leaf of this name, which must come back."""
    return Probe(capability, lambda _: list(steps), shown_by(f"answered {name}"), asks=asks)


def _write_and_read(tokens: int, reads: int = 1) -> list[Body]:
    return [marked_prompt("system", tokens, step) for step in range(reads + 1)]


def failure(capability: str, script: str, verdict: Judge, streams: tuple[bool, ...]) -> Probe:
    """A failure. These go last, since a gateway may then put the provider in a cooldown."""
    return Probe(capability, lambda _: [prompts.scripted(script)], verdict, streams, judges_errors=True, stage="last")


WIRE_PROBES = (
    arrival("cache_system", "marker", marked_prompt("system", _SHORT, 0)),
    arrival("cache_tools", "marker", marked_prompt("tools", _SHORT, 0)),
    arrival("cache_messages", "marker", marked_prompt("messages", _SHORT, 0)),
    arrival("cache_tool_result", "marker", marked_prompt("tool results", _SHORT, 0)),
    arrival("cache_top_level", "marker", marked_prompt("top level", _SHORT, 1)),
    Probe("cache_breakpoint", lambda _: [prompts.marked_before_change(_SHORT, 0)], keeps_breakpoint, asks="marker"),
    replace(CONVERSATION, streams=(False, True)),
    arrival("cache_ttl_1h", "ttl", marked_prompt("system", _SHORT, 0, compose.MARKED_1H)),
    AFFINITY,
    arrival("cache_key", ".prompt_cache_key", _SIMPLE | compose.CACHE_KEY),
    arrival("later_system", "text", prompts.reminded(_SHORT, 0)),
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
    Probe("cache_usage", _write_and_read, shown_by("answered cache_read_tokens")),
    Probe(
        "usage_totals",
        lambda tokens: [*_write_and_read(tokens), prompts.reasoned_puzzle()],
        shown_by("answered input_tokens"),
    ),
    replace(returned("stream_usage", "input_tokens", prompts.counting(40, 256)), streams=STREAMED),
    Probe("reported_cost", lambda tokens: _write_and_read(tokens, READS), charges_its_usage),
    arrival("no_added_prompt", "text", _SIMPLE, prompts.every_kind_of_text()),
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
    arrival("reasoning_budget", "budget", prompts.puzzle(0, 8000) | compose.think(5000)),
    Probe(
        "reasoning_effort",
        lambda _: [prompts.puzzle(0) | compose.effort(level) for level in ("low", "high")],
        keeps_effort,
        asks="effort",
    ),
    arrival("strict_tools", "strict", prompts.with_tools(echo(), prompts.weather_tool() | compose.STRICT)),
    arrival("tool_schema", "schema", prompts.with_tools(echo(), prompts.booking_tool())),
    arrival("tool_choice", "forced_tool", prompts.with_tools(echo()) | compose.force_tool(prompts.WEATHER)),
    arrival("tool_errors", "is_error", prompts.after_tool(compose.tool_result("No.", failed=True))),
    returned("parallel_tools", "call_id", prompts.two_cities()),
    arrival("parallel_limit", "parallel", prompts.two_cities() | compose.ONE_CALL),
    Probe(
        "structured_output", lambda _: [prompts.city_as_json(0)], shown_by("arrived output_schema|arrived forced_tool")
    ),
    arrival("whole_prompt", "text", prompts.every_kind_of_text()),
    arrival("documents", "media", prompts.planted_word(0), prompts.with_pdf()),
    arrival("images", "media", prompts.with_image()),
    returned("citations", "citation", prompts.planted_word(0, cited=True), asks="citations"),
    arrival("stop_sequences", "stop", _SIMPLE | compose.stop_at("STOP")),
    replace(
        arrival("no_output_cap", "text", prompts.ask(echo(), compose.LONG_LIMIT), prompts.ask(echo(1), None)),
        judges_errors=True,  # a route may demand a limit
    ),
    arrival("temperature", ".temperature", _SIMPLE | compose.TEMPERATURE),
    arrival("user_id", "user", _SIMPLE | compose.USER_ID),
    replace(arrival("beta_headers", "beta", _SIMPLE), headers=compose.BETA_HEADERS),
    arrival("unknown_request_field", ".capkit_future_field.enabled", _SIMPLE | compose.UNKNOWN_FIELD),
    returned("truncation", "ending=length", prompts.counting(500, prompts.SHORT_LIMIT)),
    returned("refusal", "ending=refusal", prompts.scripted("refusal")),
    returned("pause", "ending=paused", prompts.scripted("pause")),
    returned("context_exceeded", "ending=context_window", prompts.scripted("context-exceeded")),
    failure("rate_limit", "429", passes_status, PLAIN),
    failure("overloaded", "529", passes_status, PLAIN),
    failure("stream_cut", "cut", shows_failure, STREAMED),
    failure("stream_error", "stream-error", shows_failure, STREAMED),
    Probe(
        "stream_pacing",
        lambda _: [prompts.counting(last, 4096) for last in range(700, 700 + TRIES)],
        streams_unbuffered,
        STREAMED,
        stage="timed",
    ),
    returned("unknown_response_field", ".future_field.note", prompts.scripted("unknown-field")),
    returned("readable_answers", "ending", _SIMPLE, prompts.thinking_tool_turn(compose.think(1024))),
    Probe("request_fields", lambda _: [], shown_by("arrived model"), judges_errors=True, stage="corpus"),
    Probe("answer_fields", lambda _: [], shown_by("answered ending"), judges_errors=True, stage="corpus"),
    Probe("same_model", lambda _: [prompts.ask(echo(n)) for n in range(6)], same_model_arrives, PLAIN),
    Probe("fresh_answers", lambda _: [prompts.open_question()] * 2, answers_afresh, judges_errors=True),
)
