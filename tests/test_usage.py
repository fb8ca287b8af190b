import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit import assemble_stream, read_usage
from capkit.apis import usage as u


def counts(body):
    found = read_usage(body)
    return found.input_tokens, found.cache_read_tokens, found.cache_write_tokens, found.output_tokens


def chat(prompt, output, total, details=None, **more):
    fields = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": total}
    return {"usage": {**fields, "prompt_tokens_details": details, **more}}


BESIDE = {"cache_read_input_tokens": 20011, "cache_creation_input_tokens": 3503}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"usage": {"input_tokens": 17, "output_tokens": 89, **BESIDE}}, (23531, 20011, 3503, 89)),
        (chat(23531, 89, 23620, {"cached_tokens": 20011}, **BESIDE), (23531, 20011, 3503, 89)),  # LiteLLM
        (chat(17, 89, 23620, {"cached_tokens": 20011}, **BESIDE), (23531, 20011, 3503, 89)),  # Portkey
        (chat(1514, 8, 1525, {"cached_tokens": 3}, cache_read_input_tokens=3), (1517, 3, None, 8)),  # Portkey, cold
        (chat(900, 5, 905, {"cached_read_tokens": 600, "cached_write_tokens": 200}), (900, 600, 200, 5)),
        (chat(900, 5, 905, prompt_cache_hit_tokens=640, prompt_cache_miss_tokens=260), (900, 640, None, 5)),
        (chat(273, 104, 377, num_cached_tokens=32), (273, 32, None, 104)),
        (chat(496, 77, 829, completion_tokens_details={"reasoning_tokens": 256}), (496, None, None, 333)),
        (chat(35, 12, 109), (35, None, None, 74)),  # thinking shows only in the total
        (chat(11, 15, 401, {"audio_tokens": 375, "cached_tokens": 9}), (386, 9, None, 15)),
        (chat(2168, 100, 2268, {"cached_tokens": 2161, "cache_write_tokens": 2161}), (2168, 2161, 2161, 100)),
        (chat(900, 5, 905) | {"timings": {"cache_n": 850}}, (900, 850, None, 5)),
        ({"x_groq": chat(9, 5, 14)}, (9, None, None, 5)),
        ({"usage": {"input_tokens": 99, "input_tokens_details": {"cached_tokens": 90}}}, (99, 90, None, None)),
        (
            {"usage": {"inputTokens": 4, "outputTokens": 5, "totalTokens": 99, "cacheReadInputTokens": 90}},
            (94, 90, None, 5),
        ),
        (
            {"usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 2, "thoughtsTokenCount": 5}},
            (9, 0, None, 7),
        ),
        ({"choices": []}, (None, None, None, None)),
        (None, (None, None, None, None)),
    ],
)
def test_each_spelling_gives_one_convention(body, expected):
    assert counts(body) == expected


def test_ten_plain_ninety_read_and_five_written_is_85_71_percent():
    found = read_usage({"usage": {"input_tokens": 10, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 5}})
    assert f"{found.cached_share:.2%}" == "85.71%"


def test_an_explicit_zero_beats_a_stale_counter_and_absence_is_not_zero():
    assert read_usage(chat(100, 5, 105, {"cached_tokens": 0}, cache_read_input_tokens=90)).cached_share == 0
    assert read_usage(chat(100, 5, 105)).cached_share is None


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 1, "cache_creation": {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 20}},
        {"inputTokens": 1, "cacheDetails": [{"ttl": "5m", "inputTokens": 10}, {"ttl": "1h", "inputTokens": 20}]},
        {
            "input_tokens": 31,
            "input_tokens_details": {"cache_write_tokens_details": {"ttl_30m_tokens": 10, "ttl_12h_tokens": 20}},
        },
    ],
)
def test_writes_are_split_by_lifetime(usage):
    found = read_usage({"usage": usage})
    assert (found.input_tokens, found.cache_write_tokens, found.long_write_tokens) == (31, 30, 20)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (chat(10, 213, 223, {"cached_tokens": 161}), u.CACHE_EXCEEDS_INPUT),
        (chat(61, 10, 71, completion_tokens_details={"reasoning_tokens": 96}), u.REASONING_EXCEEDS_OUTPUT),
        (chat(17, 128, 145, completion_tokens_details={"reasoning_tokens": 130}), None),  # an estimate
        (chat(100, 10, 50), u.TOTAL_TOO_SMALL),
        (chat(100, -1, 99), u.NOT_A_COUNT),
        (chat(100, 1, 101, {"cached_tokens": 50}, cache_read_input_tokens=70), u.COUNTERS_DISAGREE),
        (chat(100, 1, 101, {"cached_tokens": 50}, cache_read_input_tokens=50), None),
    ],
)
def test_impossible_counts_are_named(body, problem):
    assert read_usage(body).problem == problem


def test_a_charge_is_read_before_disclosed_margins():
    own_key = chat(9, 1, 10, cost=0.001, is_byok=True, cost_details={"upstream_inference_cost": 0.02})
    assert read_usage(own_key).reported_cost_usd == pytest.approx(0.021)
    headers = {"x-litellm-response-cost": "0.011", "x-litellm-response-cost-original": "0.01"}
    assert u.charged_usd(u.Usage(), headers) == 0.01
    assert u.charged_usd(u.Usage(), {"x-litellm-response-cost-original": "0.0", "x-response-cost": "n/a"}) is None


NAMES = st.sampled_from(
    [
        "usage",
        "usageMetadata",
        "prompt_tokens",
        "input_tokens",
        "output_tokens",
        "completion_tokens",
        "total_tokens",
        "cached_tokens",
        "ttl",
        "prompt_tokens_details",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
        "cache_creation",
        "iterations",
        "type",
        "output",
        "ephemeral_1h_input_tokens",
        "promptTokenCount",
        "cachedContentTokenCount",
        "cacheDetails",
        "server_tool_use",
        "cost",
        "speed",
    ]
)
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers(0, 99)
    | st.integers()
    | st.floats()
    | st.sampled_from(["²", "7", "compaction"])
)
JUNK = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=8), max_leaves=20
)


@given(JUNK | st.dictionaries(NAMES, st.integers(0, 99)))
def test_junk_never_raises_or_gives_a_share_above_one(body):
    assert 0 <= (read_usage(body).cached_share or 0) <= 1


def test_every_recorded_usage(shared_data):
    checked = Counter()
    for line in (shared_data / "recorded" / "usage.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        if row["api"] == "other":
            continue
        expected, usage = row["expected"], row["body"].get("usage")
        if row["caveat"] == "num_cached_tokens_ignored":
            expected["cache_read"] = usage["num_cached_tokens"]
        elif row["caveat"] == "total_exceeds_parts":
            expected["output"] = usage["total_tokens"] - usage["prompt_tokens"]
        elif row["caveat"] == "iterations_ignored":
            expected["input_total"] = sum(one["input_tokens"] for one in usage["iterations"])
            expected["output"] = sum(one["output_tokens"] for one in usage["iterations"])
        assert [count or 0 for count in counts(row["body"])] == list(expected.values()), row["id"]
        checked[bool(row["caveat"])] += 1
    assert checked == {False: 899, True: 17}


@pytest.mark.parametrize(
    "name", ["portkey.chat", "portkey.messages", "litellm.chat", "litellm.messages", "litellm.responses"]
)
def test_real_gateways_give_the_true_input(shared_data, name):
    lines = (shared_data / "gateways" / f"{name}.anthropic.jsonl").read_text(encoding="utf-8").splitlines()
    plain = [row for row in map(json.loads, lines) if row["case"] == "text"]
    bodies = [(assemble_stream if row["stream"] else json.loads)(row["gateway_response"]["raw"]) for row in plain]
    assert [counts(body) for body in bodies] == [(23531, 20011, 3503, 89)] * 2
