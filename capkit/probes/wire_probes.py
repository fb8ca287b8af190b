"""The probes of the wire test, which sees each request arrive and scripts the answer."""

from collections.abc import Callable

from capkit.apis import compose
from capkit.apis.values import Body
from capkit.probes import judge_cache, judge_live, prompts
from capkit.probes import judge_wire as judge
from capkit.probes.records import PLAIN, STREAMED, Judge, Probe

_NO_MARKER = "The marker never arrived."
_DROPPED = "The setting never arrived."
_SIMPLE = prompts.ask(prompts.echo())
_SHORT = 40  # tokens: a marker is seen to arrive whether or not its prefix is long enough to cache


def arrival(capability: str, otherwise: str, *steps: Body) -> Probe:
    """Requests that must pass the capability's check in `arrival.CHECKS`."""
    return Probe(
        capability, lambda _: list(steps), judge.arrives(capability, otherwise), asks=judge.expressible(capability)
    )


def long_prompts(capability: str, prompt: Callable[[int, int], Body], count: int, verdict: Judge) -> Probe:
    """Steps with a prefix that is long enough to cache."""
    return Probe(capability, lambda tokens: [prompt(tokens, step) for step in range(count)], verdict)


def ending(capability: str, script: str) -> Probe:
    """An answer that ends in an unusual way."""
    return Probe(capability, lambda _: [prompts.scripted(script)], judge.passes_ending)


def failure(capability: str, script: str, verdict: Judge, streams: tuple[bool, ...]) -> Probe:
    """A failure. These go last, since a gateway may then rest the provider for a while."""
    return Probe(capability, lambda _: [prompts.scripted(script)], verdict, streams, judges_errors=True, stage="last")


WIRE_PROBES = (
    arrival("cache_system", _NO_MARKER, prompts.marked_system(_SHORT, 0)),
    arrival("cache_tools", _NO_MARKER, prompts.marked_tool(_SHORT, 0)),
    arrival("cache_messages", _NO_MARKER, prompts.marked_message(_SHORT, 0)),
    arrival("cache_tool_result", _NO_MARKER, prompts.marked_result(_SHORT, 0)),
    arrival("cache_top_level", _NO_MARKER, prompts.marked_at_top(_SHORT, 1)),
    Probe(
        "cache_breakpoint",
        lambda _: [prompts.marked_before_change(_SHORT, 0)],
        judge.keeps_breakpoint,
        asks=lambda sent: sent.markers,
    ),
    long_prompts("cache_conversation", prompts.growing, 3, judge_cache.reads_prefix),
    arrival(
        "cache_ttl_1h", "The marker arrived without its lifetime.", prompts.marked_system(_SHORT, 0, compose.MARKED_1H)
    ),
    Probe("cache_affinity", prompts.write_read_pairs, judge_cache.finds_entries, PLAIN),
    arrival("cache_key", _DROPPED, _SIMPLE | compose.CACHE_KEY),
    arrival("later_system", "The message was moved ahead of the history, or dropped.", prompts.reminded(_SHORT, 0)),
    Probe(
        "stable_prefix",
        lambda _: [prompts.marked_system(_SHORT, step) for step in (0, 1)],
        judge.same_prefix("system", "The same system prompt arrived changed"),
        PLAIN,
        later=lambda _: [prompts.marked_system(_SHORT, 2)],
        wait_s=1.1,  # long enough for an inserted time of day to change
    ),
    Probe(
        "stable_tools",
        lambda _: [prompts.many_tools(step) for step in range(5)],
        judge.same_prefix("tools", "The same tools arrived changed or reordered"),
        PLAIN,
    ),
    long_prompts("cache_usage", prompts.marked_system, 2, judge.passes_cache_counts),
    Probe(
        "usage_totals",
        lambda tokens: [*(prompts.marked_system(tokens, step) for step in (0, 1)), prompts.reasoned_puzzle()],
        judge.passes_totals,
    ),
    Probe("stream_usage", lambda _: [prompts.counting(40, 256)], judge.passes_totals, STREAMED),
    Probe("no_added_prompt", lambda _: [_SIMPLE, prompts.every_kind_of_text()], judge.adds_no_prompt),
    Probe(
        "reasoning_signature",
        lambda _: [prompts.thinking_tool_turn(compose.think(1024), "redacted")],
        judge.returns_signature,
        then=judge_live.second_turn,
        judges_errors=True,
    ),
    Probe(
        "reasoning_order",
        lambda _: [prompts.thinking_tool_turn(compose.think(1024), "interleaved")],
        judge.keeps_block_order,
        then=judge_live.second_turn,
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
        prompts.with_tools(prompts.echo(), prompts.weather_tool() | compose.STRICT),
    ),
    arrival(
        "tool_schema",
        "The schema lost a constraint, or its properties were reordered.",
        prompts.with_tools(prompts.echo(), prompts.booking_tool()),
    ),
    arrival("tool_choice", _DROPPED, prompts.with_tools(prompts.echo()) | compose.force_tool(prompts.WEATHER)),
    arrival(
        "tool_errors", "The result arrived as a success.", prompts.after_tool(compose.tool_result("No.", failed=True))
    ),
    Probe("parallel_tools", lambda _: [prompts.two_cities()], judge.passes_calls),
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
        judge.passes_citations,
        asks=lambda sent: sent.cites,
    ),
    arrival("stop_sequences", _DROPPED, _SIMPLE | compose.stop_at("STOP")),
    Probe(
        "no_output_cap",
        lambda _: [prompts.ask(prompts.echo(), compose.LONG_LIMIT), prompts.ask(prompts.echo(1), None)],
        judge.adds_no_cap,
        judges_errors=True,
    ),
    arrival("temperature", "The setting was dropped or changed.", _SIMPLE | compose.TEMPERATURE),
    arrival("user_id", "The id was dropped or replaced.", _SIMPLE | compose.USER_ID),
    Probe("beta_headers", lambda _: [_SIMPLE], judge.keeps_betas, headers=compose.BETA_HEADERS),
    Probe(
        "unknown_request_field",
        lambda _: [_SIMPLE | compose.UNKNOWN_FIELD],
        judge.keeps_unknown_request_field,
        judges_errors=True,
    ),
    Probe("truncation", lambda _: [prompts.counting(500, prompts.SHORT_LIMIT)], judge.passes_ending),
    ending("refusal", "refusal"),
    ending("pause", "pause"),
    ending("context_exceeded", "context-exceeded"),
    failure("rate_limit", "429", judge.passes_status, PLAIN),
    failure("overloaded", "529", judge.passes_status, PLAIN),
    failure("stream_cut", "cut", judge.shows_failure, STREAMED),
    failure("stream_error", "stream-error", judge.shows_failure, STREAMED),
    Probe(
        "stream_pacing",
        lambda _: [prompts.counting(last, 4096) for last in (700, 701)],
        judge_live.flows,
        STREAMED,
        stage="timed",
    ),
    Probe(
        "unknown_response_field",
        lambda _: [_SIMPLE, prompts.scripted("unknown-field")],
        judge.keeps_unknown_response_field,
    ),
    Probe("same_model", lambda _: [prompts.ask(prompts.echo(n)) for n in range(6)], judge.same_model_arrives, PLAIN),
    Probe("fresh_answers", lambda _: [prompts.open_question()] * 2, judge.answers_afresh, judges_errors=True),
)
