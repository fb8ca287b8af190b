"""The probes for a hosted gateway, which see only what a real model answers."""

from collections.abc import Callable

from capkit.apis import compose
from capkit.apis.edits import with_streaming
from capkit.apis.values import Body
from capkit.probes import judge_cache, prompts
from capkit.probes import judge_live as judge
from capkit.probes.records import PLAIN, STREAMED, Probe


def cache_probe(capability: str, prompt: Callable[[int, int], Body], streams: tuple[bool, ...] = PLAIN) -> Probe:
    """A prompt that is written to the cache and then read a few times."""

    def steps(tokens: int) -> list[Body]:
        return [prompt(tokens, step) for step in range(prompts.READS + 1)]

    return Probe(capability, steps, judge_cache.reads_prefix, streams)


def _strict_steps(_: int) -> list[Body]:
    strict, unfit = prompts.weather_tool() | compose.STRICT, prompts.weather_tool(closed=False)
    tools = {"Oslo": strict, "Lima": strict, "Turin": unfit | compose.STRICT, "Quito": unfit}
    return [prompts.against_schema(city, weather) for city, weather in tools.items()]


LIVE_PROBES = (
    cache_probe("cache_system", prompts.marked_system, (False, True)),
    cache_probe("cache_tools", prompts.marked_tool),
    cache_probe("cache_messages", prompts.marked_message),
    cache_probe("cache_tool_result", prompts.marked_result),
    cache_probe("cache_top_level", prompts.marked_at_top),
    cache_probe("cache_breakpoint", prompts.marked_before_change),
    cache_probe("cache_conversation", prompts.growing),
    Probe(
        "later_system",
        lambda tokens: [prompts.reminded(tokens, step, reminder=step > 1) for step in range(prompts.READS + 2)],
        judge_cache.survives_reminders,
        PLAIN,
    ),
    Probe("cache_affinity", prompts.write_read_pairs, judge_cache.finds_entries, PLAIN),
    Probe(
        "cache_ttl_1h",
        prompts.long_lived,
        judge_cache.lives_an_hour,
        PLAIN,
        asks=lambda sent: sent.markers,
        later=lambda tokens: prompts.long_lived(tokens, (2,)),
        wait_s=judge_cache.EXPIRY_WAIT_S,
    ),
    Probe(
        "stream_usage",
        lambda _: [prompts.ask(f"{prompts.handbook(200)} {prompts.echo()}")],
        judge.counts_streams,
        STREAMED,
        then=lambda seen: [with_streaming(seen[0].sent.api, seen[0].sent.body, False)],
    ),
    Probe(
        "usage_totals", lambda tokens: [prompts.marked_system(tokens, step) for step in (0, 1)], judge.adds_up, PLAIN
    ),
    Probe("no_added_prompt", lambda _: [prompts.ask("Hi")], judge.adds_no_prompt, PLAIN),
    Probe(
        "reasoning_signature",
        lambda _: [prompts.thinking_tool_turn(setting) for setting in (compose.think(1024), compose.effort("high"))],
        judge.signed_turn,
        then=judge.second_turn_and_controls,
        judges_errors=True,
    ),
    Probe(
        "reasoning_budget",
        lambda _: [prompts.puzzle(0, 2048), prompts.reasoned_puzzle()],
        judge.reasons_when_asked,
        PLAIN,
        asks=lambda sent: sent.budget_tokens,
    ),
    Probe(
        "reasoning_effort",
        lambda _: [prompts.puzzle(step) | compose.effort(level) for step in range(3) for level in ("low", "high")],
        judge.follows_effort,
        PLAIN,
    ),
    Probe("strict_tools", _strict_steps, judge.enforces_schema, PLAIN, judges_errors=True),
    Probe(
        "tool_choice",
        lambda _: [prompts.with_tools(prompts.echo(step)) | compose.force_tool(prompts.WEATHER) for step in (0, 1)],
        judge.calls_forced_tool,
        PLAIN,
    ),
    Probe("parallel_tools", lambda _: [prompts.two_cities(step) for step in (0, 1)], judge.separate_calls),
    Probe(
        "parallel_limit",
        lambda _: [prompts.two_cities(step) | (compose.ONE_CALL if step > 1 else {}) for step in range(4)],
        judge.one_call_only,
        PLAIN,
    ),
    Probe("structured_output", lambda _: [prompts.city_as_json(step) for step in range(3)], judge.answers_in_schema),
    Probe(
        "documents",
        lambda _: [prompts.planted_word(step) for step in range(3)],
        judge.recalls_word,
        PLAIN,
        asks=lambda sent: sent.media,
    ),
    Probe(
        "citations",
        lambda _: [prompts.planted_word(step, cited=True) for step in range(3)],
        judge.cites,
        asks=lambda sent: sent.cites,
    ),
    Probe(
        "stop_sequences",
        lambda _: [prompts.counting(30, 256) | compose.stop_at(str(prompts.STOP_NUMBER))],
        judge.stops,
        asks=lambda sent: sent.stop_sequences,
    ),
    Probe(
        "beta_headers",
        lambda _: [prompts.ask(prompts.echo()) | compose.BETA_FEATURE],
        judge.takes_beta,
        PLAIN,
        asks=lambda sent: sent.api == "messages" and sent.betas.issuperset(compose.FEATURE_HEADERS.values()),
        headers=compose.FEATURE_HEADERS,
    ),
    Probe("truncation", lambda _: [prompts.counting(500, prompts.SHORT_LIMIT)], judge.reports_truncation),
    # Last, since the worst case of a call with no limit may not fit under a small cap.
    Probe("no_output_cap", lambda _: [prompts.counting(2000, None)], judge.runs_long, STREAMED, stage="last"),
    Probe(
        "stream_pacing",
        lambda _: [prompts.counting(last, 1024) for last in (300, 301)],
        judge.flows,
        STREAMED,
        stage="timed",
    ),
    Probe("same_model", lambda _: [prompts.ask(prompts.echo(step)) for step in range(3)], judge.names_model, PLAIN),
    Probe("fresh_answers", lambda _: [prompts.open_question()] * 2, judge.answers_afresh),
)
