from contextlib import ExitStack

import pytest
from openai.types import CompletionUsage
from openai.types.responses import ResponseUsage

from capkit.apis.usage import read_usage
from capkit.sandbox import serve_gateway, serve_provider

EXPLICIT = {"mode": "explicit"}
BOTH_APIS = pytest.mark.parametrize("api", ["chat", "responses"])


def message(role, tokens, letter="a", breakpoint=None):
    part = {"type": "text", "text": letter * 4 * tokens}
    return {"role": role, "content": [part | ({"prompt_cache_breakpoint": breakpoint} if breakpoint else {})]}


def body_of(api, messages, model="gpt-5.6", **fields):
    if api == "chat":
        return {"model": model, "messages": messages, **fields}
    items = [each | {"content": [part | {"type": "input_text"} for part in each["content"]]} for each in messages]
    return {"model": model, "input": items, **fields}


@pytest.fixture(params=["provider", "gateway"])
def cached(request, post):
    """Tokens read and written by a request at a given time, to a new provider and then through a faultless gateway."""
    now = [0.0]

    def send(*messages, at_s=0, api="chat", **fields):
        now[0] = at_s
        send.answer = post(url, body_of(api, messages, **fields), api)
        usage = read_usage(send.answer.body)
        return usage.cache_read_tokens, usage.cache_write_tokens

    with ExitStack() as stack:
        url = stack.enter_context(serve_provider(clock=lambda: now[0], pace=0)).url
        if request.param == "gateway":
            url = stack.enter_context(serve_gateway(url)).url
        yield send


@BOTH_APIS
@pytest.mark.parametrize("stream", [False, True])
def test_the_newest_message_is_written_unrounded_and_read_by_the_next_turn(cached, api, stream):
    fields = {"api": api, "stream": stream} | ({"stream_options": {"include_usage": True}} if stream else {})
    first = message("user", 1501)
    assert cached(first, **fields) == (0, 1501)
    assert cached(first, message("assistant", 7), message("user", 10), **fields) == (1501, 17)
    (CompletionUsage if api == "chat" else ResponseUsage).model_validate(cached.answer.body["usage"], strict=True)


def test_nothing_is_cached_below_the_minimum_or_inside_a_message(cached):
    assert [cached(message("user", tokens)) for tokens in (1023, 1023, 1024)] == [(0, 0), (0, 0), (0, 1024)]
    extended = {"role": "user", "content": message("user", 1024)["content"] + message("user", 5)["content"]}
    assert cached(extended) == (0, 1029)


@BOTH_APIS
def test_the_end_of_the_opening_system_messages_is_shared_and_no_other(cached, api):
    opening = [message("system", 1500), message("developer", 500)]
    assert [cached(*opening, message("user", 9, letter), api=api) for letter in "bc"] == [(0, 2009), (2000, 9)]
    assert cached(opening[0], message("developer", 500, "b"), message("user", 9), api=api) == (0, 2009)
    later = [message("user", 1), message("developer", 2000)]
    assert cached(*later, api=api) == (0, 0)
    assert [cached(*later, message("user", 9, letter), api=api) for letter in "bc"] == [(0, 2010)] * 2


@pytest.mark.parametrize(("turns", "read"), [(20, 2100), (21, 2000)])
def test_a_lookup_tries_twenty_earlier_endings_and_then_the_system_prompt(cached, turns, read):
    start = [message("system", 2000), message("user", 100)]
    cached(*start)
    assert cached(*start, *[message("assistant", 1), message("user", 1)] * turns)[0] == read


def test_a_run_of_tool_results_ends_a_message(cached):
    calls = [{"id": name, "type": "function", "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": "x" * 4000} for name in "ab"]
    loop = [message("user", 8), {"role": "assistant", "tool_calls": calls}, *results]
    assert cached(*loop) == (0, 2012)
    assert cached(*loop, message("user", 5)) == (2012, 5)
    assert cached(*loop, results[0]) == (0, 3012)


@BOTH_APIS
def test_explicit_mode_caches_at_breakpoints_only(cached, api):
    def ask(letter, breakpoint):
        shared = message("system", 2000, breakpoint=breakpoint)
        return cached(shared, message("user", 9, letter), api=api, prompt_cache_options=EXPLICIT)

    assert [ask("b", EXPLICIT), ask("c", EXPLICIT), ask("c", None)] == [(0, 2000), (2000, 0), (0, 0)]


@pytest.mark.parametrize(("mode", "slots"), [("implicit", 3), ("explicit", 4)])
def test_only_the_latest_breakpoints_are_written(cached, mode, slots):
    marked = [message("user", 1100, breakpoint=EXPLICIT)] * 6
    options = {"prompt_cache_options": {"mode": mode}}
    cached(*marked, message("user", 1), **options)
    assert cached(*marked[: 6 - slots], **options)[0] == 0
    assert cached(*marked[: 7 - slots], **options) == (1100 * (7 - slots), 0)


@pytest.mark.parametrize(("written", "added", "read"), [(2, 60, 2200), (3, 49, 3300), (3, 50, 0)])
def test_a_lookup_tries_the_first_two_and_latest_fifty_breakpoints(cached, written, added, read):
    plain, marked = message("user", 1100), message("user", 1100, breakpoint=EXPLICIT)
    cached(*[plain] * written)
    assert cached(*[marked] * (written + added), prompt_cache_options=EXPLICIT)[0] == read


@pytest.mark.parametrize(("api", "ttl", "ttl_s"), [("chat", None, 1800), ("responses", "12h", 43_200)])
def test_a_read_restarts_the_lifetime(cached, api, ttl, ttl_s):
    fields = {"api": api, "prompt_cache_options": {"ttl": ttl} if ttl else {}}
    times_s = [0, ttl_s - 1, 2 * ttl_s - 2, 3 * ttl_s - 2]
    assert [cached(message("user", 2000), at_s=at_s, **fields)[0] for at_s in times_s] == [0, 2000, 2000, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_splits_writes_by_lifetime(cached, stream):
    messages = [message("system", 2000, breakpoint=EXPLICIT | {"ttl": "12h"}), message("user", 500)]
    assert cached(*messages, api="responses", stream=stream) == (0, 2500)
    split = cached.answer.body["usage"]["input_tokens_details"]["cache_write_tokens_details"]
    assert split == {"ttl_30m_tokens": 500, "ttl_12h_tokens": 2000}
    assert cached(*messages, api="responses", at_s=1800) == (2000, 500)


@pytest.mark.parametrize(
    ("api", "options", "breakpoint"),
    [
        ("chat", {"ttl": "12h"}, None),
        ("chat", {}, EXPLICIT | {"ttl": "12h"}),
        ("responses", {"ttl": "1h"}, None),
        ("responses", {"mode": "off"}, None),
    ],
)
def test_options_that_the_api_refuses(cached, api, options, breakpoint):
    cached(message("user", 2000, breakpoint=breakpoint), api=api, prompt_cache_options=options)
    assert cached.answer.status == 400


@pytest.mark.parametrize("model", ["gpt-6", "gpt-4o"])
def test_effort_and_the_cache_key_separate_entries_and_the_output_limit_does_not(cached, model):
    changes = [{}, {"max_completion_tokens": 99}, {"reasoning_effort": "low"}, {"prompt_cache_key": "other"}]
    assert [cached(message("user", 2048), model=model, **fields)[0] for fields in changes] == [0, 2048, 0, 0]


@pytest.mark.parametrize(
    ("model", "retention", "ttl_s"),
    [
        ("gpt-4.1", None, 1800),
        ("openai/gpt-5.4-2026-03-05", None, 1800),
        ("gpt-4.1", "in_memory", 300),
        ("gpt-4.1-mini", None, 300),
        ("gpt-4o", "24h", 300),
        ("gpt-5.5", "in_memory", 1800),
    ],
)
def test_older_models_keep_an_entry_by_their_retention(cached, model, retention, ttl_s):
    fields = {"model": model, "prompt_cache_retention": retention}
    times_s = [0, ttl_s - 1, 2 * ttl_s - 1]
    assert [cached(message("user", 2048), at_s=at_s, **fields)[0] for at_s in times_s] == [0, 2048, 0]


@pytest.mark.parametrize(("model", "reads"), [("gpt-5.5", [0, 0, 0, 2048]), ("gpt-5.4", [0, 1920, 1920, 3968])])
def test_gpt_55_caches_in_longer_steps(cached, model, reads):
    uses = [cached(message("user", tokens), model=model) for tokens in (2047, 2047, 4095, 4095)]
    assert [read for read, _ in uses] == reads and not any(written for _, written in uses)


def test_a_request_with_no_messages_form_still_shares_its_system_prompt(provider, post):
    bodies = [body_of("chat", [message("system", 2000), message("user", 9, letter)], n=2) for letter in "bc"]
    first, second = (read_usage(post(provider.url, body, "chat").body) for body in bodies)
    assert first.cache_read_tokens == 0 and 2000 < second.cache_read_tokens < first.cache_write_tokens


@pytest.mark.parametrize(("fault", "long_tokens"), [("ttl-downgraded", 0), ("cache-split-hidden", None)])
def test_the_gateway_can_lose_or_hide_twelve_hours(provider, post, fault, long_tokens):
    body = body_of("responses", [message("user", 2000)], prompt_cache_options={"ttl": "12h"}, prompt_cache_key=fault)
    with serve_gateway(provider.url, [fault]) as gateway:
        usage = read_usage(post(gateway.url, body, "responses").body)
    assert (usage.cache_write_tokens, usage.long_write_tokens) == (2000, long_tokens)


def test_a_reported_cost_charges_twelve_hours_at_twice_the_rate(provider, post):
    def cost_usd(ttl):
        fields = {"prompt_cache_options": {"ttl": ttl}, "prompt_cache_key": ttl, "max_output_tokens": 1}
        body = body_of("responses", [message("user", 20_000)], **fields)
        return post(gateway.url, body, "responses").body["usage"]["cost"]

    with serve_gateway(provider.url, ["cost-reported"]) as gateway:
        assert cost_usd("12h") == pytest.approx(2 * cost_usd("30m"), rel=0.001)
