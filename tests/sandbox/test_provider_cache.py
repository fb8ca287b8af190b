from concurrent.futures import ThreadPoolExecutor

import pytest

from capkit.sandbox import serve_gateway, serve_provider

SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def text(tokens, marker=None, letter="a"):
    return {"type": "text", "text": letter * 4 * tokens} | ({"cache_control": marker} if marker else {})


@pytest.fixture
def cached(post, asking):
    """Tokens read and written by a request to a new provider, sent at a given time."""
    now = [0.0]

    def send(content="Hello", at_s=0, api="messages", headers=None, **fields):
        now[0] = at_s
        answer = post(provider.url, asking(content, **fields), api, headers)
        send.answer = answer
        usage = answer.body.get("usage", {})
        return usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")

    with serve_provider(clock=lambda: now[0], pace=0) as provider:
        yield send


def test_only_a_marked_prefix_is_cached(cached):
    assert [cached(system=[text(2000)]) for _ in range(2)] == [(0, 0), (0, 0)]
    assert cached(system=[text(2000, SHORT)]) == (0, 2000)
    assert cached("Another question", system=[text(2000, SHORT)]) == (2000, 0)
    assert cached.answer.body["usage"]["input_tokens"] < 10


@pytest.mark.parametrize(
    ("model", "minimum"),
    [
        ("claude-sonnet-4-6", 1024),
        ("claude-haiku-4-5-20251001", 4096),
        ("claude-opus-4-7", 2048),
        ("claude-opus-5", 512),
    ],
)
def test_each_model_has_its_minimum(cached, model, minimum):
    assert cached(model=model, system=[text(minimum - 1, SHORT)]) == (0, 0)
    assert cached(model=model, system=[text(minimum, SHORT)]) == (0, minimum)


@pytest.mark.parametrize(("marker", "ttl_s"), [(SHORT, 300), (LONG, 3600)])
def test_a_read_restarts_the_lifetime(cached, marker, ttl_s):
    times_s = [0, ttl_s - 1, 2 * ttl_s - 2, 3 * ttl_s - 1]
    assert [cached(system=[text(2000, marker)], at_s=at_s)[0] for at_s in times_s] == [0, 2000, 2000, 0]


def test_writes_are_split_by_lifetime_and_expire_apart(cached):
    system = [text(2000, LONG), text(500, SHORT)]
    assert cached(system=system) == (0, 2500)
    split = cached.answer.body["usage"]["cache_creation"]
    assert split == {"ephemeral_5m_input_tokens": 500, "ephemeral_1h_input_tokens": 2000}
    assert cached(system=system, at_s=400) == (2000, 500)


@pytest.mark.parametrize("markers", [[SHORT, LONG], [SHORT] * 5, [{"type": "ephemeral", "ttl": "2h"}]])
def test_markers_that_the_api_refuses(cached, markers):
    cached(system=[text(2000, marker) for marker in markers])
    assert cached.answer.status == 400


def test_the_top_level_marker_lands_on_the_last_block(cached):
    assert cached([text(2000)], cache_control=SHORT) == (0, 2000)
    assert cached([text(2000), text(10)], cache_control=SHORT) == (2000, 10)


@pytest.mark.parametrize(("added", "read"), [(19, 2000), (20, 0)])
def test_a_breakpoint_looks_back_twenty_blocks(cached, added, read):
    cached([text(2000, SHORT)])
    assert cached([text(2000), *[text(1)] * (added - 1), text(1, SHORT)])[0] == read


def test_an_unmarked_shared_prefix_is_not_an_entry(cached):
    cached([text(2000), text(10, SHORT, "b")])
    assert cached([text(2000), text(10, SHORT, "c")]) == (0, 2010)


def test_a_change_invalidates_its_own_segment_and_those_after(cached, weather):
    big = weather | {"description": "x" * 8000, "cache_control": SHORT}
    request = {"content": [text(300, SHORT)], "tools": [big], "system": [text(200, SHORT)]}
    tools = cached(**request)[1] - 500
    reordered = big | {"input_schema": dict(reversed(big["input_schema"].items()))}
    assert cached(**request | {"tools": [dict(reversed(big.items()))]}) == (tools + 500, 0)
    assert cached(**request, tool_choice={"type": "any"}) == (tools + 200, 300)
    assert cached(**request, thinking={"type": "adaptive"}) == (tools + 200, 300)
    assert cached(**request | {"system": [text(200, SHORT, "b")]}) == (tools, 500)
    assert cached(**request | {"tools": [reordered]})[0] == 0
    assert cached(**request, model="claude-sonnet-4-5")[0] == 0
    assert cached(**request, headers={"x-api-key": "another"})[0] == 0


def test_an_entry_is_readable_only_once_its_response_begins(post, asking):
    request = asking("Reply with exactly: ok", system=[text(20_000, SHORT)])
    with serve_provider(pace=30) as provider, ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda _: post(provider.url, request), range(2)))
        answers = [*together, post(provider.url, request)]
    assert [answer.body["usage"]["cache_read_input_tokens"] for answer in answers] == [0, 0, 20_000]


def test_automatic_caching_goes_in_steps_from_a_minimum(cached):
    def read(prompt, at_s=0, **fields):
        cached(prompt, at_s, api="chat", model="gpt-4o", **fields)
        return cached.answer.body["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [read("a" * 4000), read("a" * 4000)] == [0, 0]
    assert [read("b" * 6000 + "one"), read("b" * 6000 + "two")] == [0, 1408]
    assert read("b" * 6000, prompt_cache_key="other") == 0
    assert read("b" * 6000, at_s=301) == 0


@pytest.mark.parametrize(("turns", "read"), [(9, 2000), (10, 0)])
def test_a_run_of_tool_calls_or_results_counts_once_in_the_look_back(cached, turns, read):
    calls = [{"type": "tool_use", "id": "a", "name": "look", "input": {}}] * 30
    results = [{"type": "tool_result", "tool_use_id": "a", "content": "Done"}] * 30
    loop = [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    cached([text(2000, SHORT)])
    assert cached(messages=[{"role": "user", "content": [text(2000)]}, *loop * turns], cache_control=SHORT)[0] == read


def attribution(serial):
    return {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{serial}; cch=0;"}


def test_a_first_attribution_block_is_neither_cached_nor_billed(cached):
    assert cached(system=[text(2000, SHORT)]) == (0, 2000)
    uncached = cached.answer.body["usage"]["input_tokens"]
    assert [cached(system=[attribution(serial), text(2000, SHORT)]) for serial in (1, 2)] == [(2000, 0)] * 2
    assert cached.answer.body["usage"]["input_tokens"] == uncached


@pytest.mark.parametrize(
    "fields",
    [
        lambda block: {"system": [text(1), block, text(2000)]},
        lambda block: {"system": [block | {"text": f"{block['text']}\n{'a' * 8000}"}]},
        lambda block: {"system": block["text"], "content": [text(2000)]},
        lambda block: {"content": [block, text(2000)]},
        lambda block: {"system": [block, text(2000)], "model": "gpt-6"},
    ],
    ids=["second", "merged", "string", "in a message", "not Claude"],
)
def test_attribution_is_otherwise_ordinary_prompt(cached, fields):
    uses = [cached(**fields(attribution(serial)), cache_control=SHORT) for serial in (1, 2, 2)]
    written = uses[0][1]
    assert written > 2010 and uses == [(0, written), (0, written), (written, 0)]


def test_merging_the_system_blocks_loses_the_cache_only_behind_an_attribution_block(post, asking):
    def reads(faults, first_block):
        with serve_provider(pace=0) as provider, serve_gateway(provider.url, faults) as gateway:
            bodies = [asking("Hi", system=[first_block(serial), text(2000, SHORT)]) for serial in (1, 2)]
            return [post(gateway.url, body).body["usage"]["cache_read_input_tokens"] for body in bodies]

    assert reads([], attribution) == [0, 2000]
    assert reads(["system-merged"], attribution) == [0, 0]
    assert reads(["system-merged"], lambda _: text(10)) == [0, 2011]
