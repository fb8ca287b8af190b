import pytest
from cache_runs import MODEL, chat_usage, codes, faithful, rows, stripped, studied, text, usage

from capkit.sample import Row

SIZES = [30, 200, 900, 2500, 6000, 14_000]
PLAIN = [Row(str(n), "messages", {"model": MODEL, "messages": [{"role": "user", "content": text(n)}]}) for n in SIZES]
COUNTED = [usage(size) for size in SIZES]
INCONSISTENT = {("usage_inconsistent", "loss")}


def changed(answers, **fields):
    return [counts | {name: change(counts) for name, change in fields.items()} for counts in answers]


def cached(counts):
    return counts["cache_read_input_tokens"] + counts["cache_creation_input_tokens"]


@pytest.mark.parametrize(
    "routed",
    [
        changed(faithful(), input_tokens=lambda counts: 10 + cached(counts)),
        [{name: 2 * count for name, count in counts.items()} for counts in faithful()],
        [chat_usage(10, counts["cache_read_input_tokens"]) for counts in faithful()],
    ],
    ids=["cached tokens twice", "events summed", "cached exceeds prompt"],
)
def test_a_miscount_is_a_loss_of_usage_and_not_of_money(routed):
    found = studied(rows(), faithful(), routed)
    assert codes(found) == INCONSISTENT
    assert found.routes["gateway"]["monthly_gap_usd"] == pytest.approx(0, abs=5)


def test_either_convention_correctly_applied_is_no_loss():
    inclusive = [
        chat_usage(30_010, c["cache_read_input_tokens"])
        | {"cache_creation_input_tokens": c["cache_creation_input_tokens"]}
        for c in faithful()
    ]
    assert not codes(studied(rows(), faithful(), inclusive))
    exclusive = [counts | {"prompt_tokens": 10} for counts in inclusive]
    assert codes(studied(rows(), faithful(), exclusive)) == {("usage_inconsistent", "review")}


def test_zeroed_counters_beside_an_uncached_count_are_neither_a_saving_nor_a_miss():
    found = studied(rows(), faithful(), [usage()] * 20)
    assert codes(found) == INCONSISTENT | {("cache_unreported", "review")}
    assert found.routes["gateway"]["monthly_gap_usd_range"][0] == 0


@pytest.mark.parametrize(
    "streamed", [lambda size: {}, lambda size: usage(int(size * 0.85))], ids=["absent", "estimated"]
)
def test_usage_lost_in_streams(streamed):
    direct = [(counts, {"stream": n % 2 == 1}) for n, counts in enumerate(COUNTED)]
    routed = [(streamed(size), {"stream": True}) if n % 2 else usage(size) for n, size in enumerate(SIZES)]
    [finding] = studied(PLAIN, direct, routed).findings
    assert (finding.code, finding.severity, finding.stream, finding.count) == ("usage_inconsistent", "loss", True, 3)


def test_a_chat_stream_that_never_asked_for_usage_owes_none():
    sample = [Row(row.id, "chat", row.request | {"stream": True}) for row in PLAIN]
    assert not codes(studied(sample, COUNTED, [({}, {"stream": True})] * 6))


@pytest.mark.parametrize(
    ("tokens", "words", "expected"), [(1, 50, INCONSISTENT), (100, 50, INCONSISTENT), (150, 150, set())]
)
def test_output_is_judged_against_the_length_of_the_answer(tokens, words, expected):
    def answers(tokens, words):
        return [
            (usage(size, output=tokens), {"body": {"content": [{"type": "text", "text": text(words)}]}})
            for size in SIZES
        ]

    assert codes(studied(PLAIN, answers(50, 50), answers(tokens, words))) == expected


@pytest.mark.parametrize(
    ("billed", "expected"),
    [
        (lambda size: size + 200, {("prompt_inflated", "loss")}),
        (lambda size: int(size * 1.02) + 200, {("prompt_inflated", "loss")}),
        (lambda size: size + 7, set()),
        (lambda size: int(size * 1.15), set()),
    ],
    ids=["added text", "added text and another tokenizer", "template", "tokenizer"],
)
def test_a_constant_surplus_is_added_prompt(billed, expected):
    assert codes(studied(PLAIN, COUNTED, [usage(billed(size)) for size in SIZES])) == expected


def test_added_prompt_is_priced_at_the_rate_that_it_pays():
    [plain] = studied(PLAIN, COUNTED, [usage(size + 200) for size in SIZES]).findings
    [in_cache] = studied(rows(), faithful(), faithful(prefix=30_200)).findings
    assert (plain.monthly_usd, in_cache.monthly_usd) == pytest.approx((72, 7.22), abs=0.01)


def test_results_of_server_tools_are_not_added_prompt():
    searched = [usage(size + 3000) | {"server_tool_use": {"web_search_requests": 1}} for size in SIZES]
    assert not codes(studied(PLAIN, COUNTED, searched))


def charge(read=0.3, factor=1.0):
    return lambda c: (
        factor
        * (c["input_tokens"] * 3 + c["cache_read_input_tokens"] * read + c["cache_creation_input_tokens"] * 3.75 + 750)
        / 1e6
    )


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (charge(read=3), {("cost_mispriced", "loss")}),
        (charge(read=0.9), {("cost_mispriced", "review")}),
        (charge(factor=1.055), {("price_differs", "review")}),
        (charge(factor=0.8), {("price_differs", "info")}),
        (lambda counts: round(charge()(counts), 4), set()),
    ],
)
def test_reported_cost_against_ours(cost, expected):
    found = studied(rows(), faithful(), changed(faithful(), cost=cost))
    assert codes(found) == expected
    if ("cost_mispriced", "loss") in expected:
        assert found.findings[0].monthly_usd == pytest.approx(30 * 3999 * 0.081, abs=1)


def test_a_flat_discount_is_no_sign_of_caching():
    assert ("cache_not_delivered", "loss") in codes(
        studied(rows(), faithful(), changed(stripped(), cost=charge(factor=0.5)))
    )
